"""The kinds of task, against transformers' own losses, scikit-learn and rouge-score."""

import math

import numpy as np
import pytest
import torch
from rouge_score.rouge_scorer import RougeScorer
from sklearn.metrics import f1_score

from registry import RegistryError
from registry.tasks import classification, lm, summarization
from registry.tasks.model import TaskModel
from registry.tasks.runner import Runner
from registry.values.manifest import TaskSpec
from tests import tiny

ROWS = [row | {"text": row["text"][: 9 + 3 * n]} for n, row in enumerate(tiny.corpus([2015], 16))]


@pytest.fixture(params=["t5", "gpt2", "llama"])
def runner(request):
    model = tiny.nudged(tiny.model(request.param), 1, 0.4)
    with torch.no_grad():
        yield Runner(model, tiny.tokenizer(closes=model.config.is_encoder_decoder))


def ids(runner, text):
    return runner.tokenizer(text, add_special_tokens=False)["input_ids"]


def loss(runner, source, target):
    """Summed, one example at a time, by the model's own `labels`."""
    inputs = ([*source, 1], target) if runner.seq2seq else (source + target, [-100] * len(source) + target)
    return float(runner.model(input_ids=torch.tensor(inputs[:1]), labels=torch.tensor(inputs[1:])).loss) * len(target)


def test_perplexity_is_by_token(runner):
    total = tokens = 0
    for row in ROWS:
        words = ids(runner, row["text"])
        for window in (words[start : start + 6] for start in range(0, len(words), 6)):
            given = math.ceil(len(window) / 3) if runner.seq2seq else 0
            if window[given:]:
                total += loss(runner, ids(runner, "say") + window[:given], window[given:])
                tokens += len(window) - given
    counts = TaskModel(runner, TaskSpec(kind="lm", prompt="say", input_tokens=2, target_tokens=4)).measure(ROWS)[
        "counts"
    ]
    assert lm.KIND.score(counts.sum(0)) == pytest.approx(math.exp(total / tokens), rel=1e-4)


@pytest.mark.parametrize(
    "labels",
    [
        ("left", "right", "far left", "far right", "far far left"),
        ("w3 w4", "w3 w5 w6", "w3 w7"),
        tuple(tiny.WORDS[20:40]),
    ],
)
def test_the_likeliest_label_is_that_of_scoring_every_label_in_full(runner, labels):
    spec = TaskSpec(kind="classification", prompt="say: ", labels=labels)
    texts = [row["text"] for row in ROWS]
    wanted = [
        min(labels, key=lambda label: loss(runner, ids(runner, f"say: {t}"), [*ids(runner, label), 1])) for t in texts
    ]
    assert TaskModel(runner, spec).predict(texts) == wanted


def test_macro_f1_is_scikit_learns(runner):
    spec = TaskSpec(kind="classification", labels=(*tiny.WORDS[20:26], "far"))
    rows = [row | {"label": spec.labels[n % 5].upper()} for n, row in enumerate(ROWS)]
    predicted = TaskModel(runner, spec).predict([row["text"] for row in rows])
    wanted = 100 * f1_score([row["label"].lower() for row in rows], predicted, average="macro")
    assert classification.KIND.score(TaskModel(runner, spec).measure(rows)["counts"].sum(0)) == pytest.approx(wanted)


def test_summaries_in_a_batch_are_those_made_one_at_a_time(runner):
    spec = TaskSpec(kind="summarization", target_tokens=4)
    wanted = []
    for row in ROWS:
        source = runner.tokenizer(row["text"], return_tensors="pt")["input_ids"]
        output = runner.model.generate(source, max_new_tokens=4)[0]
        wanted.append(
            runner.tokenizer.decode(output if runner.seq2seq else output[source.shape[1] :], skip_special_tokens=True)
        )
    assert TaskModel(runner, spec).predict([row["text"] for row in ROWS]) == wanted
    rows = [row | {"summary": f"{text} w1"} for row, text in zip(ROWS, wanted, strict=True)]
    rouge = [
        RougeScorer(["rougeL"]).score(row["summary"], text)["rougeL"].fmeasure
        for row, text in zip(rows, wanted, strict=True)
    ]
    assert summarization.KIND.score(TaskModel(runner, spec).measure(rows)["counts"].sum(0)) == pytest.approx(
        100 * np.mean(rouge)
    )


def test_labels_that_the_tokenizer_cannot_tell_apart_are_refused(runner):
    with pytest.raises(RegistryError, match="cannot tell the labels cat, dog apart"):
        TaskModel(runner, TaskSpec(kind="classification", labels=("cat", "dog"))).predict(["w1"])


def test_a_vector_records_its_task_and_the_next_inherits_it(add, reg):
    add(0, 2015, prompt="say: ", labels="left, right")
    add(1, 2017)
    found = reg.resolve("news, 2016")
    assert found.task.kind == "classification"
    assert found.task.prompt == "say: "
    assert found.task.labels == ("left", "right")
    assert set(found.predict(["w1 w2", "", "w3 " * 10_000])) <= {"left", "right"}
    assert found.predict([]) == []


def test_a_vector_without_a_task_says_how_to_give_it_one(add, reg):
    add(0, 2015)
    with pytest.raises(RegistryError, match="--kind"):
        reg.resolve("news, 2015").predict(["w1"])


@pytest.mark.filterwarnings("ignore:The kind, prompt or labels differ")
def test_vectors_with_different_prompts_are_not_mixed(add, reg):
    add(0, 2015, kind="summarization", prompt="say: ")
    add(1, 2017, prompt="far: ")
    with pytest.warns(match="differ in prompt"), pytest.warns(match="The vector used"):
        assert reg.resolve("news, 2016").plan.method == "nearest"


@pytest.mark.parametrize(
    ("truth", "said", "wanted"),
    [
        ("Привет, мир", "привет мир", 1),
        ("東京は晴れ", "東京は雨", 2 / 3),
        ("Cats ran", "cat RAN!", 1),
        ("हिंदी खबर", "हिंदी", 2 / 3),
    ],
)
def test_rouge_reads_every_script(truth, said, wanted):
    assert summarization.rouge_counts([{"summary": truth}], [said])[0, 0] == pytest.approx(wanted)


def test_an_answer_is_never_shortened_for_want_of_context():
    runner = Runner(tiny.model("gpt2", n_positions=16), tiny.tokenizer())
    short = [9, 10]
    long = [9] * 12
    assert runner.generate([short, long], 4, ()) == runner.generate([short], 4, ()) + runner.generate([long], 4, ())
    with pytest.raises(RegistryError, match="a text of 12 leaves too few for its answer"):
        runner.generate([short, long], 8, ())
