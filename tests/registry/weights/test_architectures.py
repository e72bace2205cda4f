"""Many architectures, each full and LoRA, against the outputs of transformers and PEFT themselves."""

import copy

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests import tiny

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::UserWarning:peft")]
SMALL = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "initializer_range": 0.1}
GROUPED = SMALL | {"num_key_value_heads": 1, "head_dim": 8}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
VISION |= {"image_size": 8, "patch_size": 4}
BART = {"d_model": 16, "decoder_start_token_id": 1, "forced_eos_token_id": None, "init_std": 0.1}
BART |= {f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")}
THREE = {"id2label": {0: "left", 1: "right", 2: "far"}}
# A class, its config, and the modules that LoRA adapts.
ARCHITECTURES = {
    "T5ForConditionalGeneration": (SMALL | {"d_kv": 4, "d_ff": 24, "decoder_start_token_id": 0}, ["q", "wo"]),
    "BartForConditionalGeneration": (SMALL | BART, ["q_proj"]),
    "GPT2LMHeadModel": (SMALL, ["c_attn"]),
    "GPTNeoXForCausalLM": (SMALL, ["query_key_value"]),
    "LlamaForCausalLM": (GROUPED | {"tie_word_embeddings": True}, "all-linear"),
    "Olmo2ForCausalLM": (GROUPED, ["q_proj", "up_proj"]),
    "Phi3ForCausalLM": (SMALL, ["qkv_proj"]),
    "MixtralForCausalLM": (GROUPED | {"num_local_experts": 11}, ["q_proj"]),
    "Qwen3MoeForCausalLM": (
        GROUPED | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
        ["v_proj"],
    ),
    "MambaForCausalLM": (SMALL | {"state_size": 4}, ["in_proj"]),
    "Gemma3ForConditionalGeneration": (
        {"text_config": GROUPED, "vision_config": VISION, "mm_tokens_per_image": 4},
        ["q_proj"],
    ),
    "LlavaForConditionalGeneration": (
        {
            "text_config": GROUPED | {"model_type": "llama"},
            "vision_config": VISION | {"model_type": "clip_vision_model"},
        },
        ["v_proj"],
    ),
    "BertForSequenceClassification": (SMALL | THREE | {"problem_type": "multi_label_classification"}, ["query"]),
    "RobertaForSequenceClassification": (SMALL | THREE, ["value"]),
    "DistilBertForSequenceClassification": (SMALL | {"num_labels": 1, "problem_type": "regression"}, ["q_lin"]),
    "LlamaForSequenceClassification": (GROUPED | THREE, ["q_proj"]),
}
TEXTS = ["w1 w9 w30", "w7 w7 w12 w40 w3", "w22 w5"]
LABELS = ["left", "far right", "far left"]


@torch.no_grad()
def likeliest(model, text):
    """By scoring every label in full, one at a time."""
    words = tiny.tokenizer(closes=model.config.is_encoder_decoder)
    scores = []
    for label in LABELS:
        source = words(text).input_ids
        target = [*words(label, add_special_tokens=False).input_ids, 1]
        if model.config.is_encoder_decoder:
            logits = model(input_ids=torch.tensor([source]), labels=torch.tensor([target])).logits[0]
        else:
            logits = model(input_ids=torch.tensor([source + target[:-1]])).logits[0, len(source) - 1 :]
        scores.append(logits.log_softmax(-1)[range(len(target)), target].sum())
    return dict(zip(LABELS, torch.stack(scores).softmax(0).tolist(), strict=True))


def by_pipeline(model, text):
    classify = transformers.pipeline("text-classification", model, tokenizer=tiny.tokenizer(), device="cpu")
    return {answer["label"]: answer["score"] for answer in classify(text, top_k=None)}


def answers_of_the_card(folder):
    code = (folder / "README.md").read_text().split("```python\n")[1].split("\n```")[0]
    exec(code.replace('"."', repr(str(folder)), 1).replace('["Your text here."]', repr(TEXTS)), found := {})
    return found["answers"]


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_add_resolve_save_adapter_apply_and_predict(name, method, reg, tmp_path):
    (settings, targets) = ARCHITECTURES[name]
    cls = getattr(transformers, name)
    base = tmp_path / "base"
    has_head = name.endswith("Classification")
    torch.manual_seed(0)
    (start := cls(cls.config_class(**settings)).eval()).save_pretrained(base)
    tiny.tokenizer(closes=start.config.is_encoder_decoder).save_pretrained(base)
    states = []
    for year in (2014, 2016):
        options = {"target_modules": targets, "task_type": "SEQ_CLS" if has_head else None}
        tuned = tiny.nudged(start, year, 0.03) if method == "full" else tiny.adapted(start, year, **options)
        tuned.save_pretrained(tmp_path / f"ft-{year}")
        states.append((tuned.merge_and_unload() if method == "lora" else tuned).state_dict())
    wanted = copy.deepcopy(start)
    wanted.load_state_dict({key: (states[0][key].double() + states[1][key]) / 2 for key in states[0]})

    reg.add(tmp_path / "ft-{period}", task="t", base=base, labels=None if has_head else LABELS)
    found = reg.resolve("t, 2015")
    out = found.save(tmp_path / "out")
    assert load_file(out / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    for ours in (found.to("cpu").model, tiny.load(out), found.apply(tiny.load(base))):
        tiny.assert_same_logits(ours, wanted)
    for ours, text in zip(found.predict_proba(TEXTS), TEXTS, strict=True):
        assert ours == pytest.approx((by_pipeline if has_head else likeliest)(wanted, text), abs=1e-4)
    if method == "lora":
        out = found.save_adapter(tmp_path / "adapter")
        tiny.assert_same_logits(peft.PeftModel.from_pretrained(tiny.load(base), out).eval(), wanted)
    assert answers_of_the_card(out) == found.predict(TEXTS)


@pytest.mark.parametrize("method", ["full", "lora"])
def test_a_text_only_finetune_of_a_base_that_also_sees_images(method, keep, mix, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 64, "head_dim": 8, "num_key_value_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=sizes | {"image_size": 8, "patch_size": 4}, mm_tokens_per_image=4
    )
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.save_pretrained(base := tmp_path / "base")
    part = transformers.Gemma3ForCausalLM(config.text_config).eval()
    part.model.load_state_dict(whole.model.language_model.state_dict())
    tuned = tiny.nudged(part, 1) if method == "full" else tiny.adapted(part, 1, task_type="CAUSAL_LM")
    vector = keep(tuned, base)
    tiny.assert_same_logits(mix((1, vector)).model, tuned)
    tiny.assert_same_logits(mix((0, vector)).model, part)
