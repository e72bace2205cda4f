"""Documents and checkpoints may come from anywhere."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from registry import Registry, RegistryError
from registry.values.documents import digest
from registry.values.index import Index
from tests import tiny


@pytest.fixture
def plan(add, reg):
    add(0, 2015)
    return reg.resolve("news, 2015").plan.to_dict()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda plan: plan | {"format": 2, "new": 1}, "format 2.*Upgrade"),
        (lambda plan: plan | {"base": "../../etc/passwd"}, "base"),
        (lambda plan: plan | {"terms": plan["terms"] * 1001}, "at most 1000"),
        (lambda plan: plan | {"terms": [plan["terms"][0] | {"weight": float("nan")}]}, "finite"),
        (lambda plan: plan | {"terms": [plan["terms"][0] | {"weight": 1e300}]}, "overflows"),
        (lambda plan: plan | {"base": plan["terms"][0]["vector"]}, "not of the plan's base"),
        (lambda plan: plan | {"reason": "x" * (5 << 20)}, "limit of 4 MiB"),
        (lambda plan: [plan], "JSON object"),
    ],
)
def test_a_bad_plan_is_refused(change, message, plan, reg, tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps(change(plan)))
    with pytest.raises(RegistryError, match=message):
        reg.build(tmp_path / "plan.json").save(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_plan_saved_by_powershell_builds(plan, reg, tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps(plan), "utf-16")
    assert reg.build(tmp_path / "plan.json").plan.to_dict() == plan


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda fields: fields | {"files": {"../evil.json": fields["files"]["config.json"]}}, "files"),
        (lambda fields: fields | {"files": {"model.py": fields["files"]["config.json"]}}, "files"),
        (lambda fields: fields | {"codec": "os"}, "no codec 'os'"),
        (lambda fields: fields | {"format": 3}, "format 3"),
        (lambda fields: fields | {"task": {"kind": "lm"}}, "another object"),
    ],
)
def test_a_forged_manifest_is_refused(change, message, plan, tmp_path):
    path = tmp_path / f"mlruns/store/manifests/{plan['terms'][0]['vector']}.json"
    fields = change({name: value for name, value in json.loads(path.read_text()).items() if name != "checksum"})
    path.write_text(json.dumps(fields | {"checksum": digest(fields)}))
    with pytest.raises(RegistryError, match=message):
        Registry().build(plan).save(tmp_path / "out")


@pytest.mark.parametrize(("data", "message"), [(b"[" * 100_000, "not valid JSON"), (b'{"format": 9}', "format 9")])
def test_a_bad_index_is_refused(data, message):
    with pytest.raises(RegistryError, match=message):
        Index.unseal(data, "The index", "")


def test_a_newer_registry_is_refused(plan, tmp_path):
    (tmp_path / "mlruns/tvec.json").write_text('{"format": 3}')
    with pytest.raises(RegistryError, match="format 3"):
        Registry().list()


def test_a_shard_index_cannot_leave_its_folder(bases, finetunes, keep, tmp_path):
    run = shutil.copytree(finetunes[0], tmp_path / "run")
    (run / "model.safetensors").rename(tmp_path / "outside.safetensors")
    (run / "model.safetensors.index.json").write_text('{"weight_map": {"shared.weight": "../outside.safetensors"}}')
    with pytest.raises(RegistryError, match="not a weights file in its own folder"):
        keep(run, bases["t5"])


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


def test_no_pickle_and_no_code_of_a_checkpoint_is_run(bases, finetunes, keep, mix, tmp_path):
    run = shutil.copytree(finetunes[0], tmp_path / "run")
    (run / "own.py").write_text("open('touched', 'w')")
    tiny.edit_json(run / "config.json", auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"})
    with pytest.warns(match="also holds own.py"):
        found = mix((1, keep(run, bases["t5"], kind="lm")))
    assert len(found.predict(["w1"])) == 1
    (run / "model.safetensors").unlink()
    torch.save({"shared.weight": Touches()}, run / "pytorch_model.bin")
    with pytest.raises(RegistryError, match="not safe to read"):
        keep(run, bases["t5"])
    assert not (tmp_path / "touched").exists()


def test_a_header_that_claims_a_terabyte_is_refused(bases, finetunes, keep, tmp_path):
    run = shutil.copytree(finetunes[0], tmp_path / "run")
    (run / "model.safetensors").write_bytes((1 << 40).to_bytes(8, "little") + b"{}")
    with pytest.raises(RegistryError, match="not a safetensors file"):
        keep(run, bases["t5"])
