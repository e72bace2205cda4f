"""One rule: an import gives what PEFT or transformers gives for that folder, or is refused or staged with the cause."""

import json
import random
import shutil

import peft
import pytest
import torch
import transformers

from registry import RegistryError, RegistryWarning
from tests import tiny

TEXTS = ["w1 w2 w3", "w9", "w4 w20 w31 w5 w7"]
LORA_OPTIONS = {
    "use_dora": [False, True],
    "use_rslora": [False, True],
    "target_modules": ["all-linear", ["q_proj", "v_proj"], r".*\.1\.mlp\.up_proj", ["embed_tokens", "o_proj"]],
    "modules_to_save": [None, None, ["lm_head"], ["norm"]],
    "rank_pattern": [{}, {"v_proj": 3}],
    "alpha_pattern": [{}, {"q_proj": 1}],
    "exclude_modules": [None, r".*\.0\..*v_proj"],
    "trainable_token_indices": [None, None, [9, 12]],
}
OTHERS = [
    peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    peft.LoHaConfig(r=2, target_modules=["q_proj"]),
    peft.LoKrConfig(r=2, target_modules=["q_proj"]),
    peft.LNTuningConfig(target_modules=["input_layernorm"]),
]


def added(reg, folder, base, **keys):
    return reg.add(folder, task="t", period=2020, base=base, **keys)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(24))
