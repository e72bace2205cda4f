"""Encoders with a new head, against transformers' own pipeline."""

import pytest
import torch
import transformers

import pipelines
from tests import tiny

ROWS, UNSEEN = tiny.labelled([2012, 2013]), tiny.labelled([2013], 40, seed=3)
TEXTS = [row["text"] for row in UNSEEN]
pytestmark = pytest.mark.filterwarnings("ignore:The (newest )?vector used")


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("kind", tiny.ENCODERS)
def test_it_learns_and_its_probabilities_are_those_of_the_pipeline(kind, method, reg, tmp_path):
    training = tiny.FAST | {"method": method, "epochs": 5}
    pipelines.train(ROWS, task="side", base=tiny.save_encoder(kind, tmp_path / kind), training=training)
    found = reg.resolve("side")
    assert found.plan.method == "recent"
    assert sum(answer == row["label"] for answer, row in zip(found.predict(TEXTS), UNSEEN, strict=True)) >= 38
    texts = [*TEXTS[:5], "w5 w9", "w3 " * 300]
    theirs = transformers.pipeline("text-classification", str(found.save("model")), device="cpu")
    for ours, wanted in zip(found.predict_proba(texts), theirs(texts, top_k=None, truncation=True), strict=True):
        assert ours == pytest.approx({answer["label"]: answer["score"] for answer in wanted}, abs=1e-5)


def test_a_wide_encoder_learns_by_default_from_a_random_head_that_its_periods_share(reg, tmp_path):
    base = tiny.save_encoder("distilbert", tmp_path / "wide", hidden_size=400, initializer_range=0.02)
    pipelines.train(ROWS, task="side", base=base, training={"start": "base", "precision": "fp32"})
    assert reg.resolve("side, 2013").predict(TEXTS) == [row["label"] for row in UNSEEN]
    scaled = [reg.resolve("side", year, method="scale", coefficients=[0.0]) for year in (2011, 2014)]
    assert [found.plan.terms[0].period for found in scaled] == ["2012", "2013"]
    first, second = (found.model.classifier.weight for found in scaled)
    assert torch.equal(first, second)
    assert first.abs().min() > 0


def test_a_head_is_scaled_from_where_all_heads_started(chain):
    whole = chain.resolve("side, 2015").model.state_dict()
    half = chain.resolve("side, 2017", method="scale", coefficients=[0.5]).model.state_dict()
    torch.testing.assert_close(half["classifier.weight"], whole["classifier.weight"] / 2)


def test_recent_is_an_average_that_halves_with_age(chain):
    states = [chain.resolve("side", year).model.double().state_dict() for year in (2015, 2014, 2013, 2012)]
    wanted = {name: sum(2.0**-age * s[name] for age, s in enumerate(states)) / 1.875 for name in states[0]}
    torch.testing.assert_close(chain.resolve("side, today").model.double().state_dict(), wanted, atol=1e-6, rtol=0)


def test_init_refuses_a_base_that_cannot_do_the_task(encoder, tvec, tmp_path):
    assert "is an encoder" in tvec("init", "new", "--base", encoder, "--kind", "summarization").error
    transformers.ViTConfig().save_pretrained("vit")
    assert "is no text model" in tvec("init", "new", "--base", "vit", "--kind", "classification").error
    assert not (tmp_path / "new").exists()
