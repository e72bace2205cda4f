"""The kind `chat` through the whole loop, and other kinds on a base with a chat template."""

import json
import math
import re
from pathlib import Path

import pandas
import pytest
import torch
import transformers

import pipelines
from pipelines.project.layout import Project
from pipelines.project.yaml_files import read_yaml, to_yaml
from registry import RegistryError, RegistryWarning
from registry.data.sampling import all_rows, is_held_out
from registry.data.sources import Source
from registry.data.tables.messages import turns_in
from registry.tasks import kind, kind_for
from tests import chats, projects, tiny
from tests.chats import assistant, user

pytestmark = pytest.mark.filterwarnings("ignore:The vector used", "ignore:Thin")
SYSTEM = {"role": "system", "content": "Be brief."}
TALK = [SYSTEM, user("Hi"), assistant("Yes?"), user("Sort it.\n\n2, 1"), assistant("1, 2")]
SHAREGPT = {"system": "system", "user": "human", "assistant": "gpt"}
FORMS = {
    "messages": {"messages": TALK},
    "parts": {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in TALK]},
    "an unanswered end": {"messages": [*TALK, user("Thanks")]},
    "sharegpt": {"conversations": [{"from": SHAREGPT[turn["role"]], "value": turn["content"]} for turn in TALK]},
    "completion": {"prompt": TALK[:-1], "completion": TALK[-1:]},
    "alpaca": {"system": "Be brief.", "instruction": "Sort it.", "input": "2, 1", "output": "1, 2", "text": "### Sort"},
}
WRITERS = {
    "rows.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "rows.json": lambda frame, path: frame.to_json(path, orient="records"),
    "rows.csv": lambda frame, path: frame.to_csv(path, index=False),
    "rows.parquet": lambda frame, path: frame.to_parquet(path),
}


def stock_answer(folder, turns):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    made = tiny.load(folder).generate(ids, max_new_tokens=8, do_sample=False)
    return tokenizer.decode(made[0, ids.shape[1] :], skip_special_tokens=True).strip()


def run_card(folder, texts):
    code = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    code = code.replace('folder = "."', f"folder = {str(folder)!r}").replace('["Your text here."]', repr(texts))
    exec(code, names := {})
    return names["answers"]


@pytest.mark.parametrize("file", WRITERS)
@pytest.mark.parametrize("form", FORMS)
def test_each_form_in_each_file_gives_the_same_conversation(form, file):
    WRITERS[file](pandas.DataFrame([{"date": "2021-03-01", **FORMS[form]}] * 2), file)
    source = Source.of(file)
    assert kind_for(source) is kind("chat")
    row, _ = all_rows(kind("chat").reader(source))
    assert turns_in(row["text"]) == ([SYSTEM, TALK[3]] if form == "alpaca" else TALK[:-1])
    assert row["summary"] == "1, 2"


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([user("a"), {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}], "a call of a tool"),
        ([user([{"type": "image_url"}]), assistant("b")], "a part of the type .image_url."),
        ([user("a"), {"role": "narrator", "content": "b"}], "the role 'narrator'"),
        ([user("a")], "no answer"),
    ],
)
def test_a_row_that_cannot_be_learnt_from_is_dropped_with_its_reason(messages, reason):
    with pytest.warns(RegistryWarning, match=f"Dropped 1 row with {reason}.*line 2"):
        assert len(all_rows(kind("chat").reader(Source.of([{"messages": TALK}, {"messages": messages}])))) == 1


def test_each_year_has_its_own_answers_and_the_export_and_its_card_give_the_same(support):
    questions = ["17 aaa", "2 bbb", "903 ccc"]
    assert support.resolve("support, 2019").predict(questions) == ["A old", "B old", "C old"]
    found = support.resolve("support, today")
    assert found.predict([[user(question)] for question in questions]) == ["A new", "B new", "C new"]
    folder = found.save("model")
    assert found.predict([TALK[:-1]]) == [stock_answer(folder, TALK[:-1])]
    for export in (folder, found.save_adapter("adapter")):
        assert run_card(export, questions) == ["A new", "B new", "C new"]


def test_perplexity_is_that_of_the_assistants_tokens_alone(support):
    found = support.resolve("support, 2020")
    talk = chats.rows(2019, 1, seed=3)[0]["messages"] + chats.rows(2021, 1, seed=3)[0]["messages"]
    marked = found.tokenizer.apply_chat_template(
        talk, chat_template=chats.MARKED_TEMPLATES["smollm2"], return_assistant_tokens_mask=True, return_tensors="pt"
    )
    labels = marked["input_ids"].masked_fill(~marked["assistant_masks"].bool(), -100)
    with torch.no_grad():
        wanted = math.exp(found.model(marked["input_ids"], labels=labels).loss)
    assert found.score([{"messages": talk}]).score == pytest.approx(wanted, rel=1e-4)


def test_score_can_add_rouge(support, tvec):
    tiny.write_jsonl(Path("rows.jsonl"), chats.rows(2021, 20, seed=3))
    assert tvec("score", "support, 2021", "--data", "rows.jsonl", "--rouge", "--json").json["rouge_l"]["value"] == 100
    assert support.resolve("support, 2019").score("rows.jsonl", rouge=True).rouge_l.value == 50


