import shutil

import pytest

import pipelines
from pipelines.project.layout import Project
from tests import projects, tiny


@pytest.fixture(scope="session")
def _trained(new_registry, tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    new_registry(root / "mlruns")
    base = tiny.save_base("gpt2", root / "gpt2", n_embd=32)
    training = {"method": "full", "learning_rate": 0.004, "epochs": 2}
    side = {
        "kind": "classification",
        "prompt": "say: ",
        "periods": projects.YEARS,
        "test_periods": ["2015"],
        "training": training,
        "experiments": ["misalignment", "similarity", "analogy"],
    }
    lm = {
        "periods": [*projects.YEARS, "2015"],
        "training": training,
        "variants": ["all-periods", "online"],
        "experiments": ["seasonality", "similarity", "interpolation", "soups", "online", "swaps", "layers"],
    }
    return projects.run_stages(projects.write(root, projects.params(base, side=side, lm=lm)))


@pytest.fixture
def project(_trained, tmp_path):
    """A copy of a project that has run every stage, as the working directory."""
    shutil.copytree(_trained.root, tmp_path, dirs_exist_ok=True)
    return Project(tmp_path)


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
