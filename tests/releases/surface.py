"""Describes what programs can depend on: Python signatures, commands and flags, and the keys of JSON output."""

import inspect
import re

import typer

import registry
from pipelines.cli import main

SESSION = [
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
"""Commands to run with `--json`, in order, in the released project."""


def functions():
    """The parameters of each public function and method: name, kind and default. An attribute has none."""

    def parameters(member):
        if not inspect.isfunction(member):
            return []
        listed = inspect.signature(member).parameters.values()
        return [[p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)] for p in listed]

    found = {}
    for name in registry.__all__:
        found[name] = parameters(owner := getattr(registry, name))
        if inspect.isclass(owner):
            members = dict.fromkeys(getattr(owner, "model_fields", ())) | vars(owner)
            found |= {f"{name}.{n}": parameters(m) for n, m in members.items() if not n.startswith(("_", "model_"))}
    found["Registry"] = parameters(registry.Registry.__init__)
    return found


def commands(monkeypatch):
    """For each command, its flags and its numbered arguments, with their defaults."""
    apps = []
    monkeypatch.setattr(typer.Typer, "__call__", lambda app, **_: apps.append(app))
    main([])
    group, found = typer.main.get_command(apps[0]), {}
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
