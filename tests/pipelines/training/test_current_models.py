"""Architectures that train and predict, or are refused before the first step; and the paths that only a GPU takes."""

import accelerate
import pytest
import torch
import transformers

import pipelines
from pipelines.training.devices import Devices
from pipelines.training.learner import Learner
from registry import RegistryError
from registry.tasks.encoded import Encoded
from registry.tasks.runner import Runner
from registry.weights.merge import apply
from tests import tiny
from tests.registry.weights.test_architectures import BART, GROUPED, SMALL, VISION

LINEAR = {f"linear_{part}": 8 for part in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
MODELS = {
    "MixtralForCausalLM": GROUPED | {"num_local_experts": 3},
    "Qwen3MoeForCausalLM": GROUPED | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "Llama4ForCausalLM": GROUPED | {"num_local_experts": 2, "intermediate_size_mlp": 24},
    "MambaForCausalLM": SMALL | {"state_size": 4},
    "Qwen3_5ForConditionalGeneration": {
        "text_config": GROUPED | LINEAR | {"layer_types": ["linear_attention", "full_attention"]},
        "vision_config": {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 16},
    },
    "Mistral3ForConditionalGeneration": {
        "text_config": GROUPED | {"model_type": "mistral"},
        "vision_config": VISION | {"model_type": "pixtral", "head_dim": 8},
    },
    "T5GemmaForConditionalGeneration": {"encoder": GROUPED, "decoder": GROUPED, "vocab_size": 64},
    "MBartForConditionalGeneration": SMALL | BART | {"decoder_start_token_id": None, "bos_token_id": 7},
    "DebertaV2Model": SMALL | {"conv_kernel_size": 3, "pooler_hidden_size": 16},
    "XLMWithLMHeadModel": {"vocab_size": 64, "emb_dim": 16, "n_layers": 1, "n_heads": 2, "pad_index": 0},
}
ROWS = tiny.corpus([2012], 100)
pytestmark = pytest.mark.filterwarnings("ignore:Thin periods")


def saved(name, config, folder):
    cls = getattr(transformers, name)
    torch.manual_seed(0)
    cls(cls.config_class(**config)).save_pretrained(folder)
    tiny.tokenizer(closes=True).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", MODELS)
def test_it_trains_by_default_and_answers(name, reg, tmp_path):
    kind = "summarization" if "Qwen3_5" in name else "classification"  # Its tokenizer class cannot read our tiny words.
    base = saved(name, MODELS[name], tmp_path / "base")
    pipelines.train(ROWS, task="side", kind=kind, base=base, target_tokens=3, promote="always", training={"epochs": 1})
    found = reg.resolve("side, 2012")
    texts = ["w1 </s> w2 <pad>", "w3"]
    assert found.predict(texts) == [found.predict(text)[0] for text in texts]
    if found.model.config.is_encoder_decoder:
        assert (
            Runner(found.model, found.tokenizer).decoder_start
            == found.model.generate(tiny.TOKENS.to(found.model.device), max_new_tokens=1)[0, 0]
        )


def test_a_base_that_would_fail_after_training_is_refused_before_it(reg, tmp_path, monkeypatch):
    base = tiny.save_encoder("bert", tmp_path / "base", layer_norm_eps=1e-7)
    monkeypatch.setattr(Encoded, "logits", lambda *_: {}["logits"])
    monkeypatch.delattr(Learner, "step")
    with pytest.raises(RegistryError, match=r"cannot be used to predict.*nothing was trained: KeyError"):
        pipelines.train(ROWS, task="side", base=base)


def test_on_a_device_losses_are_read_seldom_and_all_are_kept(reg, encoder, monkeypatch):
    reads = []
    totals = Devices.totals
    monkeypatch.setattr(Devices, "totals", lambda self, values: reads.append(len(values)) or totals(self, values))
    monkeypatch.setattr(Devices, "is_remote", True)
    (version,) = pipelines.train(ROWS, task="side", base=encoder, training=tiny.FAST | {"batch_size": 4})
    assert reads[0] == 16
    assert sum(reads) == 3 * -(-version.lineage["rows"] // 4)


def test_only_the_process_that_writes_keeps_a_checkpoint():
    devices = object.__new__(Devices)
    assert [len(devices.for_the_first(torch.ones(5))) for devices.number in (0, 1)] == [5, 0]


def test_the_copies_that_a_switch_keeps_have_a_bound(chain, monkeypatch):
    monkeypatch.setattr(apply, "_KEPT_ON_A_DEVICE", 10_000)
    monkeypatch.setattr(apply, "_sample", lambda _: torch.zeros(1))
    monkeypatch.setattr(apply, "_check_fit", lambda *_: None)
    model = chain.resolve("side, 2013").apply(chain.resolve("side, 2012").model.to("meta"))
    assert 0 < sum(kept.nbytes for _, kept in apply._memories[model].pivots.values()) <= 10_000


def test_a_callers_accelerator_outlives_training(reg, encoder):
    accelerate.state.AcceleratorState._reset_state(True)
    own = accelerate.Accelerator(mixed_precision="bf16", cpu=True, gradient_accumulation_steps=3)
    pipelines.train(ROWS, task="side", base=encoder, training=tiny.FAST)
    assert own.mixed_precision == "bf16"
    assert own.gradient_accumulation_steps == 3
