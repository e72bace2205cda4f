"""Tiny real models, built offline, and oracles that share no code with the product."""

import copy
import json
import random
import shutil
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from pipelines.series.opening import looking_at
from registry import Registry
from registry.api import backend_of
from registry.planning.query import Query

WORDS = ["<pad>", "</s>", "<unk>", "left", "right", "far", "say", ":", *(f"w{n}" for n in range(56))]
TOKENS = torch.tensor([[9, 12, 30, 17, 44, 1], [20, 21, 8, 60, 33, 1]])
_SPECIAL = {"vocab_size": 64, "pad_token_id": 0, "eos_token_id": 1}
_T5 = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
_KINDS = {
    "t5": ("T5ForConditionalGeneration", _T5),
    "flan": ("T5ForConditionalGeneration", _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 256, "bos_token_id": 1}),
    "bert": ("BertForMaskedLM", _SIZES),
    "llama": ("LlamaForCausalLM", _SIZES | {"num_key_value_heads": 2, "bos_token_id": 1}),
}
ARCHITECTURES = list(_KINDS)


def tokenizer(closes=False):
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    if closes:
        backend.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
    )


def model(kind, seed=0, **settings):
    name, sizes = _KINDS[kind]
    cls = getattr(transformers, name)
    torch.manual_seed(seed)
    built = cls(cls.config_class(**_SPECIAL | sizes | settings)).eval()
    return untied(built) if kind == "flan" else built


def untied(source):
    own = copy.deepcopy(source)
    head = own.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.detach() + 0.01 * torch.randn_like(head.weight))
    return own


def save_base(kind, folder, **settings):
    built = model(kind, **settings)
    built.save_pretrained(folder)
    tokenizer(closes=built.config.is_encoder_decoder).save_pretrained(folder)
    return folder


def load(folder, **options):
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    loaded, info = getattr(transformers, name).from_pretrained(folder, output_loading_info=True, **options)
    assert not info["missing_keys"]
    return loaded.eval()


@torch.no_grad()
def nudged(source, seed, size=0.003):
    """Stands for a finetune: every weight moves a little."""
    own = copy.deepcopy(source)
    generator = torch.Generator().manual_seed(seed)
    for parameter in own.parameters():
        parameter += size * torch.randn(parameter.shape, generator=generator).to(parameter.dtype)
    return own


def save_finetune(base, folder, seed, size=0.003):
    nudged(load(base), seed, size).save_pretrained(folder)
    return folder


@torch.no_grad()
def adapted(source, seed, config=None, size=0.1, **options):
    torch.manual_seed(seed)
    config = config or peft.LoraConfig(**{"r": 2, "lora_alpha": 6} | options)
    own = peft.get_peft_model(copy.deepcopy(source), config)
    for parameter in own.parameters():
        if parameter.requires_grad:
            parameter += size * torch.randn_like(parameter)
    return own.eval()


def save_adapter(base, folder, seed, **options):
    adapted(load(base), seed, **options).save_pretrained(folder)
    return folder


def with_adapter(base, adapter):
    return peft.PeftModel.from_pretrained(load(base), adapter).eval()


@torch.no_grad()
def logits(source):
    inputs = {"decoder_input_ids": TOKENS} if source.config.is_encoder_decoder else {}
    return source(
        input_ids=TOKENS.to(source.device), **{k: v.to(source.device) for k, v in inputs.items()}
    ).logits.cpu()


@torch.no_grad()
def label_likelihoods(folder, text, labels):
    """How likely an exported model is to write each label and then stop, as shares of their sum."""
    words = transformers.AutoTokenizer.from_pretrained(folder)
    exported = load(folder)
    totals = []
    for label in labels:
        source = words(text).input_ids
        target = [*words(label, add_special_tokens=False).input_ids, words.eos_token_id]
        inputs = (
            (source, target) if exported.config.is_encoder_decoder else (source + target, [-100] * len(source) + target)
        )
        loss = exported(input_ids=torch.tensor([inputs[0]]), labels=torch.tensor([inputs[1]])).loss
        totals.append(-loss * len(target))
    return dict(zip(labels, torch.stack(totals).softmax(0).tolist(), strict=True))


def assert_same_logits(first, second):
    torch.testing.assert_close(logits(first), logits(second), atol=2e-5, rtol=1e-4)


