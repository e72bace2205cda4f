"""`tvec merge`, which needs no registry."""

from pathlib import Path

import pytest

from tests import tiny


def test_it_gives_the_weighted_mean(bases, finetunes, tvec):
    assert tvec("merge", *finetunes[:3], "--weights", "0.5,0.7,-0.2", "--out", "model").code == 0
    wanted = tiny.summed(bases["t5"], list(zip((0.5, 0.7, -0.2), finetunes, strict=False)))
    tiny.assert_same_weights(tiny.load(Path("model")), wanted)
    assert not Path("mlruns").exists()


@pytest.mark.parametrize("fault", ["sum to 1", "configs differ", "NaN", "adapter"])
def test_what_it_cannot_be_sure_of_is_refused(fault, bases, finetunes, tvec):
    other = (tiny.save_adapter if fault == "adapter" else tiny.save_finetune)(bases["t5"], Path("other"), 9)
    if fault == "configs differ":
        tiny.edit_json(other / "config.json", layer_norm_epsilon=0.1)
    if fault == "NaN":
        tiny.rewrite(other, lambda tensors: {name: tensor / 0 for name, tensor in tensors.items()})
    weights = "0.5,0.6" if fault == "sum to 1" else "0.5,0.5"
    assert fault in tvec("merge", finetunes[0], other, "--weights", weights, "--out", "model").error
    assert not Path("model").exists()
