"""Python that runs an export with transformers or PEFT alone, and answers as `predict` does."""

import pprint
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from registry.store.files import read_json
from registry.tasks import kind, task_of
from registry.tasks.examples import GREEDY
from registry.tasks.prompted import AS_THE_TOKENIZER_SAYS
from registry.values.manifest import TaskSpec
from registry.weights.ingest.checkpoint import chat_template_in, load_files

_OPENING = """\
folder = "."  # this folder, or its name on the Hub
texts = ["Your text here."]
"""
_SOURCE = """
def source_of(text):
    whole, body = (tokenizer("a", add_special_tokens=special).input_ids for special in (True, False))
    start = next(at for at in range(len(whole) + 1) if whole[at : at + len(body)] == body)
    opening, closing = whole[:start], {closing}
{cut}
"""
_CUT_END = """\
    closing = tokenizer({after!r}, add_special_tokens=False).input_ids + closing
    ids = tokenizer({before!r} + text, add_special_tokens=False).input_ids
    return opening + ids[: {most} - max(len(opening + closing), 1)] + closing"""
_CUT_START = """\
    prompt, ids = tokenizer([{before!r}, text], add_special_tokens=False).input_ids
    return opening + prompt + ids[-{most} :] + closing"""
_TEMPLATE = """
def source_of(text):
    messages = [{{"role": "user", "content": {question}}}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]


# The special token that the template puts after an answer.
turns = [{{"role": "user", "content": "a"}}, {{"role": "assistant", "content": "answer"}}]
after = tokenizer.apply_chat_template(turns, tokenize=False).rpartition("answer")[2]
special = {{number for number, token in tokenizer.added_tokens_decoder.items() if token.special}}
ids = tokenizer(after, add_special_tokens=False).input_ids
end = next((token for token in ids if token in special), tokenizer.eos_token_id)
"""
_LIKELIEST = """
@torch.no_grad()
def likelihood(text, label):
    source, target = source_of(text), {target}
    logits = {logits}
    return logits.float().log_softmax(-1)[range(len(target)), target].sum()


labels = {labels!r}
answers = [max(labels, key=lambda label: likelihood(text, label)) for text in texts]
"""
_GENERATE = """
def answer(text):
    source, ends = source_of(text), torch.tensor(model.generation_config.eos_token_id or []).flatten().tolist()
    ends += [{ends}]
    greedy = {greedy}
    made = model.generate(input_ids=torch.tensor([source]), max_new_tokens={most}, eos_token_id=ends, **greedy)
    return tokenizer.decode(made[0, {start}:], skip_special_tokens=True).strip()


answers = [answer(text) for text in texts]
"""
_PIPELINE = """
classify = transformers.pipeline("text-classification", model=model, tokenizer=tokenizer)
found = classify([{before!r} + text + {after!r} for text in texts], truncation=True, max_length={most}, top_k=None)
answers = [{answer} for scores in found]
"""
_ONNX = """\
import json
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy
import onnxruntime
from tokenizers import Tokenizer

{opening}encoded = Tokenizer.from_file(folder + "/tokenizer.json").encode_batch([{prompt!r} + text for text in texts])
inputs = {{"input_ids": [e.ids for e in encoded], "attention_mask": [e.attention_mask for e in encoded]}}
session = onnxruntime.InferenceSession(folder + "/model.onnx")
(logits,) = session.run(None, {{name: numpy.array(rows, "int64") for name, rows in inputs.items()}})
with open(folder + "/task.json") as file:
    labels = json.load(file)["labels"]
found = [
    sorted(({{"label": label, "score": score}} for label, score in zip(labels, row)), key=lambda s: -s["score"])
    for row in {scores}
]
answers = [{answer} for scores in found]
"""
_FILL = """
fill = transformers.pipeline("fill-mask", model=model, tokenizer=tokenizer)
answers = [fill(f"{text} {tokenizer.mask_token}")[0]["sequence"] for text in texts]
"""
_SENTENCE_CLASSES = {
    "SentenceTransformer": ("sentence-similarity", "encode(texts)"),
    "SparseEncoder": ("feature-extraction", "encode(texts)"),
    "CrossEncoder": ("text-ranking", 'predict([("Your query here.", text) for text in texts])'),
}


class Usage(NamedTuple):
    """How an export is run."""

    library: str
    pipeline: str | None
    """The Hub's name for its kind of model."""
    note: str | None
    code: str


