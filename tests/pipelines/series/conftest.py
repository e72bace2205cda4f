import pytest

import pipelines
from tests import tiny


@pytest.fixture(scope="session")
def _desk(encoder, new_registry, tmp_path_factory):
    registry = new_registry(tmp_path_factory.mktemp("desk") / "mlruns")
    rows = tiny.with_ids(tiny.topics(2019) + tiny.topics(2020))
    pipelines.train(rows, task="desk", base=encoder, training=tiny.FAST, columns={"id": "ticket"}, registry=registry)
    return registry._location.address


@pytest.fixture
def desk(_desk):
    """Two years of three labels, whose rows have ids."""
    return tiny.copy_registry(_desk, "mlruns")
