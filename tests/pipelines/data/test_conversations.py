"""Conversations as people really have them."""

import json
from pathlib import Path

import openai
import pandas
import pytest
from starlette.testclient import TestClient

import pipelines
from pipelines.data.split import read_splits
from pipelines.serving.predicting import Predictor
from pipelines.serving.server import application
from registry import RegistryWarning
from registry.api import backend_of
from registry.data.sources import Source
from registry.data.tables.messages import turns_in
from registry.planning.query import Query
from registry.tasks import kind
from registry.tasks.template import ChatTemplate
from tests import chats, tiny
from tests.chats import assistant, user

CALL = {"type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
TOOL = {"type": "function", "function": {"name": "f"}}


def read(*rows):
    reader = kind("chat").reader(Source.of([{"date": "2019"} | row for row in rows]))
    found = [turns_in(row.fields["text"]) + turns_in(row.fields["summary"], "assistant") for row in reader.rows()]
    return found, reader.dropped


@pytest.mark.parametrize(
    "row, turns",
    [
        ({"instruction": "q", "context": "c", "response": "a"}, [user("q\n\nc"), assistant("a")]),
        ({"prompt": "q", "documents": ["c", "d"], "completion": "a"}, [user("q\n\nc\n\nd"), assistant("a")]),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, [user("q"), assistant("a")]),
        ({"chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("b")]}, [user("q"), assistant("a")]),
        ({"prompt": "q", "messages": [user("q"), assistant("a")]}, [user("q"), assistant("a")]),
        (
            {"prompt": "q", "output": "a", "history": '[["p", "b"]]'},
            [user("p"), assistant("b"), user("q"), assistant("a")],
        ),
        (
            {"prompt": "q", "output": "a", "history": [user("p"), assistant("b")]},
            [user("p"), assistant("b"), user("q"), assistant("a")],
        ),
        (
            {"prompt": "q", "output": "a", "system_prompt": "s"},
            [{"role": "system", "content": "s"}, user("q"), assistant("a")],
        ),
        ({"messages": [user([{"type": "text", "value": "q"}]), assistant("a")]}, [user("q"), assistant("a")]),
        (
            {"messages": [user("q"), assistant("a") | {"thinking": "t"}]},
            [user("q"), assistant("a") | {"reasoning_content": "t"}],
        ),
        (
            {"messages": [user("q"), assistant("a"), user("r"), assistant("b") | {"weight": 0}]},
            [user("q"), assistant("a")],
        ),
        (
            {
                "conversations": [
                    {"from": "human", "value": "q"},
                    {"from": "function_call", "value": '{"name": "f", "arguments": {"x": 1}}'},
                ],
                "tools": '[{"name": "f"}]',
            },
            [user("q") | {"tools": [TOOL]}, assistant("") | {"tool_calls": [CALL]}],
        ),
    ],
)
def test_a_form_is_read_whole(row, turns):
    assert read(row)[0] == [turns]


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"train": False}, {"loss_mask": 0}, {"masked": True}, {"content": None}]
)
def test_a_turn_that_is_marked_is_read_and_not_learnt(mark):
    (turns,), dropped = read({"messages": [user("q"), assistant("bad") | mark, user("r"), assistant("a")]})
    (example,) = ChatTemplate(tokenizer := chats.tokenizer()).examples(turns, 999, 99)
    assert (tokenizer.decode(example.target), example.earlier_answers, dropped.turns) == ("a<|im_end|>", (), 1)


@pytest.mark.parametrize(
    "row, reason",
    [
        ({"prompt": "q", "completion": "a", "label": False}, "a mark that says not to learn it"),
        ({"prompt": "q", "completion": "a", "kto_tag": "false"}, "a mark that says not to learn it"),
        ({"messages": json.dumps([user("q"), assistant("An answer.")])[:-3]}, "cut short"),
        ({"prompt": "q", "completion": "a", "images": ["a.png"]}, "the column 'images'"),
        ({"prompt": "q", "completion": "a", "history": "earlier"}, "`history`"),
    ],
)
def test_a_row_that_cannot_be_learnt_is_counted_with_its_line(row, reason):
    found, dropped = read({"prompt": "p", "completion": "b", "label": True}, row)
    (described,) = map(dropped.describe, dropped.counts)
    assert (len(found), reason in described, "line 2" in described) == (1, True, True)


