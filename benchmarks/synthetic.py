"""Models with real shapes and random weights, and texts for them. None of it needs a network."""

import random
from pathlib import Path
from typing import Any

import numpy as np

from registry.values.manifest import DType, TaskSpec
from registry.values.plan import Plan, Term
from registry.weights.ingest.draft import Draft, Drafts, draft_vector
from registry.weights.tensor import CHUNK, NUMPY, Array, InMemory, Tensor
from registry.weights.tensorfile import write_tensors


def _llama(width: int, inner: int, layers: int, heads: int, groups: int, vocabulary: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": groups, "max_position_embeddings": 4096}


_MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 12}
_TIED = {"tie_word_embeddings": True}
_SHAPES: dict[str, tuple[str, DType, dict[str, Any]]] = {
    "MiniLM": ("BertModel", "F32", _MINILM),
    "T5-small": ("T5ForConditionalGeneration", "F32", {"decoder_start_token_id": 0}),
    "360M": ("LlamaForCausalLM", "BF16", _llama(960, 2560, 32, 15, 5, 49152) | _TIED),
    "1B": ("LlamaForCausalLM", "BF16", _llama(2048, 8192, 16, 32, 8, 128256) | _TIED),
    "7B": ("LlamaForCausalLM", "BF16", _llama(4096, 11008, 32, 32, 32, 32000)),
}
_TINY = {"hidden_size": 96, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
_TINY |= {"vocab_size": 256, "num_key_value_heads": 1}


class _Noise(Tensor):
    def __init__(self, values: Array, dtype: DType, shape: tuple[int, ...], seed: int) -> None:
        self.values = values
        self.dtype = dtype
        self.shape = shape
        self.seed = seed

    def chunk(self, index: int, slot: str = "read") -> Array:
        start = (self.seed * 1009 + index * 7919) % CHUNK
        extent = self.extent(index)
        return self.values[start : start + extent.stop - extent.start]


def saved(name: str, folder: Path, tiny: bool = False) -> Path:
    """Write a model that has the shapes of a real one, or only its architecture."""
    architecture, dtype, sizes = _SHAPES[name]
    return _written(architecture, dtype, sizes | (_TINY if tiny else {}), folder)


def llama(folder: Path, layers: int, dtype: DType = "F32") -> Path:
    """Write a Llama that has 50 million parameters a layer, and a small vocabulary."""
    return _written("LlamaForCausalLM", dtype, _llama(2048, 5376, layers, 32, 32, 1000), folder)


def texts(count: int, words: int, vocabulary: int, seed: int = 0) -> list[str]:
    """Texts in which each word is one token of such a model."""
    rng = random.Random(seed)
    return [" ".join(f"w{rng.randrange(3, vocabulary)}" for _ in range(words)) for _ in range(count)]


def plan_of(run: Path, base: Draft, spec: TaskSpec, drafts: Drafts) -> Plan:
    """The plan of one finetune, which is read where it lies."""
    vector = drafts.keep(draft_vector(run, drafts.keep(base), spec))
    term = Term(task="task", period="2020", vector=vector.manifest.id, weight=1)
    return Plan(domain="default", task="task", period="2020", base=base.manifest.id, method="exact", terms=(term,))


def _written(architecture: str, dtype: DType, sizes: dict[str, Any], folder: Path) -> Path:
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    cls = getattr(transformers, architecture)
    config = cls.config_class(**sizes, pad_token_id=0, eos_token_id=1, architectures=[architecture])
    config.dtype = NUMPY[dtype].name
    config.save_pretrained(folder)
    vocabulary = ["<pad>", "</s>", "<unk>", *(f"w{number}" for number in range(3, config.vocab_size))]
    words: Any = Tokenizer(models.WordLevel({word: number for number, word in enumerate(vocabulary)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    with torch.device("meta"):
        parameters = dict(cls(config).named_parameters())
    values = (np.random.default_rng(0).standard_normal(2 * CHUNK) * 0.02).astype(NUMPY[dtype])
    tensors: dict[str, Tensor] = {}
    for seed, (name, parameter) in enumerate(parameters.items()):
        is_scale = parameter.dim() == 1 and name.endswith("weight")
        shape = tuple(parameter.shape)
        tensors[name] = InMemory(np.ones(shape, NUMPY[dtype])) if is_scale else _Noise(values, dtype, shape, seed)
    write_tensors(folder / "model.safetensors", tensors)
    return folder
