"""Compact vectors: their values, their gate, and their life as versions."""

import pytest
import torch

import pipelines
from registry import RegistryError
from registry.data.sampling import is_held_out
from tests import tiny

ROWS = tiny.corpus([2014, 2016], 40)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    root = tmp_path_factory.mktemp("wide")
    base = tiny.save_base("llama", root / "base", hidden_size=192, intermediate_size=1400, num_hidden_layers=1)
    return base, [tiny.save_finetune(base, root / str(year), year, 0.001) for year in (2014, 2016)]


@pytest.fixture
def exact(wide, reg):
    first = reg.add(wide[1][0], task="lm", period=2014, base=wide[0])
    return [first, reg.add(wide[1][1], task="lm", period=2016, parent="previous")]


def flat(model):
    return torch.cat([parameter.detach().flatten().double().cpu() for parameter in model.parameters()])


def test_a_tenth_of_the_size_is_close_to_the_delta_and_sums_like_any_other(exact, wide, reg):
    found = pipelines.compact("lm", ROWS)
    assert [(o.current, 0.085 < o.share <= 0.1) for o in found.periods] == [(True, True)] * 2
    assert [outcome.loss_in_a_sum is None for outcome in found.periods] == [True, False]
    assert [v.lineage["compact_of"] for v in reg.list()] == [v.vector for v in exact]
    for version in exact:
        reg.retire(version.vector)
    assert len(reg.gc().files) == 4
    assert reg.verify() == []

    base = flat(tiny.load(wide[0]))
    small = [flat(reg.resolve("lm", year).model) for year in (2014, 2016)]
    for ours, folder in zip(small, wide[1], strict=True):
        # At three bits, no code for normal noise errs by less than an eighth.
        assert 0.12 < (ours - flat(tiny.load(folder))).norm() / (ours - base).norm() < 0.19
    midpoint = reg.resolve("lm, 2015")
    for model in (tiny.load(midpoint.save("out")), midpoint.apply(tiny.load(wide[0]))):
        torch.testing.assert_close(flat(model), (small[0] + small[1]) / 2, atol=1e-7, rtol=0)
    assert reg.diff("lm, 2014", "lm, 2014")["norms"][0] == pytest.approx(float((small[0] - base).norm()), rel=1e-4)
    with pytest.warns(match="newest vector used"):
        assert len(reg.resolve("lm, 2018", method="recent").plan.terms) == 2
    with pytest.raises(RegistryError, match="no dense vector"):
        pipelines.compact("lm", ROWS)


def test_a_form_whose_score_does_not_hold_is_only_staged(wide, reg, tvec, tmp_path):
    training = {"method": "full", "learning_rate": 3e-4, "epochs": 4, "precision": "fp32"}
    (version,) = pipelines.train(rows := tiny.corpus([2014], 200), task="lm", base=wide[0], training=training)
    file = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    (outcome,) = tvec("compact", "lm", "--data", file, "--size", 0.012, "--json").json["periods"]
    assert not (outcome["current"])
    assert outcome["loss"][0] > 0.5
    unseen = [row for row in rows if is_held_out(row["text"])]
    assert outcome["rows"] == len(unseen)
    assert reg.resolve("lm, 2014@2").score(unseen).score == pytest.approx(outcome["compact"], rel=1e-4)
    assert reg.list() == [version]


def test_damage_to_a_compact_vector_never_becomes_a_model(exact, reg):
    pipelines.compact("lm", ROWS)
    store = reg._location.store
    path = store.path(store.manifest(reg.list()[0].vector).blob)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(RegistryError, match="damaged"):
        reg.resolve("lm, 2014").save("out")


def test_a_form_that_holds_alone_is_rejected_for_what_it_loses_in_a_sum(wide, reg):
    """The second vector is small, and so are its own errors. The midpoint has half of the first one's."""
    training = {"method": "full", "learning_rate": 3e-4, "epochs": 4, "precision": "fp32"}
    pipelines.train(tiny.corpus([2014], 200), task="lm", base=wide[0], training=training)
    reg.add(wide[1][1], task="lm", period=2016)
    rows = [row | {"date": "2016"} for row in tiny.corpus([2014], 60, seed=1)]
    rows += [row | {"date": "2014"} for row in tiny.corpus([2017], 60, seed=2)]
    first, second = pipelines.compact("lm", rows, size=0.012).periods
    assert first.current
    assert second.loss.value <= 0.5 < second.loss_in_a_sum.value
    assert not second.current
