"""The head that is fitted to the kept rows after each finetune."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

import pipelines
from pipelines.data.samples import Splits
from pipelines.training.head import Embedded, refitted
from pipelines.training.head_rows import head_rows
from pipelines.training.learner import Learner
from registry import RegistryWarning
from registry.data.sampling import text_hash
from registry.tasks import kind
from registry.tasks.examples import Example
from tests import tiny
from tests.tiny import topics, with_ids

pytestmark = pytest.mark.filterwarnings("ignore:The vector used", "ignore:Dropped", "ignore:Thin")
CLASSIFICATION = kind("classification")
TRAIN = (0, *range(3, 10))
VALIDATION = (1,)
TEST = (2,)


def texts(rows, tenths):
    return {row["text"] for row in rows if text_hash(row["text"]) % 10 in tenths}


@pytest.fixture
def refits(monkeypatch):
    """The texts that each head is fitted to."""
    found = []
    refit = Learner.refit_head

    def noted(learner, rows):
        found.append({row["text"] for row in rows.rows})
        refit(learner, rows)

    monkeypatch.setattr(Learner, "refit_head", noted)
    return found


def clusters(labels, places, seed=0):
    """Noisy points around these places, with these labels."""
    features = np.eye(6)[places] + 0.3 * np.random.default_rng(seed).normal(size=(len(labels), 6))
    examples = [Example([], [label]) for label in labels]
    return Embedded(examples, torch.tensor(features).float(), np.eye(3, dtype=bool)[labels])


def test_the_fit_is_scikit_learns_logistic_regression():
    train = clusters(labels := [0, 1, 2] * 60, labels)
    centred = (features := train.features.numpy()) - features.mean(0)
    scaled = centred / np.linalg.norm(centred, axis=1).mean()
    wanted = LogisticRegression(C=1, tol=1e-8).fit(scaled, labels).predict_proba(scaled)
    ours = train.logits(refitted(CLASSIFICATION, train, [0] * 180, None)).softmax(1)
    np.testing.assert_allclose(ours, wanted, atol=2e-3)


def test_old_rows_count_for_less_once_the_validation_rows_show_that_two_labels_swapped():
    new = [0, 1] * 30
    old = [0, 1, 2] * 100
    train = clusters(new + old, [1 - label for label in new] + old)
    validation = clusters(new[:40], [1 - label for label in new[:40]], seed=1)
    fresh = clusters([0, 1, 2] * 50, [1, 0, 2] * 50, seed=2)

    def recalls(rows):
        head = refitted(CLASSIFICATION, train, [0] * len(new) + [1] * len(old), rows)
        return (fresh.logits(head).argmax(1).view(50, 3) == torch.arange(3)).float().mean(0)

    assert recalls(None)[:2].max() < 0.2
    assert recalls(validation).min() > 0.6


@given(
    st.lists(st.lists(st.sampled_from("aaaaabc"), min_size=1, max_size=40), min_size=1, max_size=5), st.integers(3, 90)
)
def test_the_cap_keeps_every_label_and_then_the_newest_rows(periods, most):
    class InMemory(Splits):
        def _read(self, period, split):
            labels = periods[int(period)] if split == "train" else []
            return [{"text": f"{period} {number}", "label": label} for number, label in enumerate(labels)]

    names = list(map(str, range(len(periods))))
    chosen = head_rows(CLASSIFICATION, InMemory(Path()), names, "abc", most)
    everything = [label for labels in periods for label in labels]
    assert len(chosen.rows) == min(most, len(everything))
    assert {row["label"] for row in chosen.rows} == set(everything)
    newest = [f"{name} {number}" for name, labels in zip(names, periods, strict=True) for number in range(len(labels))]
    assert set(newest[: most // 2]) <= {row["text"] for row in chosen.rows}


def test_a_head_learns_from_no_test_row_and_no_later_one(reg, encoder, refits):
    first = topics(2019, rows=400)
    second = topics(2020, rows=300)
    pipelines.train(first + second, task="desk", base=encoder, training=tiny.FAST)
    assert refits == [texts(first, TRAIN), texts(first, TRAIN + VALIDATION) | texts(second, TRAIN)]
    with pytest.warns(RegistryWarning, match="which the model was trained on"):
        assert reg.resolve("desk, 2020").score(first).rows == len(texts(first, TEST))
    assert pipelines.backtest("desk").to_dict()["future"]["examples"] == len(texts(second, TEST))


def test_a_label_that_the_last_four_periods_lack_keeps_its_row(reg, encoder):
    rows = topics(2016) + [row for year in range(2017, 2021) for row in topics(year, ("tax", "farm"), 120)]
    pipelines.train(rows, task="desk", base=encoder, training=tiny.FAST | {"head_rows": 150}, promote="always")
    assert reg.resolve("desk").score(topics(2021)).classes["army"]["recall"] > 80


def test_forgetting_a_row_that_only_a_later_head_learnt_from_trains_that_period_again(reg, encoder, refits):
    first = topics(2019, rows=400)
    pipelines.train(first + topics(2020), task="desk", base=encoder, training=tiny.FAST)
    secret = min(texts(first, VALIDATION))
    assert secret in refits[-1]
    assert pipelines.forget("desk", [{"text": secret}]).promoted == ["2020"]
    assert secret not in refits[-1]
    assert str(text_hash(secret)).encode() not in b"".join(map(Path.read_bytes, Path("mlruns-rows").rglob("*.parquet")))


def test_undoing_rows_that_only_a_later_head_learnt_from_trains_that_period_again(chain, refits):
    late = tiny.labelled([2015], 10, seed=7)
    assert pipelines.update("side", late).waiting == ["2015"]
    pipelines.update("side", tiny.labelled([2016], seed=1))
    assert refits[-1] >= texts(late, TRAIN)
    assert pipelines.undo("side", 2).promoted == ["2016"]
    assert not refits[-1] & texts(late, TRAIN)


def test_a_head_does_not_learn_from_a_period_that_was_rolled_back(chain, refits):
    pipelines.update("side", late := tiny.labelled([2015], 60, seed=7))
    chain.promote("side, 2015@4")
    pipelines.update("side", tiny.labelled([2016], seed=1))
    assert len(refits) == 2
    assert not refits[-1] & texts(late, TRAIN)


def test_a_head_is_not_refitted_without_the_rows_of_one_of_its_labels(reg, encoder, refits):
    pipelines.train(with_ids(topics(2019)), task="desk", base=encoder, training=tiny.FAST)
    shutil.rmtree("mlruns-rows")
    pipelines.adopt("desk")
    pipelines.train(topics(2020, ("tax", "farm"), 60), task="desk", promote="always")
    assert len(refits) == 1
    assert reg.resolve("desk").score(topics(2021)).classes["army"]["recall"] > 50


def test_rows_beyond_a_full_held_out_split_are_trained_on(reg, encoder):
    rows = topics(2019, rows=600)
    data = {"max_rows": {"validation": 10, "test": 20}}
    pipelines.train(rows, task="desk", base=encoder, training=tiny.FAST | {"epochs": 1}, data=data)
    sizes = Counter(tiny.series_of(reg).rows().used["split"])
    assert sizes == {"train": len(texts(rows, range(10))) - 30, "validation": 10, "test": 20}


def test_after_a_merge_the_next_head_has_one_row_for_both_labels_rows(reg, encoder, refits):
    labels = ("tax", "farm", "army", "school")
    first = topics(2019, labels, 400)
    pipelines.train(first, task="desk", base=encoder, training=tiny.FAST)
    pipelines.relabel("desk", rename={"farm": "tax"})
    assert pipelines.update("desk", topics(2020, labels)).promoted == ["2020"]
    assert refits[-1] >= texts([row for row in first if row["label"] == "farm"], TRAIN)
    assert reg.list()[-1].origin.parameters["labels"] == ["army", "school", "tax"]
    assert reg.resolve("desk, 2020").predict(topics(2021, ("farm",), 50)).count("tax") >= 48


def test_a_refit_does_not_bring_back_what_labels_used_to_mean(reg, encoder):
    def swapped(rows):
        return [row | {"label": {"tax": "farm", "farm": "tax"}.get(row["label"], row["label"])} for row in rows]

    rows = topics(2019, rows=2000) + swapped(topics(2020, rows=180))
    pipelines.train(rows, task="topic", base=encoder, training=tiny.FAST | {"token_dropout": 0}, promote="always")
    assert reg.resolve("topic", 2020).score(swapped(topics(2020, seed=1))).accuracy > 80