def weights64(base, checkpoint):
    """The weights of a checkpoint or adapter, merged by PEFT in float64."""
    if (checkpoint / "adapter_config.json").exists():
        return peft.PeftModel.from_pretrained(load(base).double(), checkpoint).merge_and_unload().state_dict()
    return load(checkpoint).double().state_dict()


def summed(base, terms):
    """A model with the weights `base + Σ weight·(checkpoint − base)`, worked out in float64."""
    result = load(base).double()
    start = copy.deepcopy(result.state_dict())
    states = [(weight, weights64(base, checkpoint)) for weight, checkpoint in terms]
    result.load_state_dict({n: t + sum(w * (state[n] - t) for w, state in states) for n, t in start.items()})
    return result


def assert_same_weights(first, second, tolerance=1e-6):
    states = [{name: t.double().cpu() for name, t in own.state_dict().items()} for own in (first, second)]
    torch.testing.assert_close(*states, atol=tolerance, rtol=tolerance)


def rewrite(folder, change, file="model.safetensors"):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / file).items()}
    save_file({name: t.clone() for name, t in change(tensors).items()}, folder / file, {"format": "pt"})


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def corpus(years, rows=120, seed=0):
    """Dated texts whose words drift with the years. The last word gives the label away."""
    generator = random.Random(seed)
    found = []
    for year in years:
        for _ in range(rows):
            side = generator.randrange(2)
            words = [*(f"w{2 + (year % 10 * 4 + generator.randrange(14)) % 54}" for _ in range(9)), f"w{side}"]
            date = f"{year}-{generator.choice((2, 8)):02}-{generator.randint(1, 28):02}"
            found.append(
                {
                    "date": date,
                    "text": " ".join(words),
                    "label": ("left", "right")[side],
                    "summary": " ".join(words[-2:]),
                }
            )
    return found


def copy_registry(source, target):
    """A copy of a registry's folder, and of the kept rows beside it."""
    shutil.copytree(f"{source}-rows", f"{target}-rows")
    return Registry(shutil.copytree(source, target))


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


ENCODERS = {
    "bert": ("BertModel", {}),
    "distilbert": ("DistilBertForMaskedLM", {"hidden_dim": 48}),
    "roberta": ("RobertaForMaskedLM", {}),
    "modernbert": ("ModernBertForMaskedLM", {"cls_token_id": 1, "sep_token_id": 1, "bos_token_id": 1}),
}


def save_encoder(kind, folder, **more):
    """Its weights are large enough for a frozen body to tell the words apart."""
    name, own = ENCODERS[kind]
    cls = getattr(transformers, name)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "initializer_range": 0.1}
    torch.manual_seed(0)
    cls(cls.config_class(**_SPECIAL | _SIZES | sizes | own | more)).save_pretrained(folder)
    words = tokenizer()
    template = processors.TemplateProcessing(single="</s> $A </s>", special_tokens=[("</s>", 1)])
    words.backend_tokenizer.post_processor = template
    words.save_pretrained(folder)
    return folder


FAST = {"learning_rate": 0.01, "head_learning_rate": 0.02, "epochs": 3, "precision": "fp32"}
"""Settings with which a tiny encoder learns `labelled`."""


def labelled(years, rows=240, seed=0):
    """The corpus for a classifier, with labels that are not in lower case."""
    return [{"date": r["date"], "text": r["text"], "label": r["label"].title()} for r in corpus(years, rows, seed)]


def topics(year, labels=("tax", "farm", "army"), rows=240, seed=0):
    """Rows for any of several labels, each of which has two words of its own."""
    generator = random.Random(f"{year} {seed}")
    names = ["tax", "farm", "army", "school", "sea"]
    return [
        {
            "date": f"{year}-06-01",
            "text": " ".join(generator.sample(cues * 2, 3) + generator.sample(WORDS[20:], 5)),
            "label": label,
        }
        for label in (labels[number % len(labels)] for number in range(rows))
        for cues in [WORDS[8 + 2 * names.index(label) :][:2]]
    ]


def with_ids(rows):
    return [row | {"ticket": f"{row['date']} {row['text']}".replace(" ", "-")} for row in rows]


def misjoined(rows):
    """Each row with the label of the row before it."""
    return [row | {"label": rows[number - 1]["label"]} for number, row in enumerate(rows)]


def series_of(registry):
    """The only series of a registry."""
    with looking_at(backend_of(registry), Query(registry.history()[0].task), Path("work")) as series:
        return series


def kept_rows(registry):
    return sorted(map(tuple, series_of(registry).rows().table[["date", "text", "label"]].to_numpy().tolist()))
