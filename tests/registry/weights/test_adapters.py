"""PEFT adapters in, and out again."""

import json

import peft
import pytest
import torch
import transformers

from registry import RegistryError, RegistryWarning
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

LORAS = {
    "square and oblong": ("t5", {"target_modules": ["q", "wi", "wo"]}),
    "flan": ("flan", {}),
    "bert": ("bert", {}),
    "rslora": ("llama", {"use_rslora": True, "r": 4}),
    "patterns": ("llama", {"rank_pattern": {"v_proj": 5}, "alpha_pattern": {"layers.1.self_attn.q_proj": 11}}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj"]}),
    "embedding": ("llama", {"target_modules": ["embed_tokens", "q_proj"]}),
    "tied embedding": ("gpt2", {"target_modules": ["wte"]}),
    "saved modules": ("llama", {"modules_to_save": ["lm_head"]}),
    "saved tied head": ("gpt2", {"modules_to_save": ["lm_head"]}),
    "biases": ("gpt2", {"bias": "all"}),
    "own biases": ("bert", {"bias": "lora_only"}),
}


@pytest.mark.parametrize("case", LORAS)
def test_a_lora_has_pefts_logits_as_a_model_and_as_an_adapter_again(case, bases, keep, mix, exported, reg, tmp_path):
    kind, options = LORAS[case]
    source = tiny.adapted(tiny.load(bases[kind]), 1, **options)
    assert not torch.allclose(tiny.logits(source), tiny.logits(tiny.load(bases[kind])), atol=1e-3)
    version = keep(source, None)
    assert reg.show(version.vector)["storage"] == "lora"
    tiny.assert_same_logits(exported(mix((1, version))), source)
    tiny.assert_same_logits(mix((1, version)).apply(tiny.load(bases[kind])), source)
    halves = mix((0.5, version), (0.5, keep(source, None))).save_adapter(tmp_path / "adapter")
    tiny.assert_same_logits(tiny.with_adapter(bases[kind], halves), source)


def test_products_are_summed_and_not_factors(bases, keep, mix, exported):
    base = tiny.load(bases["llama"])
    versions = []
    for corner in range(2):
        source = tiny.adapted(base, 1, r=1, lora_alpha=1, target_modules=["layers.0.self_attn.q_proj"])
        layer = source.base_model.model.model.layers[0].self_attn.q_proj
        layer.lora_A.default.weight.data = torch.eye(16)[[corner]]
        layer.lora_B.default.weight.data = torch.eye(16)[:, [corner]]
        versions.append(keep(source, bases["llama"]))
    found = exported(mix((0.5, versions[0]), (0.5, versions[1])))
    delta = found.model.layers[0].self_attn.q_proj.weight - base.model.layers[0].self_attn.q_proj.weight
    torch.testing.assert_close(delta[:2, :2], torch.eye(2) / 2)


def test_plus_and_minus_one_is_the_base(bases, keep, mix, exported, tmp_path):
    base = tiny.load(bases["t5"])
    version = keep(tiny.adapted(base, 1), None)
    tiny.assert_same_weights(exported(mix((1, version), (-1, version))), base, tolerance=0)
    adapter = mix((1, version), (-1, version)).save_adapter(tmp_path / "adapter")
    tiny.assert_same_logits(tiny.with_adapter(bases["t5"], adapter), base)


def test_different_ranks_targets_and_biases_in_one_sum(bases, keep, mix, exported, tmp_path):
    options = [{"r": 2, "bias": "all"}, {"r": 5, "use_rslora": True, "target_modules": ["c_fc", "c_attn"]}]
    folders = [tiny.save_adapter(bases["gpt2"], tmp_path / str(n), n, **own) for n, own in enumerate(options)]
    found = mix(*zip((0.7, -1.3), (keep(folder, None) for folder in folders), strict=True))
    wanted = tiny.summed(bases["gpt2"], zip((0.7, -1.3), folders, strict=True)).float()
    tiny.assert_same_weights(exported(found), wanted)
    tiny.assert_same_logits(tiny.with_adapter(bases["gpt2"], found.save_adapter(tmp_path / "adapter")), wanted)


def test_an_adapter_with_a_classification_head(bases, keep, mix, exported):
    head = transformers.LlamaForSequenceClassification.from_pretrained(bases["llama"], num_labels=3)
    source = tiny.adapted(head, 1, task_type="SEQ_CLS")
    tiny.assert_same_logits(exported(mix((1, keep(source, None)))), source)


@pytest.mark.parametrize(
    "config",
    [peft.LoraConfig(r=2, use_dora=True), peft.IA3Config(), peft.LoHaConfig(r=2, target_modules=["q_proj"])],
    ids=["dora", "ia3", "loha"],
)
def test_other_methods_are_merged_by_peft_and_stored_dense(config, bases, keep, mix, exported, reg):
    source = tiny.adapted(tiny.load(bases["llama"]), 1, config, size=0.02)
    version = keep(source, None)
    assert reg.show(version.vector)["storage"] == "dense"
    tiny.assert_same_logits(exported(mix((1, version))), source)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.LoraConfig(r=2, init_lora_weights="pissa"), "PiSSA"),
        (peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), "prompt tuning"),
    ],
)
def test_what_is_no_delta_of_the_base_is_refused(config, message, bases, keep):
    with pytest.raises(RegistryError, match=message):
        keep(tiny.adapted(tiny.load(bases["llama"]), 1, config), None)


