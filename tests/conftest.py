import gc
import json
import os
import shutil
import sys
import threading
from pathlib import Path
from typing import NamedTuple

import pytest
from tqdm import tqdm

import pipelines
from benchmarks.servers import KEYS, running, wait_for

# Most tests compare with float32 oracles on the CPU, so only `make test-gpu` lets them see a GPU.
DEVICE = os.environ.get("TVEC_DEVICE", "cpu")
if DEVICE == "cpu":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
# Before any library reads them: tests are offline by default, and find none of the user's keys, models or registry.
for name in [name for name in os.environ if name.startswith(("AWS_", "TVEC_", "MLFLOW_"))]:
    del os.environ[name]
os.environ.update(
    KEYS,
    TVEC_DEVICE=DEVICE,
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    DVC_NO_ANALYTICS="1",
    ORT_DISABLE_TELEMETRY="1",
    HF_HUB_CACHE=str(Path(__file__).parent / "no-models"),
    AWS_ENDPOINT_URL="http://127.0.0.1:1",
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
    PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
)
gc.set_threshold(100_000)  # As the command does, and from the first import on.

from hypothesis import settings  # noqa: E402

from pipelines.cli import main  # noqa: E402
from registry import Registry  # noqa: E402
from tests import chats, tiny, warm  # noqa: E402

# By default, forks share tqdm's lock, and one that is killed may never release it.
tqdm.set_lock(threading.RLock())
tqdm.monitor_interval = 0
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_caches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caches")
    os.environ.update({name: str(folder / name) for name in ("TVEC_CACHE", "HF_DATASETS_CACHE", "DVC_SITE_CACHE_DIR")})
    os.environ["XDG_DATA_HOME"] = str(folder / "data")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TVEC_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    return {kind: tiny.save_base(kind, root / kind) for kind in tiny.ARCHITECTURES}


@pytest.fixture(scope="session")
def finetunes(bases, tmp_path_factory):
    """Four full finetunes of the T5."""
    root = tmp_path_factory.mktemp("finetunes")
    return [tiny.save_finetune(bases["t5"], root / f"run-{seed}", seed) for seed in range(4)]


@pytest.fixture(scope="session")
def new_registry(tmp_path_factory):
    """Copies an empty registry, since MLflow takes seconds to create its tables."""
    empty = Registry(tmp_path_factory.mktemp("empty"))._location.catalog
    empty.create()
    return lambda folder: Registry(shutil.copytree(empty.root, folder))


@pytest.fixture
def reg(new_registry, tmp_path):
    return new_registry(tmp_path / "mlruns")


@pytest.fixture
def add(reg, bases, finetunes):
    """Add one of the finetunes for a period of the task `news`."""

    def add(number, period, to=reg, **options):
        return to.add(finetunes[number], **{"task": "news", "period": period, "base": bases["t5"]} | options)

    return add


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        assert self.code != 0
        assert self.out == ""
        return self.err


@pytest.fixture
def tvec(capfd):
    """Runs the command in this process. A traceback fails the test."""

    def run(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        return Outcome(ended.value.code or 0, *capfd.readouterr())

    return run


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return tiny.save_encoder("bert", tmp_path_factory.mktemp("encoders") / "bert")


@pytest.fixture(scope="session")
def _chain(encoder, new_registry, tmp_path_factory):
    registry = new_registry(tmp_path_factory.mktemp("chain") / "mlruns")
    pipelines.train(tiny.labelled(range(2012, 2016)), task="side", base=encoder, training=tiny.FAST, registry=registry)
    return registry._location.address


@pytest.fixture
def chain(_chain, tmp_path):
    """A registry, in the working directory, of four years of an encoder that were trained one from the other."""
    return tiny.copy_registry(_chain, tmp_path / "mlruns")


@pytest.fixture
def client(reg):
    """MLflow's own client, with which a test does what a user would in the UI."""
    from registry.catalog.client import client_for

    return client_for(reg._location.catalog.uri)


@pytest.fixture(scope="session")
def _warm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("warm")
    (folder / "tvec").write_text(warm.SHIM.format(python=sys.executable, address=str(folder / "socket")))
    (folder / "tvec").chmod(0o755)
    with running([sys.executable, "-P", warm.__file__, folder / "socket"], folder / "log"):
        wait_for((folder / "socket").exists)
        yield folder


@pytest.fixture
def warm_stages(_warm, monkeypatch):
    """DVC's stages start in a moment. Ray's test runs the installed command."""
    monkeypatch.setenv("PATH", f"{_warm}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture(scope="session")
def chat_base(tmp_path_factory):
    return chats.save_base(tmp_path_factory.mktemp("chat") / "base")


@pytest.fixture(scope="session")
def _support(chat_base, new_registry, tmp_path_factory):
    registry = new_registry(tmp_path_factory.mktemp("support") / "mlruns")
    rows = chats.rows(2019) + chats.rows(2021)
    pipelines.train(rows, task="support", base=chat_base, training=chats.FAST, target_tokens=8, registry=registry)
    return registry._location.address


@pytest.fixture
def support(_support, tmp_path):
    """A registry, in the working directory, with a chat model for 2019 and for 2021."""
    return tiny.copy_registry(_support, tmp_path / "mlruns")