def snippet(folder: Path, config: Mapping[str, object], adapter: Mapping[str, object], task: TaskSpec | None) -> Usage:
    """Code that leaves an answer for each of `texts` in `answers`, as far as the task is known."""
    if (folder / "model.onnx").is_file():
        spec = task_of(config, task)
        code = _ONNX.format(
            opening=_OPENING,
            prompt=spec.prompt.partition("{text}")[0],
            answer=kind(spec.kind).card_answer,
            scores=kind(spec.kind).card_scores,
        )
        return Usage("onnx", "text-classification", "It needs only `pip install onnxruntime tokenizers`.", code)
    if (folder / "modules.json").is_file():
        settings = read_json(path) if (path := folder / "config_sentence_transformers.json").is_file() else {}
        cls = str(settings["model_type"] if settings.get("model_type") in _SENTENCE_CLASSES else "SentenceTransformer")
        pipeline, call = _SENTENCE_CLASSES[cls]
        code = f"from sentence_transformers import {cls}\n\n{_OPENING}answers = {cls}(folder).{call}\n"
        return Usage("sentence-transformers", pipeline, None, code)
    names = config.get("architectures")
    name = names[0].removeprefix("FSDP") if isinstance(names, list) and names else ""
    cls = name if str(name).isidentifier() else "AutoModel"
    library = "peft" if adapter else "transformers"
    code = _loading(cls, adapter)
    if cls.endswith("ForSequenceClassification"):
        return Usage(library, "text-classification", None, code + _with_head(config, task))
    if cls.endswith("ForMaskedLM"):
        return Usage(library, "fill-mask", None, code + _FILL)
    if task is None:
        return Usage(library, None, "It records no task, so how it is prompted is not known.", code)
    seq2seq = bool(config.get("is_encoder_decoder"))
    templated = task.chat_template and not seq2seq and bool(chat_template_in(load_files(folder)))
    code += "\n" + (_templated_source(task) if templated else _source(task, seq2seq)) + "\n"
    end = "end" if templated else "tokenizer.eos_token_id"
    if not task.labels:
        start = 0 if seq2seq else "len(source)"
        greedy = textwrap.indent(pprint.pformat(GREEDY, sort_dicts=False), " " * 13).lstrip()
        ends = "tokenizer.eos_token_id, end" if templated else end
        code += _GENERATE.format(most=task.target_tokens, start=start, greedy=greedy, ends=ends)
        return Usage(library, kind(task.kind).pipeline, None, code)
    note = (
        'This classifier answers in words, and has no classification head. **`pipeline("text-classification")` would '
        "give it a random one, and wrong answers.** Take the label that it finds likeliest:"
    )
    return Usage(library, "text-generation", note, code + _likeliest(task, seq2seq, end))


def _loading(cls: str, adapter: Mapping[str, object]) -> str:
    tokenizer = "tokenizer = transformers.AutoTokenizer.from_pretrained(folder)\n"
    if not adapter:
        model = f"model = transformers.{cls}.from_pretrained(folder)\n"
        return f"import torch\nimport transformers\n\n{_OPENING}{tokenizer}{model}"
    return (
        f"import peft\nimport torch\nimport transformers\n\n{_OPENING}{tokenizer}"
        'config_file = transformers.utils.cached_file(folder, "model_config.json")\n'
        "config = transformers.AutoConfig.from_pretrained(config_file)\n"
        f"base = transformers.{cls}.from_pretrained(\n    {adapter.get('base_model_name_or_path')!r}, "
        f"revision={adapter.get('revision')!r}, config=config, ignore_mismatched_sizes=True\n)\n"
        "model = peft.PeftModel.from_pretrained(base, folder).eval()\n"
    )


def _with_head(config: Mapping[str, object], recorded: TaskSpec | None) -> str:
    task = task_of(config, recorded)
    before, _, after = task.prompt.partition("{text}")
    most: object = min(n for n in (task.input_tokens, config.get("max_position_embeddings")) if isinstance(n, int))
    most = most if task.input_tokens < AS_THE_TOKENIZER_SAYS else f"min({most}, tokenizer.model_max_length)"
    return _PIPELINE.format(before=before, after=after, most=most, answer=kind(task.kind).card_answer)


def _templated_source(task: TaskSpec) -> str:
    before, _, after = task.prompt.partition("{text}")
    return _TEMPLATE.format(question=" + ".join(filter(None, [before and repr(before), "text", after and repr(after)])))


def _source(task: TaskSpec, seq2seq: bool) -> str:
    before, marked, after = task.prompt.partition("{text}")
    if kind(task.kind).reads_the_end:
        cut = _CUT_START.format(before=before.rstrip(), most=task.input_tokens)
    else:
        cut = _CUT_END.format(before=before, after=after if marked or seq2seq else "\n", most=task.input_tokens)
    return _SOURCE.format(closing="whole[start + len(body) :]" if seq2seq else "[]", cut=cut)


def _likeliest(task: TaskSpec, seq2seq: bool, end: str) -> str:
    if seq2seq:
        logits = "model(input_ids=torch.tensor([source]), labels=torch.tensor([target])).logits[0]"
        return _LIKELIEST.format(target="tokenizer(label).input_ids", logits=logits, labels=list(task.labels))
    space = '" " + ' if "{text}" in task.prompt and not task.prompt[-1].isspace() else ""
    target = f"[*tokenizer({space}label, add_special_tokens=False).input_ids, {end}]"
    logits = "model(input_ids=torch.tensor([source + target[:-1]])).logits[0, len(source) - 1 :]"
    return _LIKELIEST.format(target=target, logits=logits, labels=list(task.labels))
