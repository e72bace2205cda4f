"""An encoder as a folder that runs with onnxruntime and tokenizers alone."""

import json
import logging
import math
import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from registry.errors import InputError, WeightsError, gist
from registry.store.files import read_json
from registry.tasks.cutting import CHARACTERS_PER_TOKEN, batches, with_shared_room
from registry.tasks.model import TaskModel, inferring
from registry.values.manifest import TaskSpec
from registry.weights.tensor import Array

MODEL = "model.onnx"
PROBES = (
    "a",
    "The 2015 report was late, and nobody could say why.",
    "Ask for a refund of the second invoice. " * 9,
    "",
)
_TOLERANCE = {False: 1e-3, True: 0.35}
"""By how much a probability may differ from torch's, without and with int8."""
_TOKENS_PER_PASS = 256
_PADDING = 32
_HEAD_NODE = re.compile(r"classifier|pooler|/head/")


def check_installed() -> None:
    """Refuse to go on without ONNX's libraries."""
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise InputError("This needs onnx and onnxruntime. Install time-vectors with its `onnx` extra.")


def write_onnx(model: TaskModel, folder: Path, int8: bool) -> None:
    """Write a classifier's graph, tokenizer and labels. It is refused unless it answers as torch does."""
    runner = model.runner

    def logits(ids: Any, mask: Any, _: object) -> Any:
        return runner.model(input_ids=ids, attention_mask=mask).logits

    write_graph(model, folder, int8, logits, "logits", {})
    own_words = runner.tokenizer.convert_ids_to_tokens(list(range(10, min(len(runner.tokenizer), 40))))
    texts = [*PROBES, " ".join(own_words)]
    with inferring():
        wanted = model.encoded(texts).logits(runner)
    check_same_answers(OnnxModel(folder).logits(texts), wanted, int8)


def write_graph(
    model: TaskModel,
    folder: Path,
    int8: bool,
    forward: Callable[[Any, Any, Sequence[Any]], Any],
    output: str,
    more_inputs: Mapping[str, tuple[Array, dict[int, str]]],
) -> None:
    """Write the graph of `forward`, with the model's tokenizer and task.

    `forward` gets the tokens, their mask, and `more_inputs`, each of which has an example and the axes that may vary.
    """
    runner = model.runner
    is_decoder = runner.seq2seq or getattr(runner.model.config, "is_decoder", False)
    if is_decoder or not (runner.has_classifier and runner.tokenizer.is_fast):
        raise InputError(
            f"Only an encoder with a classification head is exported to ONNX, not a {type(runner.model).__name__}."
        )
    if model.spec.prompt.partition("{text}")[2]:
        raise InputError("A prompt that goes on after the text would be cut with it in ONNX. Save the model instead.")
    with TemporaryDirectory(dir=folder) as scratch:
        with inferring(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Tracing warns of every branch on a shape. The answers are checked later.
            _trace(model, Path(scratch) / MODEL, forward, output, more_inputs)
        _finish(Path(scratch) / MODEL, folder / MODEL, int8)
    backend = runner.tokenizer.backend_tokenizer
    tokenizer = type(backend).from_str(backend.to_str())
    tokenizer.enable_truncation(model.most_tokens, direction=runner.tokenizer.truncation_side)
    tokenizer.enable_padding(pad_id=runner.filler, pad_token=tokenizer.id_to_token(runner.filler))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(runner.model.config.to_json_string())
    (folder / "task.json").write_text(json.dumps(model.spec.model_dump(), indent=2) + "\n")


def check_same_answers(logits: Array, wanted: Array, int8: bool) -> None:
    """Refuse an export whose logits give other probabilities than torch's do."""
    ours, theirs = (np.exp(each - np.logaddexp.reduce(each, 1, keepdims=True)) for each in (logits, wanted))
    error = float(np.abs(ours - theirs).max())
    if not error <= _TOLERANCE[int8]:
        remedy = " Leave out int8." if int8 else ""
        raise WeightsError(f"In ONNX a probability is off by {error:.2g}, so the export is not kept.{remedy}")


class OnnxModel:
    """An exported folder, loaded. Each pass has one core, which wastes less than dividing each operation does."""

    def __init__(self, folder: Path) -> None:
        import onnxruntime
        from tokenizers import Tokenizer

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(str(folder / MODEL), options, providers=["CPUExecutionProvider"])
        self._input_names = [each.name for each in self._session.get_inputs()]
        self._cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._pool = ThreadPoolExecutor(self._cores)
        self.spec = TaskSpec(**read_json(folder / "task.json"))
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._filler = (self._tokenizer.padding or {})["pad_id"]
        self._truncation = self._tokenizer.truncation or {}
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True

    def logits(self, texts: Sequence[str]) -> Array:
        """A row for each text."""
        return self.outputs(texts, [list(range(len(texts)))], lambda _: {})

    def outputs(
        self, texts: Sequence[str], groups: Sequence[list[int]], more_inputs: Callable[[list[int]], dict[str, Array]]
    ) -> Array:
        """The graph's output for each text. A pass has texts of one of the `groups`, and `more_inputs` for those."""
        sources = list(map(self._source, texts))
        size = min(_TOKENS_PER_PASS, math.ceil(len(sources) / self._cores) * max(map(len, sources)))
        passes = [
            [group[place] for place in places]
            for group in groups
            for places in batches([len(sources[number]) for number in group], size, padding=_PADDING)
        ]
        passes.sort(key=lambda numbers: -len(numbers) * len(sources[numbers[0]]))

        def run(numbers: list[int]) -> Array:
            lengths = np.array([len(sources[number]) for number in numbers])
            mask = np.arange(lengths.max()) < lengths[:, None]
            ids = np.full(mask.shape, self._filler, np.int64)
            ids[mask] = [token for number in numbers for token in sources[number]]
            inputs = {"input_ids": ids, "attention_mask": mask.astype(np.int64), **more_inputs(numbers)}
            return np.asarray(self._session.run(None, {name: inputs[name] for name in self._input_names})[0])

        return np.concatenate(list(self._pool.map(run, passes)))[np.concatenate(passes).argsort()]

    def _source(self, text: str) -> list[int]:
        """A text's tokens, as `Runner.sources` gives them."""
        prompt = self.spec.prompt.partition("{text}")[0]
        room = self._truncation["max_length"] - self._tokenizer.num_special_tokens_to_add(False)
        side = "right" if prompt else self._truncation["direction"]
        text = with_shared_room(text, room - self._count_tokens(prompt), self._count_tokens)
        most = CHARACTERS_PER_TOKEN * room
        encoded = self._tokenizer.encode(
            prompt + (text[-most:] if side == "left" else text[:most]), add_special_tokens=False
        )
        encoded.truncate(room, direction=side)
        return list(self._tokenizer.post_process(encoded).ids)

    def _count_tokens(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False)) if text else 0


