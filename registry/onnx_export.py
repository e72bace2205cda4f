"""An encoder as a folder that runs with onnxruntime and tokenizers alone."""

import json
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from registry.errors import InputError, WeightsError, gist
from registry.files import read_json
from registry.tasks.model import TaskModel, inferring
from registry.values.manifest import TaskSpec
from registry.weights.tensor import Array

MODEL = "model.onnx"
_PROBES = (
    "a",
    "The 2015 report was late, and nobody could say why.",
    "Ask for a refund of the second invoice. " * 9,
    "",
)
_TOLERANCE = {False: 1e-3, True: 0.35}
"""By how much a probability may differ from torch's, without and with int8."""
_TOKENS_PER_PASS = 1024


def write_onnx(model: TaskModel, folder: Path, int8: bool) -> None:
    """Write a classifier's graph, tokenizer and labels. It is refused unless it answers as torch does."""
    runner, config = model.runner, model.runner.model.config
    if (
        not runner.has_classifier
        or runner.seq2seq
        or getattr(config, "is_decoder", False)
        or not runner.tokenizer.is_fast
    ):
        raise InputError(
            f"Only an encoder with a classification head is exported to ONNX, not a {type(runner.model).__name__}."
        )
    if model.spec.prompt.partition("{text}")[2]:
        raise InputError("A prompt that goes on after the text would be cut with it in ONNX. Save the model instead.")
    with inferring(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Tracing warns of every branch on a shape. The check below settles it.
        _trace(model, folder / MODEL)
    if int8:
        _quantise(folder / MODEL)
    tokenizer = type(runner.tokenizer.backend_tokenizer).from_str(runner.tokenizer.backend_tokenizer.to_str())
    tokenizer.enable_truncation(model.most_tokens, direction=runner.tokenizer.truncation_side)
    tokenizer.enable_padding(pad_id=runner.filler, pad_token=tokenizer.id_to_token(runner.filler))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(config.to_json_string())
    (folder / "task.json").write_text(json.dumps(model.spec.model_dump(), indent=2) + "\n")
    texts = [
        *_PROBES,
        " ".join(runner.tokenizer.convert_ids_to_tokens(list(range(10, min(len(runner.tokenizer), 40))))),
    ]
    with inferring():
        wanted = runner.classify(model.sources(texts)).cpu().numpy()
    ours, theirs = (
        np.exp(x - np.logaddexp.reduce(x, 1, keepdims=True)) for x in (OnnxModel(folder).logits(texts), wanted)
    )
    if not (error := float(np.abs(ours - theirs).max())) <= _TOLERANCE[int8]:
        raise WeightsError(
            f"In ONNX a probability is off by {error:.2g}, so the export is not kept.{' Leave out int8.' * int8}"
        )


class OnnxModel:
    """Such a folder, loaded."""

    def __init__(self, folder: Path) -> None:
        import onnxruntime
        from tokenizers import Tokenizer

        options = onnxruntime.SessionOptions()
        options.add_session_config_entry(
            "session.intra_op.allow_spinning", "0"
        )  # A server has other work between passes.
        self._session = onnxruntime.InferenceSession(str(folder / MODEL), options, providers=["CPUExecutionProvider"])
        self._tokenizer, self.spec = (
            Tokenizer.from_file(str(folder / "tokenizer.json")),
            TaskSpec(**read_json(folder / "task.json")),
        )
        self._filler, self._cut = (self._tokenizer.padding or {})["pad_id"], self._tokenizer.truncation or {}
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True

    def logits(self, texts: Sequence[str]) -> Array:
        """A row for each text."""
        from registry.tasks.runner import batches

        prompt, longest = self.spec.prompt.partition("{text}")[0], 32 * self._cut["max_length"]
        whole = self._cut["direction"] == "left"
        sources = [e.ids for e in self._tokenizer.encode_batch([prompt + (t if whole else t[:longest]) for t in texts])]
        found = np.zeros((len(texts), len(self.spec.labels)), np.float32)
        for group in batches(list(map(len, sources)), _TOKENS_PER_PASS):
            mask = np.arange(len(sources[group[0]])) < np.array([len(sources[number]) for number in group])[:, None]
            ids = np.full(mask.shape, self._filler, np.int64)
            ids[mask] = [token for number in group for token in sources[number]]
            found[group] = self._session.run(None, {"input_ids": ids, "attention_mask": mask.astype(np.int64)})[0]
        return found


def _trace(model: TaskModel, path: Path) -> None:
    import torch

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = model.runner.model

        def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> Any:
            with model.runner.only_the_first_token():
                return self.network(input_ids=ids, attention_mask=mask).logits

    ids, mask = model.runner.padded(model.sources(_PROBES))
    names = ["input_ids", "attention_mask"]
    axes = {name: {0: "texts", 1: "tokens"} for name in names} | {"logits": {0: "texts"}}
    try:
        model.runner.model.set_attn_implementation("eager")
        torch.onnx.export(
            Logits().eval(), (ids, mask.long()), path, input_names=names, output_names=["logits"], dynamic_axes=axes,
            opset_version=17, dynamo=False,
        )  # fmt: skip
    except (RuntimeError, TypeError, IndexError) as error:
        raise WeightsError(f"torch cannot export this model to ONNX: {gist(error)}") from None


def _quantise(path: Path) -> None:
    """The weights of the encoder's layers get 7 bits and a scale for each output: 8 overflow on a CPU without VNNI."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    head = [node.name for node in onnx.load(path).graph.node if "classifier" in node.name or "pooler" in node.name]
    logging.disable(logging.WARNING)
    try:
        quantize_dynamic(path, path, ["MatMul"], per_channel=True, reduce_range=True, nodes_to_exclude=head)
    finally:
        logging.disable(logging.NOTSET)