def test_any_adapter_of_a_base_in_any_type_has_pefts_logits(seed, reg, bases, tmp_path):
    rng = random.Random(seed)
    base = shutil.copytree(bases["llama"], tmp_path / "base")
    tiny.load(base).to([torch.float32, torch.bfloat16, torch.float16][seed % 3]).save_pretrained(base)
    options = {name: rng.choice(values) for name, values in LORA_OPTIONS.items()}
    if "embed_tokens" in options["target_modules"]:
        options["trainable_token_indices"] = None
    config = OTHERS[seed // 3 % 4] if seed >= 18 else peft.LoraConfig(r=2, lora_alpha=6, **options)
    plain = tiny.load(base, dtype=torch.float32)
    # A finetune this small is mostly lost if it is rounded to 16 bits.
    tiny.adapted(plain, seed, config, size=0.003).save_pretrained(tmp_path / "adapter")
    wanted = tiny.logits(peft.PeftModel.from_pretrained(tiny.load(base, dtype=torch.float32), tmp_path / "adapter"))
    added(reg, tmp_path / "adapter", base)
    for dtype, share in (("float32", 0.01), (None, 0.1)):
        found = tiny.logits(reg.resolve("t, 2020", dtype=dtype).model.float())
        assert (found - wanted).norm() < share * (wanted - tiny.logits(plain)).norm()


@pytest.mark.parametrize(
    "old, new", [(".weight", ".default.weight"), (".self_attn", "._fsdp_wrapped_module.self_attn")]
)
def test_the_names_that_training_adds_make_no_difference(old, new, reg, bases, tmp_path):
    folder = tiny.save_adapter(bases["llama"], tmp_path / "adapter", 1)
    wanted = added(reg, folder, bases["llama"]).vector
    tiny.rewrite(folder, lambda saved: {n.replace(old, new): t for n, t in saved.items()}, "adapter_model.safetensors")
    assert added(reg, folder, bases["llama"]).vector == wanted


def rewritten(change):
    return lambda folder: tiny.rewrite(folder, change, "adapter_model.safetensors")


def configured(**options):
    return lambda folder: tiny.edit_json(folder / "adapter_config.json", **options)


@pytest.mark.parametrize(
    "damage, cause",
    [
        (rewritten(lambda saved: {n: t * ("lora_A" in n) for n, t in saved.items()}), "changes nothing"),
        (rewritten(lambda saved: {n: t for n, t in saved.items() if "v_proj" not in n}), "adapts .*v_proj"),
        (configured(modules_to_save=["lm_head"]), "adapts lm_head"),
        (lambda folder: (folder / "non_lora_trainables.bin").touch(), "also holds non_lora_trainables.bin"),
    ],
)
def test_an_adapter_that_lacks_some_of_its_training_is_staged(damage, cause, reg, bases, tmp_path):
    damage(folder := tiny.save_adapter(bases["llama"], tmp_path / "adapter", 1))
    with pytest.warns(RegistryWarning, match=f"is staged.*{cause}"):
        assert not added(reg, folder, bases["llama"]).current


@pytest.mark.parametrize(
    "damage, cause",
    [
        (rewritten(lambda saved: {n: torch.zeros(0) for n in saved}), "is empty, as ZeRO-3"),
        (
            rewritten(lambda saved: {n.replace(".weight", ".en.weight"): t for n, t in saved.items()}),
            "no name that PEFT",
        ),
        (configured(target_modules=["q_proj"]), "its config does not target"),
        (configured(layer_replication=[[0, 2], [1, 2]]), "layer_replication"),
        (lambda f: (f / "adapter_config.json").write_text(json.dumps({"lora_parameters": {"rank": 8}})), "MLX"),
    ],
)
def test_an_adapter_that_cannot_be_read_is_refused_with_its_cause(damage, cause, reg, bases, tmp_path):
    damage(folder := tiny.save_adapter(bases["llama"], tmp_path / "adapter", 1))
    with pytest.raises(RegistryError, match=cause):
        added(reg, folder, bases["llama"])


def test_the_state_of_a_whole_peft_model_is_refused(reg, bases, tmp_path):
    folder = shutil.copytree(bases["llama"], tmp_path / "state")
    tiny.rewrite(folder, lambda _: tiny.adapted(tiny.load(bases["llama"]), 1).state_dict())
    with pytest.raises(RegistryError, match="the state of a PEFT model"):
        added(reg, folder, bases["llama"])


def test_a_multi_label_adapter_gives_sigmoids(reg, encoder, tmp_path):
    head = transformers.AutoModelForSequenceClassification.from_pretrained(encoder, num_labels=3)
    (model := tiny.adapted(head, 1, task_type="SEQ_CLS")).save_pretrained(tmp_path / "adapter")
    added(reg, tmp_path / "adapter", encoder, kind="multilabel", labels=["a", "b", "c"])
    wanted = model(**transformers.AutoTokenizer.from_pretrained(encoder)("w1 w2", return_tensors="pt")).logits.sigmoid()
    assert list(reg.resolve("t, 2020").predict_proba("w1 w2")[0].values()) == pytest.approx(
        wanted[0].tolist(), abs=1e-5
    )


@pytest.mark.parametrize("kind", ["head", "classification", "lm"])
def test_an_overflow_is_an_error_and_no_answer(kind, reg, bases, tmp_path):
    cls = transformers.LlamaForSequenceClassification if kind == "head" else transformers.LlamaForCausalLM
    model = cls.from_pretrained(bases["llama"])
    for layer in (model.model.layers[0].mlp.gate_proj, model.model.layers[0].mlp.up_proj):
        layer.weight.data *= 20_000
    model.save_pretrained(tmp_path / "large")
    keys = {"head": {}, "lm": {"kind": "lm", "target_tokens": 3}, "classification": {"labels": "left,right"}}[kind]
    added(reg, tmp_path / "large", bases["llama"], **keys)
    assert len(reg.resolve("t, 2020").predict(TEXTS)) == 3
    with pytest.raises(RegistryError, match="overflows in float16"):
        reg.resolve("t, 2020", dtype="float16").predict(TEXTS)


def test_a_decoder_with_no_padding_token_exports_to_a_batched_pipeline(reg, tmp_path):
    base = tiny.save_base("gpt2", tmp_path / "base", pad_token_id=None)
    tiny.edit_json(base / "tokenizer_config.json", pad_token=None)
    tiny.nudged(transformers.GPT2ForSequenceClassification.from_pretrained(base), 1).save_pretrained(tmp_path / "head")
    added(reg, tmp_path / "head", base)
    found = reg.resolve("t, 2020")
    answers = transformers.pipeline("text-classification", str(found.save(tmp_path / "out")))(TEXTS, batch_size=3)
    wanted = [max(row.values()) for row in found.predict_proba(TEXTS)]
    assert [answer["score"] for answer in answers] == pytest.approx(wanted, abs=1e-5)
