"""The manual's Python, and its walk through the loop, run as they are printed: on a tiny model and made-up text."""

import re
import shlex
import shutil
import subprocess
import warnings
from contextlib import ExitStack
from pathlib import Path

import mlflow
import pytest
from huggingface_hub import constants

import pipelines
from benchmarks.servers import free_port, running
from registry import RegistryWarning
from registry.tasks import kind
from tests import tiny

ENCODER = kind("classification").default_base
ROOT = Path(__file__).parents[1]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


def rows_of(year, count, seed=0):
    """A fifth of the texts give no hint of their label. From 2018, most give it by words that are new."""
    rows = tiny.labelled([year], count, seed + year)
    cues = ["", *(["w{}"] if year < 2018 else ["w5{}"]) * 4]
    return [
        row | {"text": f"{row['text'][:-3]} {cues[number % 5].format(row['text'][-1])}".strip()}
        for number, row in enumerate(rows)
    ]


@pytest.fixture(scope="module")
def _demo(encoder, new_registry, tmp_path_factory):
    root = tmp_path_factory.mktemp("demo")
    shutil.copytree(
        encoder, (model := root / "hub" / f"models--{ENCODER.replace('/', '--')}") / "snapshots" / ("a" * 40)
    )
    (model / "refs").mkdir()
    (model / "refs/main").write_text("a" * 40)
    for year in range(2012, 2021, 2):
        for seed, (split, count) in enumerate({"train": 1200, "validation": 60, "test": 200}.items()):
            tiny.write_jsonl(root / f"outputs/splits/weakness/{year}/{split}.jsonl", rows_of(year, count, 100 * seed))
    tiny.write_jsonl(root / "arxiv-cs.jsonl", [row for year in (2014, 2015, 2016) for row in rows_of(year, 900)])
    rows = tiny.labelled(range(2012, 2019, 2))
    pipelines.train(
        rows, task="weakness", domain="cve", base=encoder, training=tiny.FAST, registry=new_registry(root / "mlruns")
    )
    return root


@pytest.fixture
def demo(_demo, tmp_path, monkeypatch):
    """The working directory, as `make demo` leaves it."""
    shutil.copytree(_demo, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    yield
    mlflow.set_tracking_uri(None)  # A page sets it for the whole process.


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs(page, demo, tvec, tmp_path):
    names, said, port = {}, {}, str(free_port())
    with ExitStack() as servers, warnings.catch_warnings():
        warnings.simplefilter("ignore", RegistryWarning)
        for language, code in re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.DOTALL):
            if language == "python":
                exec(code.replace("weakness.all-minilm-l6-v2", "weakness.bert"), names)
            for line in code.replace("\\\n", "").splitlines() if language == "sh" and page.name == "loop.md" else ():
                program, *arguments = shlex.split(line.replace("5001", port), comments=True)
                if arguments[0] == "serve":
                    servers.enter_context(
                        running([program, *arguments[:-1]], tmp_path / "log", f"http://127.0.0.1:{port}/ping")
                    )
                elif program == "curl":
                    said.setdefault(program, []).append(
                        subprocess.check_output([program, "-sf", *arguments], text=True)
                    )
                else:
                    said[arguments[0]] = tvec(*arguments)
    assert names
    if page.name == "loop.md":
        methods = [re.findall(r'"method": "(\w+)"', answer) for answer in said.pop("curl")]
        assert methods == [["recent"], ["exact"], ["recent"]]
        assert {name: outcome.code for name, outcome in said.items()} == {
            "check": 3,
            "score": 0,
            "promote": 0,
            "retire": 0,
        }


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_api_page_names_everything_public():
    import registry

    methods = [name for cls in (registry.Registry, registry.Resolved) for name in vars(cls) if name[0] != "_"]
    text = (ROOT / "docs/api.md").read_text()
    assert [n for n in (*registry.__all__, *pipelines.__all__, *methods) if not re.search(rf"[`.]{n}\b", text)] == []