def _trace(
    model: TaskModel,
    path: Path,
    forward: Callable[[Any, Any, Sequence[Any]], Any],
    output: str,
    more_inputs: Mapping[str, tuple[Array, dict[int, str]]],
) -> None:
    import torch

    class Traced(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = model.runner.model

        def forward(self, ids: torch.Tensor, mask: torch.Tensor, *more: torch.Tensor) -> Any:
            with model.runner.only_the_first_token():
                return forward(ids, mask, more)

    ids, mask = model.runner.padded(model.sources(PROBES))
    axes = {name: {0: "texts", 1: "tokens"} for name in ("input_ids", "attention_mask")}
    axes |= {name: varying for name, (_, varying) in more_inputs.items()}
    try:
        model.runner.model.set_attn_implementation("eager")
        torch.onnx.export(
            Traced().eval(),
            (ids, mask.long(), *(torch.from_numpy(example) for example, _ in more_inputs.values())),
            str(path),  # Only for a str does torch write a model of over 2 GiB.
            input_names=list(axes),
            output_names=[output],
            dynamic_axes=axes | {output: {0: "texts"}},
            opset_version=17,
            dynamo=False,
        )
    except (RuntimeError, TypeError, IndexError) as error:
        raise WeightsError(f"torch cannot export this model to ONNX: {gist(error)}") from None


def _finish(traced: Path, path: Path, int8: bool) -> None:
    """Put a traced graph in its place. The weights of one over 2 GiB go into one file beside it.

    With int8, the encoder's weights get 7 bits and a scale for each output: 8 overflow on a CPU without VNNI.
    """
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    is_large = len(list(traced.parent.iterdir())) > 1
    if not int8:
        onnx.save(onnx.load(traced), path, save_as_external_data=is_large, location=f"{MODEL}.data")
        return
    head = [
        node.name for node in onnx.load(traced, load_external_data=False).graph.node if _HEAD_NODE.search(node.name)
    ]
    head += [f"{name}_MatMul" for name in head]  # onnxruntime renames a Gemm before it reads this list.
    logging.disable(logging.WARNING)
    try:
        quantize_dynamic(
            traced,
            path,
            ["MatMul"],
            per_channel=True,
            reduce_range=True,
            nodes_to_exclude=head,
            use_external_data_format=is_large,
        )
    finally:
        logging.disable(logging.NOTSET)
