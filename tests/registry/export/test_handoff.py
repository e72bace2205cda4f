"""Exports for a colleague who has only transformers or PEFT."""

import json
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

import pipelines
from tests import tiny
from tests.registry.weights.test_architectures import TEXTS, answers_of_the_card


@pytest.mark.parametrize("model", ["t5", "gpt2"])
@pytest.mark.parametrize(
    "task",
    [
        {"kind": "lm", "prompt": "say :", "input_tokens": 3},
        {"kind": "summarization", "prompt": "say ", "input_tokens": 5},
        {"labels": ["left", "far right", "w3 '```"], "prompt": "say {text} :"},
    ],
    ids=str,
)
def test_the_cards_snippet_answers_as_predict_does(model, task, bases, keep, mix):
    source = tiny.adapted(tiny.load(bases[model]), 1, size=0.5, target_modules="all-linear")
    found = mix((0.8, keep(source, None, target_tokens=5, **task)))
    for folder in (found.save("model"), found.save_adapter("adapter")):
        assert answers_of_the_card(folder) == found.predict(TEXTS)
    assert ("would give it a random one" in Path("model/README.md").read_text()) == ("labels" in task)


@pytest.mark.filterwarnings("ignore:The (newest )?vector used")
def test_export_writes_a_folder_with_a_card_for_each_period(chain, tvec, encoder):
    pipelines.backtest("side", tiny.labelled(range(2012, 2016)), max_rows=20)
    written = tvec("export", "side", "--periods", "2013,2017", "--adapter", "--out", "served", "--json").json
    assert written == {
        year: f"served/side-{year}-{chain.resolve('side', year).plan.model_id}" for year in ("2013", "2017")
    }
    for period, folder in written.items():
        # What vLLM's resolver asks of CACHE_DIR/NAME before it loads the adapter.
        config = json.loads(Path(folder, "adapter_config.json").read_text())
        assert config["peft_type"] == "LORA"
        assert config["base_model_name_or_path"] == str(encoder)
        assert answers_of_the_card(Path(folder)) == chain.resolve("side", period).predict(TEXTS)
    card = ModelCard.load(Path(folder, "README.md"))
    plan = chain.resolve("side, 2017").plan
    assert card.data.library_name == "peft"
    assert card.data.pipeline_tag == "text-classification"
    for fact in (plan.formula, "backtest of the future", f"{chain.show('side, 2015')['scores']['2015']:.1f} macro_f1"):
        assert fact in card.text
    assert list(tvec("export", "side", "--out", "models", "--json").json) == ["2012", "2013", "2014", "2015"]
