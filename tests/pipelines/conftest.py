import shutil

import pytest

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