def test_the_rows_of_one_conversation_share_a_split_though_all_begin_alike():
    rows = []
    for number in range(200):
        opening = [user("Hello, I need some help"), assistant("With what?")] * (number % 2)
        turns = opening + [t for n in range(3) for t in (user(f"Order {number} question {n}"), assistant(f"{number}"))]
        rows += [{"date": "2019", "messages": turns[:end]} for end in range(len(opening) + 2, len(turns) + 1, 2)]
    splits = read_splits(kind("chat").reader(Source.of(rows)), "year")
    assert set(splits.groupby("summary")["split"].nunique()) == {1}
    assert all(splits[splits["summary"].astype(int) % 2 == odd]["split"].nunique() == 3 for odd in (0, 1))


def test_tvec_split_takes_conversations(tvec):
    assert tvec("split", tiny.write_jsonl(Path("a.jsonl"), chats.rows(2019)), "--out", "out", "--json").code == 0
    assert sum(len(pandas.read_json(path, lines=True)) for path in Path("out/2019").glob("*.jsonl")) == 120


@pytest.mark.filterwarnings("ignore:The vector used", "ignore:Dropped", "ignore:.* ids have revisions")
def test_other_answers_are_all_kept_unless_an_id_says_that_they_are_revisions(support):
    def answers():
        table = tiny.series_of(support).rows().table
        return sorted(table.loc[table["text"] == "q", "summary"])

    rows = [{"date": "2020-06-01", "messages": [user("q"), assistant(answer)]} for answer in "abc"]
    for batch in (rows[:2], rows):
        pipelines.update("support", batch)
    assert answers() == ["a", "b", "c"]
    for answer in "de":
        pipelines.update(
            "support", [rows[0] | {"n": 1, "messages": [user("q"), assistant(answer)]}], columns={"id": "n"}
        )
    assert answers() == ["a", "b", "c", "e"]


@pytest.mark.filterwarnings("ignore:The (newest )?vector used", "ignore:support 2022 is staged")
def test_a_refused_conversation_is_set_aside_and_blocks_nothing(support):
    refused = [{"date": "2022-06-01", "messages": [user(f"q{n}"), assistant("a")], "tools": [TOOL]} for n in range(3)]
    with pytest.warns(RegistryWarning, match="Set aside .* does not write tools"):
        assert pipelines.update("support", chats.rows(2022) + refused[:1]).trained == ["2022"]
        assert pipelines.update("support", refused[1:]).held


WITH_TOOLS = (
    "{% if tools %}T:{{ tools[0].function.name }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role[0] }}"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<c>{{ c.function.name }} {{ c.function.arguments | tojson }}</c>{% endfor %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>a{% endif %}"
)


@pytest.mark.filterwarnings("ignore:The (newest )?vector used")
def test_calls_and_reasoning_are_learnt_and_come_back_apart(reg, tmp_path, tvec):
    base = chats.save_base(tmp_path / "base", template=WITH_TOOLS)
    asked = assistant(None) | {"tool_calls": [CALL], "reasoning_content": "hm"}
    rest = [asked, {"role": "tool", "content": "7"}, assistant("ok") | {"reasoning_content": "so"}]
    rows = [{"date": "2019", "messages": [user(str(n)), *rest], "tools": [TOOL]} for n in range(100)]
    pipelines.train(
        rows, task="agent", base=base, training=chats.FAST | {"method": "full", "epochs": 8}, target_tokens=60
    )
    (answer,) = reg.resolve("agent").predict([{"messages": [user("5")], "tools": [TOOL]}])
    assert (answer, answer.reasoning_content, answer["tool_calls"][0]["function"]) == ("", "hm", CALL["function"])
    with TestClient(application(Predictor(backend_of(None), Query("agent")))) as http:
        client = openai.OpenAI(base_url="http://testserver/v1", api_key="none", http_client=http)
        options = {"model": "agent", "tools": [TOOL], "temperature": 0, "metadata": {"run": "7"}, "user": "u"}
        (choice,) = client.chat.completions.create(messages=[user("5")], **options).choices
        message = choice.message
        assert (choice.finish_reason, message.content, message.reasoning_content) == ("tool_calls", None, "hm")
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "7"}
        chunks = client.chat.completions.create(messages=[user("5"), message, result], stream=True, **options)
        deltas = [chunk.choices[0].delta.to_dict() for chunk in chunks]
        assert ["".join(delta.get(name, "") for delta in deltas) for name in ("reasoning_content", "content")] == [
            "so",
            "ok",
        ]
        body = {"dataframe_records": [{"messages": [user("5")], "tools": [TOOL]}]}
        assert (
            http.post("/invocations", json=body).json()["predictions"][0]["tool_calls"][0]["function"]
            == CALL["function"]
        )
    assert (
        tvec("predict", "agent", tiny.write_jsonl(Path("a.jsonl"), body["dataframe_records"]), "--out", "b.csv").code
        == 0
    )
    assert pandas.read_csv("b.csv")["reasoning_content"].item() == "hm"
