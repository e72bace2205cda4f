"""Every chat template that TRL ships, on a tokenizer of bytes. Where TRL marks what is learnt, that is the oracle."""

import json
import re
from datetime import date
from importlib.resources import files

import pytest

from registry.data.tables.messages import turns_in, with_tools
from registry.errors import InputError
from registry.tasks.template import ChatTemplate
from tests import chats
from tests.chats import assistant, user

TEMPLATES = {
    path.name.removesuffix(".jinja"): path.read_text()
    for path in sorted((files("trl") / "chat_templates").iterdir())
    if path.name.endswith(".jinja")
}
CONTROL = re.compile(
    r"<[|\uff5c][\w▁ :-]+[|\uff5c]?>|<\w+\|>|</?s>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</assistant>"
)
TALK = [user("First question"), assistant("First answer"), user("Second question"), assistant("Second answer")]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}}
TOOL = {"type": "function", "function": {"name": "weather", "description": "The sky.", "parameters": SCHEMA}}
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
RESULT = {"role": "tool", "tool_call_id": "call_1", "content": "Rain"}
WITH_A_TOOL = with_tools(
    turns_in([user("Sky?"), assistant(None) | {"tool_calls": [CALL]}, RESULT, assistant("Wet")]), [TOOL]
)


def template_of(name):
    tokenizer = chats.tokenizer(TEMPLATES[name], eos="<eos>")
    tokenizer.add_special_tokens({"extra_special_tokens": sorted(set(CONTROL.findall(TEMPLATES[name])))})
    return ChatTemplate(tokenizer)


def today(turns):
    return [turns[0] | {"today": str(date.today())}, *turns[1:]]


def applied(template, turns, **options):
    """transformers' own tokens. The template of a model for images gets its texts in parts."""
    parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    return template.tokenizer.apply_chat_template(parts if template.renderer._wants_parts else turns, **options)


def learnt(template, examples):
    return [template.tokenizer.decode([(e.source + e.target)[place] for place in e.scored]) for e in examples]


def read_back(template, example, turns):
    reader = template.reader(example.source, turns)
    return reader and reader.read(template.tokenizer.decode(example.target), is_last=True).answer


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template(name):
    template = template_of(name)
    check_plain_turns(template)
    if "generation %}" in TEMPLATES[name] or "generation -%}" in TEMPLATES[name]:
        check_trls_mask(template)
    check_reasoning(template)
    if {"tools", "tool_calls", "a tool's result"} <= template.renderer.writes:
        check_tools(template)
    else:
        with pytest.raises(InputError, match=r"template (does not write|refuses)"):
            template.examples(WITH_A_TOOL, 9999, 999)


def check_plain_turns(template):
    examples = template.examples(today(TALK), 9999, 999)
    text = "".join(learnt(template, examples))
    assert re.findall(r"(First|Second) (\w+)", text) == [("First", "answer"), ("Second", "answer")]
    last = examples[-1]
    asked = applied(template, TALK[:3], add_generation_prompt=True)
    assert last.source == asked["input_ids"]
    assert last.target[-1] in template.end_tokens
    assert not template.end_tokens & set(last.target[:-1])
    turn = template.tokenizer.decode(last.source + last.target).rpartition("Second question")[2]
    assert turn.count("<think>") <= turn.count("</think>") <= 1
    assert read_back(template, last, TALK) in ("Second answer", None)


def check_trls_mask(template):
    """TRL also marks what the prompt has written already, and what follows the end token."""
    tokenizer = template.tokenizer
    theirs = applied(template, TALK[:2], return_assistant_tokens_mask=True)
    (example,) = template.examples(today(TALK[:2]), 9999, 999)
    ids = theirs["input_ids"]
    if ids[: len(example.source)] != example.source:
        return  # A finished turn does not go on from the prompt, so its mask says nothing of what is served.
    target = (
        example.target if ids[len(example.source) :][: len(example.target)] == example.target else example.target[:-1]
    )
    assert ids[: len(example.source) + len(target)] == example.source + target
    marks = theirs["assistant_masks"][len(example.source) :]
    assert not tokenizer.decode([token for token, mark in zip(target, marks, strict=False) if not mark]).strip()
    question = len(tokenizer(tokenizer.decode(ids).partition("First question")[0] + "First question").input_ids)
    assert not any(theirs["assistant_masks"][:question])


def check_reasoning(template):
    turns = [user("Question"), assistant("Answer") | {"reasoning_content": "Some thought"}]
    (example,) = template.examples(turns, 9999, 999)
    opens = template.tokenizer.decode(example.source).rstrip().endswith("<think>")
    if opens or "reasoning_content" in template.renderer.writes:
        answer = read_back(template, example, turns)
        assert (answer, answer.reasoning_content) == ("Answer", "Some thought")
        inline = [turns[0], assistant("<think>\nSome thought\n</think>\n\nAnswer")]
        assert template.examples(inline, 9999, 999) == [example]


def check_tools(template):
    text = "".join(learnt(template, template.examples(WITH_A_TOOL, 9999, 999)))
    assert [word in text for word in ("weather", "Oslo", "Wet", "Rain", "The sky")] == [True] * 3 + [False] * 2
    (example,) = template.examples(WITH_A_TOOL[:2], 9999, 999)
    if "tool_calls" not in (template.schema or {}).get("fields", ()):
        with pytest.raises(InputError, match="cannot be read"):
            template.reader(example.source, WITH_A_TOOL)
        return
    answer = read_back(template, example, WITH_A_TOOL)
    (call,) = answer.tool_calls
    assert (answer, call["function"]["name"], json.loads(call["function"]["arguments"])) == (
        "",
        "weather",
        {"city": "Oslo"},
    )


@pytest.mark.parametrize("name", ["llama3_2", "gptoss", "smollm3"])
def test_a_template_that_writes_the_date_gets_the_rows(name):
    template = template_of(name)
    assert "2019" in template.tokenizer.decode(template.source([user("a") | {"today": "2019-03-05"}]))
    assert str(date.today().year) not in template.tokenizer.decode(template.source([user("a")]))


def test_the_time_for_a_long_conversation_grows_with_its_turns(monkeypatch):
    template = template_of("qwen2_5")
    rendered = []
    text = template.renderer.text
    monkeypatch.setattr(
        template.renderer, "text", lambda turns, *a, **k: rendered.append(len(turns)) or text(turns, *a, **k)
    )
    work = []
    for count in (50, 200):
        rendered.clear()
        template.examples(TALK * count, 600, 99)
        work.append(sum(rendered))
    assert work[1] < 4.5 * work[0]
