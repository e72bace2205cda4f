"""The manual's Python and its commands, run as they are printed: on tiny models and made-up text."""

import gzip
import os
import re
import shlex
import shutil
import subprocess
import sys
import warnings
from contextlib import ExitStack
from pathlib import Path

import boto3
import mlflow
import pandas
import pytest
from huggingface_hub import constants

import pipelines
from benchmarks.servers import free_port, running, seaweedfs
from registry import RegistryWarning
from registry.data.tables.write import write_table
from registry.tasks import kind
from tests import chats, projects, tiny
from tests.releases import surface

ROOT = Path(__file__).parents[1]
INSTALLED = Path(sys.executable).with_name("tvec")
BLOCKS = {
    page.name: blocks
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if (blocks := re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.DOTALL))
}
ELSEWHERE = re.compile(r"^(make|pip|python3) |--ray|--preset")
"""These install software, or need a GPU, a cluster or the hub. The flags of ours are still checked."""
METHODS_SERVED = {
    "loop.md": ["exact", "nearest"],
    "serving.md": ["interpolate"],
    "tutorial-classifier.md": ["interpolate"],
}


def rows_of(year, count, seed=0):
    """A fifth of the texts give no hint of their label. From 2018, most give it by words that are new."""
    rows = tiny.labelled([year], count, seed + year)
    cues = ["", *(["w{}"] if year < 2018 else ["w5{}"]) * 4]
    return [
        row | {"text": f"{row['text'][:-3]} {cues[number % 5].format(row['text'][-1])}".strip()}
        for number, row in enumerate(rows)
    ]


def made_up_advisories(*years):
    return pandas.DataFrame([row for year in years for row in rows_of(year, 500)])


def on_the_hub(root, name, folder):
    shutil.copytree(folder, (model := root / "hub" / f"models--{name.replace('/', '--')}") / "snapshots" / ("a" * 40))
    (model / "refs").mkdir()
    (model / "refs/main").write_text("a" * 40)


@pytest.fixture(scope="module")
def _demo(encoder, bases, chat_base, new_registry, tmp_path_factory):
    new_registry((root := tmp_path_factory.mktemp("demo")) / "mlruns")
    on_the_hub(root, kind("classification").default_base, encoder)
    on_the_hub(root, "sentence-transformers/all-MiniLM-L6-v2", encoder)
    on_the_hub(root, kind("lm").default_base, t5 := tiny.save_base("t5", root / "t5", d_ff=2000))
    on_the_hub(root, kind("chat").default_base, chat_base)
    on_the_hub(root, "HuggingFaceTB/SmolLM2-135M-Instruct", chat_base)
    tiny.write_jsonl(root / "chats.jsonl", chats.rows(2019, 40))
    periods = {"periods": ["2012", "2014", "2016", "2018"], "test_periods": ["2020"]}
    weakness = {"kind": "classification", "training": {"epochs": 1, "precision": "fp32"}, "promote": "always"}
    lm = {"base": str(bases["gpt2"]), "data": {"max_rows": {"train": 16, "validation": 8, "test": 8}}}
    fields = projects.params(encoder, weakness=weakness | periods, lm=lm | periods) | {"domain": "cve", "training": {}}
    project = projects.write(root, fields)
    tiny.write_jsonl(root / "data.jsonl", [row for year in range(2012, 2021, 2) for row in rows_of(year, 1400)])
    projects.run_stages(project)
    papers = tiny.write_jsonl(root / "arxiv-cs.jsonl", [r for year in (2014, 2015, 2016) for r in rows_of(year, 500)])
    (root / "arxiv-cs.jsonl.gz").write_bytes(gzip.compress(papers.read_bytes()))
    for name, year in {"recent.csv": 2017, "labelled.csv": 2020, "tweets.csv": 2019, "2017.jsonl": 2017}.items():
        write_table(root / name, rows_of(year, 200, seed=50))
    write_table(root / "labelled-tweets.csv", rows_of(2020, 40))
    for seed, name in enumerate(("2021", "poliaff-2019", "poliaff-2020")):
        tiny.save_finetune(t5, root / "runs" / name, seed)
    return root


