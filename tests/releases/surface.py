"""What each release stored and printed, and the commands and flags that there are now."""

import json
import re
import tarfile
from pathlib import Path

import typer

from pipelines.cli import main

FIRST_SESSION = [
    ["list"],
    ["history"],
    ["show", "side, 2012"],
    ["diff", "side, 2012", "side, 2014"],
    ["resolve", "side, 2013", "--out", "model"],
    ["resolve", "lm, 2020"],
    ["build", "model/plan.json", "--out", "again"],
    ["verify"],
    ["gc", "--dry-run"],
    ["add", "outputs/vectors/side/2012", "--task", "other", "--period", "2012", "--base", "base"],
    ["retire", "other, 2012"],
    ["promote", "other, 2012@1"],
    ["predict", "side", "data.jsonl", "--out", "predicted.csv"],
    ["split", "data.jsonl", "--out", "splits"],
    ["init", "."],
    ["analyze", "outputs/results/lm/scores.csv"],
    ["soup", "lm"],
    ["backtest", "lm", "--budget", "2", "--rows", "8"],
    ["tune", "lm, 2015", "--data", "data.jsonl", "--budget", "2", "--rows", "20"],
    ["report"],
]
SECOND_SESSION = [
    ["history"],
    ["show", "side, 2013"],
    ["show", "side, today"],
    ["evidence"],
    ["score", "side, 2014", "--data", "new.jsonl", "--against", "side, 2012"],
    ["check", "side", "--data", "new.jsonl"],
    ["export", "side", "--out", "exported", "--adapter"],
    ["backtest", "side", "--rows", "8"],
    ["tune", "side, 2016", "--data", "new.jsonl", "--budget", "2", "--rows", "20"],
    ["compact", "desk", "--data", "desk.jsonl", "--date", "when", "--text", "body", "--size", "0.9"],
    ["withdraw", "side"],
    ["recover"],
    ["init", "fresh", "--data", "data.jsonl", "--base", "base"],
]
SESSIONS = {"8828e55": FIRST_SESSION, "108fb9e": SECOND_SESSION}
"""For each release, commands to run with `--json`, in order, in the project that it wrote."""


def pinned(release, name):
    """A release's `surface`, or the `answers` that its registry gave."""
    return json.loads((Path(__file__).parent / release / f"{name}.json").read_text())


def unpack(release, folder):
    """Write the project that a release made. The later ones have what it pushed to S3, under `bucket/`."""
    with tarfile.open(Path(__file__).parent / release / "project.tar.xz") as archive:
        archive.extractall(folder, filter="data")


def commands(monkeypatch):
    """For each command, its flags and its numbered arguments, with their defaults."""
    apps = []
    monkeypatch.setattr(typer.Typer, "__call__", lambda app, **_: apps.append(app))
    main([])
    group = typer.main.get_command(apps[0])
    found = {}
    for name, command in {"": group, **group.commands}.items():
        for number, parameter in enumerate(sorted(command.params, key=lambda p: p.param_type_name)):
            flags = [*parameter.opts, *parameter.secondary_opts] if parameter.param_type_name == "option" else [number]
            default = "required" if parameter.required else str(parameter.default)
            found |= {f"{name} {flag}": default for flag in flags}
        found[name] = ""
    return found


def keys(value, path=""):
    """Every path to a value. Periods stand for any."""
    if isinstance(value, list):
        return {key for item in value for key in keys(item, f"{path}[]")} | {path}
    if isinstance(value, dict):
        named = ((re.sub(r"^\d{4}.*", "PERIOD", name), item) for name, item in value.items())
        return {key for name, item in named for key in keys(item, f"{path}.{name}")} | {path}
    return {path}


def as_released(plan):
    """A plan without the remark that its sum is untried, which no pinned release made."""
    return plan | {"reason": plan["reason"].partition(" The sum is untried")[0]}


def with_present_names(history):
    """A release's history, with the two keys of a lineage that have been renamed since."""
    names = {"pace": "lr_scale", "stands_for": "replaces"}
    return [v | {"lineage": {names.get(key, key): value for key, value in v["lineage"].items()}} for v in history]