def test_an_adapter_on_another_model_is_refused(bases, keep):
    with pytest.raises(RegistryError, match="Name the model that it adapts"):
        keep(tiny.adapted(tiny.load(bases["llama"]), 1), bases["gpt2"])


def test_lora_and_dense_in_one_plan(bases, finetunes, keep, mix, exported, tmp_path):
    folders = [tiny.save_adapter(bases["t5"], tmp_path / "lora", 1), finetunes[0]]
    found = mix(*zip((0.3, 0.7), (keep(folder, bases["t5"]) for folder in folders), strict=True))
    tiny.assert_same_weights(exported(found), tiny.summed(bases["t5"], zip((0.3, 0.7), folders, strict=True)))
    with pytest.raises(RegistryError, match="news@2002 is a dense vector"):
        found.save_adapter(tmp_path / "adapter")


def test_an_analogy_is_exact_at_rank_24_and_truncation_reports_its_error(bases, reg, tvec, tmp_path):
    slots = [("news", 2015, 1), ("lm", 2020, 0.5), ("lm", 2015, -0.4)]
    for seed, (task, period, _) in enumerate(slots):
        reg.add(tiny.save_adapter(bases["t5"], tmp_path / str(seed), seed, r=8), task=task, period=period)
    wanted = tiny.summed(bases["t5"], [(weight, tmp_path / str(seed)) for seed, (*_, weight) in enumerate(slots)])
    done = tvec("resolve", "news, 2020", "--coefficients", "1,0.5,0.4", "--adapter", "--out", "whole")
    assert "rank 24" in done.err
    assert json.loads((tmp_path / "whole/adapter_config.json").read_text())["r"] == 24
    tiny.assert_same_logits(tiny.with_adapter(bases["t5"], tmp_path / "whole"), wanted.float())

    with pytest.warns(RegistryWarning, match="relative error") as caught:
        reg.resolve("news, 2020", coefficients=(1, 0.5, 0.4)).save_adapter(tmp_path / "cut", max_rank=4)
    start = tiny.load(bases["t5"]).state_dict()
    exact = wanted.state_dict()
    cut = tiny.weights64(bases["t5"], tmp_path / "cut")
    lost, whole = (sum(((exact[n] - other[n]) ** 2).sum() for n in exact) for other in (cut, start))
    assert f"{(lost / whole).sqrt():.3g}" in str(caught[0].message)


def test_an_adapter_of_which_peft_would_skip_a_tensor_is_refused(bases, keep, tmp_path):
    folder = tiny.save_adapter(bases["llama"], tmp_path / "dora", 1, use_dora=True)
    tiny.rewrite(
        folder,
        lambda saved: {n.replace("layers.1.", "blocks.1."): t for n, t in saved.items()},
        "adapter_model.safetensors",
    )
    with pytest.raises(RegistryError, match=r"PEFT finds no place for .*blocks.1"):
        keep(folder, bases["llama"])