@pytest.fixture
def demo(_demo, tmp_path, monkeypatch):
    """The working directory, as `make demo` leaves it, with the files that the pages speak of."""
    shutil.copytree(_demo, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(pipelines, "advisories", made_up_advisories)
    yield
    mlflow.set_tracking_uri(None)  # A page sets it for the whole process.


def needs_s3(page):
    return any("tvec push" in code for _, code in BLOCKS[page])


@pytest.mark.parametrize("page", [pytest.param(p, marks=[pytest.mark.services] * needs_s3(p)) for p in BLOCKS])
def test_a_page_runs(page, demo, tvec, tmp_path, monkeypatch, warm_stages):
    """A command has to end as its comment says, as in `# exits with 3`, or else with 0."""
    names = {}
    answers = []
    port = str(free_port())
    with ExitStack() as servers, warnings.catch_warnings():
        warnings.simplefilter("ignore", RegistryWarning)
        if needs_s3(page):
            (tmp_path / "s3").mkdir()
            monkeypatch.setenv("AWS_ENDPOINT_URL", servers.enter_context(seaweedfs(tmp_path / "s3")))
            boto3.client("s3").create_bucket(Bucket="team")
        for language, code in BLOCKS[page]:
            if language == "python":
                exec(code.replace("weakness.all-minilm-l6-v2", "weakness.bert").replace("5001", port), names)
            for line in code.replace("\\\n", "").replace("5001", port).splitlines() if language == "sh" else ():
                program, *arguments = shlex.split(line, comments=True)
                if ELSEWHERE.search(line):
                    continue
                if program == "cd":
                    monkeypatch.chdir(*arguments)
                elif program != "tvec":
                    said = subprocess.check_output(line.replace("curl", "curl -sf"), shell=True, text=True)
                    answers += re.findall(r'"method": "(\w+)"', said)
                elif arguments[0] == "serve":
                    servers.enter_context(
                        running([INSTALLED, *arguments[:-1]], tmp_path / "log", f"http://127.0.0.1:{port}/ping")
                    )
                else:
                    done = tvec(*(arguments[:-2] if ">" in arguments else arguments))
                    assert done.code == int((re.findall(r"exits with (\d)", line) or [0])[0]), line + done.err
                    if ">" in arguments:
                        Path(arguments[-1]).write_text(done.out)
    assert answers == METHODS_SERVED.get(page, [])


@pytest.mark.services
def test_the_first_example_prints_what_the_readme_shows(tmp_path):
    """On the real advisories and the real base, which it downloads."""
    example, shown = re.search(
        r"```python\n([^`]*)```\n\n```text\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL
    ).groups()
    online = os.environ | {"HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(tmp_path / "hub")}
    assert subprocess.check_output([sys.executable, "-c", example], env=online, text=True) == shown


def test_the_manual_has_every_command_and_flag_and_no_other(monkeypatch):
    real = {name for name in surface.commands(monkeypatch) if not re.match(r" |stage|$|\w+ \d", name)}
    page = (ROOT / "docs/cli.md").read_text()
    shared = set(re.findall(r"--[\w-]+", page.partition("## Shared options")[2]))
    rows = re.findall(r"^\| `(\w+)(.*)", page, re.MULTILINE)
    listed = {f"{command} {flag}".strip() for command, rest in rows for flag in ("", *re.findall(r"--[\w-]+", rest))}
    assert {name for name in real ^ listed if name.split()[-1] not in shared} == set()
    lines = (
        re.match(r"tvec (\w+)([^#]*)", line) for blocks in BLOCKS.values() for _, c in blocks for line in c.splitlines()
    )
    assert {f"{line[1]} {flag}" for line in lines if line for flag in re.findall(r"--[\w-]+", line[2])} <= real


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            assert not anchor or anchor in anchors_of(target), f"{page.name}: {name}#{anchor}"


def test_the_api_page_names_everything_public():
    import registry

    methods = [name for cls in (registry.Registry, registry.Resolved) for name in vars(cls) if name[0] != "_"]
    text = (ROOT / "docs/api.md").read_text()
    assert [n for n in (*registry.__all__, *pipelines.__all__, *methods) if not re.search(rf"[`.]{n}\b", text)] == []
