"""save, save_delta, build and apply."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch._subclasses import FakeTensorMode

from registry import RegistryError
from registry.weights.device import to_torch
from registry.weights.merge import apply, export
from tests import tiny

NEEDS_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_A_GPU)]


@pytest.fixture
def found(add, reg):
    add(0, 2015)
    add(1, 2020)
    return reg.resolve("news, 2018")


@pytest.fixture
def wanted(bases, finetunes):
    return tiny.summed(bases["t5"], [(0.4, finetunes[0]), (0.6, finetunes[1])])


def test_a_sharded_export_is_complete_and_is_replaced_cleanly(found, wanted, tmp_path):
    out = found.save(tmp_path / "out", shard_bytes=9000)
    assert len(list(out.glob("model-*"))) > 2
    tiny.assert_same_weights(tiny.load(out), wanted)
    assert json.loads((out / "plan.json").read_text()) == found.plan.to_dict()
    found.save(out)
    names = {path.name for path in out.glob("[a-z]*")}
    assert names == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "plan.json",
        "tokenizer.json",
        "tokenizer_config.json",
    }


@pytest.mark.parametrize("earlier", [False, True])
def test_a_folder_with_someone_elses_file_is_never_overwritten(earlier, found, tmp_path):
    out = found.save(tmp_path / "out") if earlier else tmp_path / "out"
    out.mkdir(exist_ok=True)
    (out / "notes.txt").write_text("mine")
    for write in (found.save, lambda _: found.save_delta(out / "notes.txt")):
        with pytest.raises(RegistryError, match=r"notes\.txt"):
            write(out)
    assert (out / "notes.txt").read_text() == "mine"


def test_a_failed_export_leaves_the_earlier_one(found, wanted, tmp_path, monkeypatch):
    out = found.save(tmp_path / "exports/out")

    def full(path, tensors):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(export, "write_tensors", full)
    with pytest.raises(OSError, match="No space"):
        found.save(out)
    assert list(out.parent.iterdir()) == [out]
    tiny.assert_same_weights(tiny.load(out), wanted)


def test_the_delta_is_the_model_minus_the_base(found, wanted, bases, tmp_path):
    delta = load_file(found.save_delta(tmp_path / "tau.safetensors"))
    base = load_file(bases["t5"] / "model.safetensors")
    assert delta.keys() == base.keys()
    for name, tensor in delta.items():
        torch.testing.assert_close(tensor.double(), wanted.state_dict()[name] - base[name], atol=1e-8, rtol=1e-5)


def test_an_old_plan_builds_the_same_bytes_whatever_came_since(found, add, tvec, tmp_path):
    (tmp_path / "plan.json").write_text(tvec("resolve", "News, 2018", "--json", "--out", "before").out)
    add(2, 2015)
    add(3, 2018)
    assert tvec("build", "plan.json", "--out", "after").code == 0
    assert (tmp_path / "before/model.safetensors").read_bytes() == (tmp_path / "after/model.safetensors").read_bytes()


@pytest.mark.parametrize("device", DEVICES)
def test_a_thousand_switches_equal_one(device, bases, finetunes, keep, mix, tmp_path):
    folders = [
        tiny.save_adapter(bases["t5"], tmp_path / str(n), n, target_modules=t)
        for n, t in enumerate((["q"], ["q", "wo"]))
    ]
    first, second, dense = (keep(folder, bases["t5"]) for folder in (*folders, finetunes[0]))
    plans = [mix((1, second)), mix((1, first)), mix((0.3, first), (0.7, second))]
    often, once = (tiny.load(bases["t5"]).to(device) for _ in range(2))
    for number in range(1000):
        (mix((0.5, dense), (1, first)) if number % 100 == 0 else plans[number % 3]).apply(often)
    tiny.assert_same_weights(plans[1].apply(often), plans[1].apply(once), tolerance=0)
    tiny.assert_same_weights(often, tiny.summed(bases["t5"], [(1, folders[0])]))
    assert often.device.type == device


def test_apply_repairs_a_model_that_was_changed_in_between(found, wanted, bases):
    model = found.apply(tiny.load(bases["t5"]))
    model.shared.weight.data += 1
    tiny.assert_same_weights(found.apply(model), wanted)


def test_apply_refuses_another_architecture_and_leaves_it_alone(found, bases):
    model = tiny.load(bases["flan"])
    with pytest.raises(RegistryError, match="does not fit"):
        found.apply(model)
    tiny.assert_same_weights(model, tiny.load(bases["flan"]), tolerance=0)


def test_a_term_can_be_limited_to_some_tensors(found, reg, bases, finetunes):
    plan = found.plan.to_dict()
    plan["terms"] = [plan["terms"][0] | {"weight": 1.0, "only": ["shared.weight"]}]
    wanted = tiny.load(bases["t5"])
    wanted.shared.weight.data.copy_(tiny.load(finetunes[0]).shared.weight)
    tiny.assert_same_weights(reg.build(plan).model, wanted, tolerance=0)


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_is_loaded_without_a_copy_on_disk(device, found, wanted, monkeypatch):
    monkeypatch.setattr(export, "write_tensors", None)
    with pytest.warns(match="Rounding to bfloat16"):
        model = found.to(device, "bfloat16").model
    assert model.device.type == device
    assert model.dtype == torch.bfloat16
    tiny.assert_same_weights(model, wanted.float().bfloat16(), tolerance=1e-2)
    with pytest.raises(RegistryError, match="cannot be used"):
        found.to("abacus").model  # noqa: B018


@pytest.mark.parametrize("device", DEVICES)
def test_a_sum_on_a_device_is_the_executors(device, found):
    for total in found._merge.tensors.values():
        torch.testing.assert_close(apply._summed_on(torch.device(device), total).cpu(), to_torch(total.whole()))


@pytest.mark.parametrize("lora", [False, True])
def test_nothing_of_a_switch_is_left_on_the_cpu(lora, bases, finetunes, keep, mix, tmp_path):
    """Fake tensors have no values, and refuse to mix devices as real ones do."""
    folder = tiny.save_adapter(bases["t5"], tmp_path / "lora", 1) if lora else finetunes[0]
    sums = mix((0.5, keep(folder, bases["t5"])))._merge.tensors.values()
    with FakeTensorMode(allow_non_fake_inputs=True):
        memory = apply._Memory()
        for total in sums:
            apply._write(torch.empty(total.shape, device="meta"), total, memory)
    assert {pivot.device.type for _, pivot in memory.pivots.values()} == ({"meta"} if lora else set())


def test_scoring_halves_its_batches_after_running_out_of_memory(chain):
    found = chain.resolve("side, 2015")
    texts = [row["text"] for row in tiny.corpus([2015], 300)]
    wanted = found.predict(texts)
    sizes = []

    def small_device(_, arguments, named):
        sizes.append(named["input_ids"].numel())
        if sizes[-1] > 600:
            raise torch.OutOfMemoryError

    found.model.register_forward_pre_hook(small_device, with_kwargs=True)
    assert found.predict(texts) == wanted
    assert sizes[0] > 600 >= sizes[-1]


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("asked", [None, "float16"])
def test_a_switch_that_overflows_float16_is_refused(lora, asked, bases, keep, mix, tmp_path):
    save = tiny.save_adapter if lora else tiny.save_finetune
    found = mix((1e9, keep(save(bases["t5"], tmp_path / "run", 1), bases["t5"]))).to(dtype=asked)
    with pytest.raises(RegistryError, match="overflows F16"):
        found.apply(tiny.load(bases["t5"]).half())


def test_predict_keeps_a_lora_delta_that_merging_into_bfloat16_would_lose(bases, reg, tmp_path):
    tiny.load(bases["llama"]).bfloat16().save_pretrained(base := shutil.copytree(bases["llama"], tmp_path / "base"))
    reg.add(
        tiny.save_adapter(base, tmp_path / "run", 1, size=1e-4), task="news", period=2015, base=base, labels="w1,w2"
    )
    found = reg.resolve("news, 2015")
    narrow = found.to(dtype="bfloat16")
    assert narrow.predict_proba("w5") == [pytest.approx(found.predict_proba("w5")[0], abs=0.01)]
    assert "model" not in vars(narrow)
    with pytest.warns(match="Rounding to bfloat16"):
        assert narrow.model.dtype == torch.bfloat16