def test_update_takes_good_rows_and_holds_answers_that_are_off_by_a_row(support):
    rows = chats.rows(2022, 60)
    moved = [row | {"messages": [row["messages"][0], rows[n - 1]["messages"][1]]} for n, row in enumerate(rows)]
    held = pipelines.update("support", moved)
    assert held.exit_status == 4
    assert "fit other rows' texts about as well" in held.batches[0].note
    assert pipelines.update("support", [row | {"date": "2022"} for row in chats.rows(2019, 120, seed=1)]).promoted == [
        "2022"
    ]


def test_a_conversation_can_be_forgotten(support):
    secret = next(row for row in chats.rows(2021) if is_held_out(row["messages"][0]["content"]))
    assert "Erased 1 kept rows" in str(pipelines.forget("support", [secret]))
    assert secret["messages"][0]["content"] not in {text for _, text, _ in tiny.kept_rows(support)}


def test_a_project_trains_on_conversations(reg, chat_base, tvec):
    data = tiny.write_jsonl(Path("chats.jsonl"), chats.rows(2019))
    assert tvec("init", ".", "--data", data, "--base", chat_base, "--json").json["kind"] == "chat"
    fields = read_yaml(Path("params.yaml"))
    fields["training"] |= chats.FAST
    Path("params.yaml").write_text(to_yaml(fields))
    projects.run_stages(Project())
    assert reg.resolve("chat, 2019").predict("7 ccc") == ["C old"]


def test_check_measures_answers_and_without_them_only_the_text(support):
    old_habits = [row | {"date": "2023"} for row in chats.rows(2019, 30, seed=3)]
    assert pipelines.check("support", old_habits, max_drop=20).stale
    questions = [row | {"messages": row["messages"][:1]} for row in old_habits]
    (period,) = pipelines.check("support", questions).periods
    assert period.estimate is None
    assert period.text_moved < 0.2


def test_backtest_shows_what_the_hidden_years_own_rows_are_worth(support):
    rows = {row["method"]: row for row in pipelines.backtest("support").records()}
    assert rows["hidden vector"]["score"] < 1.2 < rows["nearest"]["score"]


def test_a_file_of_conversations_is_predicted(support, tvec):
    rows = [{"date": year, "messages": [user("5 bbb")]} for year in ("2019", "2021")]
    assert tvec("predict", "support", tiny.write_jsonl(Path("in.jsonl"), rows), "--out", "out.jsonl").code == 0
    assert [json.loads(line)["prediction"] for line in Path("out.jsonl").read_text().splitlines()] == ["B old", "B new"]


@pytest.mark.parametrize("spec", [{}, {"kind": "summarization"}, {"labels": "A new,B new,C new"}], ids=str)
def test_an_imported_finetune_is_asked_through_its_template(spec, support, chat_base):
    support.add(support.resolve("support, 2021").save("tuned"), task="theirs", period=2021, base=chat_base, **spec)
    found = support.resolve("theirs, 2021")
    assert found.predict(["4 ccc", "51 aaa"]) == ["C new", "A new"]
    assert run_card(found.save("out"), ["4 ccc", "51 aaa"]) == ["C new", "A new"]


def test_lengths_follow_the_rows_and_a_small_period_gets_enough_steps(reg, bases, tvec):
    rows = [row | {"summary": " ".join(tiny.WORDS[8:] * 2)} for row in tiny.corpus([2020], 50)]
    tiny.write_jsonl(Path("rows.jsonl"), [{name: row[name] for name in ("date", "text", "summary")} for row in rows])
    settings = ("--set", "training.lora.rank=2", "--set", "prompt=say: ", "--set", "promote=always")
    assert tvec("train", "notes", "--data", "rows.jsonl", "--base", bases["llama"], *settings).code == 0
    parameters = reg.list()[0].origin.parameters
    assert parameters["target_tokens"] > 112
    assert parameters["epochs"] == 6
    assert parameters["lora_rank"] == 2
    assert parameters["prompt"] == "say: "
    assert "Did you mean 'training'" in tvec("train", "notes", "--data", "rows.jsonl", "--set", "traning.seed=1").error


def test_several_turns_need_a_template(reg, bases):
    rows = [
        {"date": "2020", "messages": [user(f"w{n}"), assistant("w1"), user("w2"), assistant("w3")]} for n in range(40)
    ]
    with pytest.raises(RegistryError, match="needs a chat template"):
        pipelines.train(rows, task="talk", base=bases["llama"])


def test_answers_are_greedy_whatever_the_models_own_config_says(support, chat_base):
    folder = support.resolve("support, 2021").save("tuned")
    tiny.edit_json(folder / "generation_config.json", repetition_penalty=50.0, no_repeat_ngram_size=1, min_new_tokens=7)
    support.add(folder, task="theirs", period=2021, base=chat_base)
    assert support.resolve("theirs, 2021").predict("4 ccc") == ["C new"]


def test_each_plans_adapter_has_a_name_of_its_own(support):
    (before,) = support.export("support", "out", ["today"], adapter=True).values()
    support.retire("support, 2021")
    with pytest.warns(RegistryWarning):
        (after,) = support.export("support", "out", ["today"], adapter=True).values()
    assert before != after


def test_an_empty_registry_says_how_to_get_the_papers_models(reg):
    with pytest.raises(RegistryError, match="run `tvec add --preset paper --task newssum`"):
        reg.resolve(task="newssum", period="2015")


def test_a_registry_that_does_not_exist_says_so_too(tvec):
    assert "run `tvec add --preset paper --task newssum`" in tvec("resolve", "newssum, 2015").error
    assert "--preset" not in tvec("resolve", "tickets, 2015").error
