"""`tvec init`: write a project, or bring its generated files up to date."""

import json
import os
import subprocess
import sys
from pathlib import Path

from pipelines.project import dvcfile
from pipelines.project.layout import Project
from pipelines.project.params import parse_params
from pipelines.project.yaml_files import read_yaml
from registry.errors import InputError
from registry.store.files import new_file, write_file

_IGNORED = ("/outputs/", "/mlruns/", "/mlruns-rows/", "/.tvec/")
_DVC_CONFIG = """[core]
    analytics = false
    check_update = false
[cache]
    type = "reflink,hardlink,copy"
"""
_HEATMAP = {
    "data": {"values": "<DVC_METRIC_DATA>"},
    "title": "<DVC_METRIC_TITLE>",
    "transform": [{"calculate": "toNumber(datum.perplexity || datum.macro_f1 || datum.rouge_l)", "as": "score"}],
    "mark": {"type": "rect", "tooltip": True},
    "encoding": {
        "x": {"field": "<DVC_METRIC_X>", "type": "ordinal"},
        "y": {"field": "<DVC_METRIC_Y>", "type": "ordinal"},
        "color": {"field": "score", "type": "quantitative"},
        "column": {"field": "rev", "title": None},
    },
}


def write_project(root: Path, params: str | None) -> None:
    """Write a project's generated files, and start DVC in it.

    `params` is the text of a new project's `params.yaml`.
    """
    from ruamel.yaml import YAML

    pipeline = root / "dvc.yaml"
    if pipeline.exists() and not dvcfile.is_generated(pipeline):
        raise InputError(f"{pipeline} was not written by `tvec init`. Move it away, or choose another folder.")
    if params is not None:
        parse_params(YAML(typ="safe", pure=True).load(params))
        pipeline.unlink(missing_ok=True)
        write_file(root / "params.yaml", params.encode())
    elif Project(root).upgraded(read_yaml(root / "params.yaml")) != read_yaml(root / "params.yaml"):
        editor = YAML()
        editor.preserve_quotes = True
        fields = Project(root).upgraded(editor.load(root / "params.yaml"))
        with new_file(root / "params.yaml") as temporary:
            editor.dump(fields, temporary)
    write_file(pipeline, dvcfile.text(Project(root)).encode())
    ignore = root / ".gitignore"
    lines = ignore.read_text().splitlines() if ignore.exists() else []
    ignore.write_text("\n".join([*lines, *(line for line in _IGNORED if line not in lines)]) + "\n")
    if not (root / ".dvc").exists():
        _start_dvc(root)
    write_file(root / ".dvc" / "plots" / "heatmap.json", json.dumps(_HEATMAP, indent=2).encode() + b"\n")


def dvc(root: Path, *arguments: str, capture: bool = False) -> str:
    """Run a DVC command in a project.

    Stages call `tvec`, which may not be on the path if this environment was never activated.
    """
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    environment = {"DVC_NO_ANALYTICS": "1", **os.environ, "PATH": path}
    done = subprocess.run(
        [sys.executable, "-m", "dvc", *arguments],
        cwd=root,
        env=environment,
        text=True,
        stdout=subprocess.PIPE if capture else sys.stderr.fileno(),
        check=False,
    )
    if done.returncode:
        raise InputError(f"`dvc {arguments[0]}` failed; its message is above.")
    return done.stdout or ""


def _start_dvc(root: Path) -> None:
    """DVC needs a git repository that tracks the folder. Where there is none, the project gets its own."""
    # The status is 0 in a folder that git ignores, 1 in one that it tracks, and 128 outside any repository.
    if subprocess.run(["git", "check-ignore", ".dvc"], cwd=root, capture_output=True, check=False).returncode != 1:
        subprocess.run(["git", "init", "--quiet"], cwd=root, check=True)
    dvc(root, "init", *([] if (root / ".git").exists() else ["--subdir"]), capture=True)
    (root / ".dvc" / "config").write_text(_DVC_CONFIG)
