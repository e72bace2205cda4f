"""Encoders with a new head, against transformers' own pipeline."""

import copy
import random
import re
import warnings
from collections import Counter
from unittest.mock import patch

import pytest
import torch
import transformers

import pipelines
from pipelines.training.learner import Learner
from pipelines.training.lora import merge_on_the_fly
from registry import RegistryError, RegistryWarning
from tests import tiny

ROWS = tiny.labelled([2012, 2013])
UNSEEN = tiny.labelled([2013], 40, seed=3)
TEXTS = [row["text"] for row in UNSEEN]
pytestmark = pytest.mark.filterwarnings("ignore:The (newest )?vector used")


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("kind", tiny.ENCODERS)
def test_it_learns_and_its_probabilities_are_those_of_the_pipeline(kind, method, reg, tmp_path):
    training = tiny.FAST | {"method": method, "epochs": 5}
    pipelines.train(ROWS, task="side", base=tiny.save_encoder(kind, tmp_path / kind), training=training)
    found = reg.resolve("side")
    assert found.plan.method == "nearest"
    assert sum(answer == row["label"] for answer, row in zip(found.predict(TEXTS), UNSEEN, strict=True)) >= 38
    texts = [*TEXTS[:5], "w5 w9", "w3 " * 300]
    theirs = transformers.pipeline("text-classification", str(found.save("model")), device="cpu")
    for ours, wanted in zip(found.predict_proba(texts), theirs(texts, top_k=None, truncation=True), strict=True):
        assert ours == pytest.approx({answer["label"]: answer["score"] for answer in wanted}, abs=1e-5)


def test_a_head_is_scaled_from_where_all_heads_started(chain):
    whole = chain.resolve("side, 2015").model.state_dict()
    half = chain.resolve("side, 2017", method="scale", coefficients=[0.5]).model.state_dict()
    torch.testing.assert_close(half["classifier.weight"], whole["classifier.weight"] / 2)


def test_recent_is_an_average_that_halves_with_age(chain):
    states = [chain.resolve("side", year).model.double().state_dict() for year in (2015, 2014, 2013, 2012)]
    wanted = {name: sum(2.0**-age * s[name] for age, s in enumerate(states)) / 1.875 for name in states[0]}
    torch.testing.assert_close(
        chain.resolve("side, today", method="recent").model.double().state_dict(), wanted, atol=1e-6, rtol=0
    )


def test_init_refuses_a_base_that_cannot_do_the_task(encoder, tvec, tmp_path):
    assert "is an encoder" in tvec("init", "new", "--base", encoder, "--kind", "summarization").error
    transformers.ViTConfig().save_pretrained("vit")
    assert "is no text model" in tvec("init", "new", "--base", "vit", "--kind", "classification").error
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("kind", "method"), [("bert", "lora"), ("bert", "full"), ("roberta", "lora"), ("modernbert", "lora")]
)
def test_raw_text_moves_a_classifier_through_a_masked_language_model(kind, method, reg, tmp_path):
    """The BERT has lost its head for that, as MiniLM has."""
    base = tiny.save_encoder(kind, tmp_path / kind)
    tiny.edit_json(base / "tokenizer_config.json", mask_token=":")
    pipelines.train(ROWS[:240], task="side", base=base, training=tiny.FAST)
    pipelines.train(
        tiny.corpus([2012, 2013], 240),
        task="lm",
        base=base,
        training={"method": method, "epochs": 6, "learning_rate": 0.005},
    )
    model = reg.resolve("lm, 2013")
    rows = tiny.corpus([2013], 400, seed=5)
    assert model.score(rows, against=reg.resolve("lm, 2012")).gain.low > 0
    filled = transformers.pipeline("fill-mask", str(model.save("lm")), device="cpu")("w15 : w16")
    assert filled[0]["token_str"] in {word for row in rows for word in row["text"].split()}
    moved = reg.resolve("side, 2013", coefficients=[1, 0.3, 0.3])
    own, later, earlier = (reg.resolve(query).model.state_dict() for query in ("side, 2012", "lm, 2013", "lm, 2012"))
    wanted = {name: t + 0.3 * (later[name] - earlier[name]) if name in later else t for name, t in own.items()}
    torch.testing.assert_close(moved.model.state_dict(), wanted, atol=1e-6, rtol=0)


def test_the_summary_sets_linear_models_beside_ours_and_says_when_one_wins(reg, encoder):
    rows = [row | {"text": f"{row['text'][:-3]} w9 {row['text'][-2:]}"} for row in ROWS]
    with pytest.warns(RegistryWarning, match="texts are cut at 6 tokens"):
        said = repr(pipelines.train(rows, task="side", base=encoder, input_tokens=6, promote="always"))
    assert "TF-IDF with a linear SVM scores 100.0 and the frozen base with a linear head scores" in said
    for summary in (said, str(pipelines.backtest("side", rows))):
        margin, low, high = map(float, re.findall(r"linear SVM wins, by (\S+) \((\S+) to (\S+)\)", summary)[0])
        assert 0 < low < margin < high
    assert "one SVM on both scores" in summary


def test_the_quick_pass_through_lora_has_the_gradients_of_peft(encoder):
    model = tiny.adapted(tiny.load(encoder), 0, target_modules="all-linear")
    merge_on_the_fly(quick := copy.deepcopy(model))
    for each in (model, quick):
        each(input_ids=tiny.TOKENS).pooler_output.square().sum().backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters() if p.requires_grad] for each in (model, quick)))


@pytest.mark.parametrize(
    ("training", "shown"),
    [({}, {40: 40, 100: 64, 200: 100}), ({"token_dropout": 0}, {})],
    ids=["default", "turned off"],
)
def test_each_epoch_sees_another_part_of_a_long_text_and_a_series_keeps_its_choice(training, shown, reg, tmp_path):
    base = tiny.save_encoder("bert", tmp_path / "long", max_position_embeddings=256)
    seen = []
    tiny.edit_json(base / "tokenizer_config.json", model_max_length=256)
    rng = random.Random(0)
    step = Learner.step

    def noted(learner, examples, rate):
        seen.extend(tuple(example.source) for example in examples)
        return step(learner, examples, rate)

    def rows(year):
        texts = ([f"w{rng.randrange(30)}" for _ in range(size - 2)] for size in (40, 100, 200) * 20)
        return [{"date": year, "text": " ".join(words), "label": rng.choice("ab")} for words in texts]

    with warnings.catch_warnings(action="ignore", category=RegistryWarning), patch.object(Learner, "step", noted):
        pipelines.train(rows("2012"), task="side", base=base, input_tokens=256, training=training | {"epochs": 2})
        seen.clear()
        pipelines.train(later := rows("2013"), task="side", promote="always")
    whole = transformers.AutoTokenizer.from_pretrained(base)([row["text"] for row in later]).input_ids
    assert set(map(len, seen)) == {shown.get(size, size) for size in (40, 100, 200)}
    for source, times in Counter(seen).items():
        assert (times == 1) == (list(source) not in whole)
        assert source[0] == source[-1] == 1
        assert any(all(token in rest for token in source) for rest in map(iter, whole))


def test_token_dropout_is_refused_for_a_model_that_generates(bases, reg):
    with pytest.raises(RegistryError, match="is for encoders"):
        pipelines.train(ROWS, task="side", base=bases["t5"], training={"token_dropout": 0.5})
