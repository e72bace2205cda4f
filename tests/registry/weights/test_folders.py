"""Checkpoint folders as people train them now. Nothing that bears on the output is dropped without a word."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from registry import RegistryError, RegistryWarning
from tests import tiny
from tests.registry.weights.test_architectures import ARCHITECTURES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture
def llama(bases):
    return bases["llama"]


@pytest.fixture
def mixtral(tmp_path):
    torch.manual_seed(0)
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**ARCHITECTURES["MixtralForCausalLM"][0]))
    model.save_pretrained(tmp_path / "mixtral")
    return tmp_path / "mixtral"


def test_a_qlora_folder_gives_a_plain_model_and_an_adapter_of_the_given_base(llama, keep, mix):
    folder = tiny.save_adapter(llama, Path("ft"), 1)
    wanted = tiny.with_adapter(llama, folder)
    tiny.edit_json(folder / "adapter_config.json", base_model_name_or_path="/elsewhere/llama-4bit", revision="abc")
    tiny.edit_json(Path(shutil.copy(llama / "config.json", folder)), quantization_config={"load_in_4bit": True})
    found = mix((1, keep(folder, llama)))
    tiny.assert_same_logits(tiny.load(found.save("out")), wanted)
    config = json.loads((found.save_adapter("adapter") / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(llama)
    assert config["revision"] is None


def test_an_exported_adapter_keeps_its_bases_revision(llama, keep, mix):
    folder = tiny.save_adapter(llama, Path("ft"), 1, revision="abc")
    assert (
        json.loads((mix((1, keep(folder, None))).save_adapter("out") / "adapter_config.json").read_text())["revision"]
        == "abc"
    )


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "options", [{"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [64, 65]}, {}], ids=str
)
def test_added_tokens_with_their_embeddings(options, tied, keep, mix, exported, tmp_path):
    base = tiny.save_base("llama", tmp_path / "base", tie_word_embeddings=tied)
    words = tiny.tokenizer()
    words.add_tokens(["<a>", "<b>"])
    (model := tiny.load(base)).resize_token_embeddings(66, mean_resizing=False)
    for part in (source := tiny.adapted(model, 1, **options), words):
        part.save_pretrained("ft")
    ids = torch.tensor([[1, 64, 17, 65, 30]])
    found = exported(mix((1, keep(Path("ft"), base))))
    torch.testing.assert_close(found(input_ids=ids).logits, source(input_ids=ids).logits, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("base_is_fused", [False, True])
def test_experts_in_either_layout_mix(base_is_fused, mixtral, keep, mix, exported):
    folders = [Path("apart"), Path("fused")]
    for seed, folder in enumerate(folders):
        tiny.nudged(tiny.load(mixtral), seed, 0.03).save_pretrained(folder, save_original_format=not seed)
    tiny.load(mixtral).save_pretrained("base", save_original_format=not base_is_fused)
    found = mix(*((0.7, keep(folder, Path("base").resolve())) for folder in folders))
    tiny.assert_same_logits(exported(found), tiny.summed(mixtral, [(0.7, folder) for folder in folders]).float())


def test_an_adapter_of_single_experts_stays_factored(mixtral, keep, mix, exported):
    weights = load_file(mixtral / "model.safetensors")
    factors = {}
    for name in [name for name in weights if name.split(".")[-2] in ("q_proj", "w1", "w2", "w3")]:
        a = 0.2 * torch.randn(2, weights[name].shape[1])
        b = 0.2 * torch.randn(len(weights[name]), 2)
        factors |= {f"base_model.model.{name[:-6]}lora_{side}.weight": t for side, t in zip("AB", (a, b), strict=True)}
        weights[name] = weights[name] + 2 * b @ a
    Path("ft").mkdir()
    save_file(factors, "ft/adapter_model.safetensors")
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 4}
    Path("ft/adapter_config.json").write_text(json.dumps(config | {"target_modules": ["q_proj", "w1", "w2", "w3"]}))
    tiny.rewrite(wanted := shutil.copytree(mixtral, Path("wanted")), lambda _: weights)
    found = mix((1, keep(Path("ft"), mixtral)))
    for ours in (exported(found), found.apply(tiny.load(mixtral)), tiny.with_adapter(mixtral, found.save_adapter("a"))):
        tiny.assert_same_logits(ours, tiny.load(wanted))


def test_chat_templates_are_kept_and_a_difference_is_named(llama, keep, mix):
    versions = []
    for seed, template in enumerate([{"default": "w7", "tool_use": "w8"}, "w9"]):
        (words := tiny.tokenizer()).chat_template = template
        words.save_pretrained(tiny.save_finetune(llama, Path(str(seed)), seed))
        versions.append(keep(Path(str(seed)), llama))
    assert mix((1, versions[0])).tokenizer.chat_template == {"default": "w7", "tool_use": "w8"}
    with pytest.warns(RegistryWarning, match="differ in their .*chat template"):
        mix(*((0.5, version) for version in versions)).save("out")


@pytest.mark.filterwarnings("ignore:The vector used")
def test_vectors_with_different_chat_templates_give_the_closest(llama, reg):
    for year, template in ((2012, "w7"), (2015, "w9")):
        (words := tiny.tokenizer()).chat_template = template
        words.save_pretrained(tiny.save_finetune(llama, Path(str(year)), year))
        reg.add(str(year), task="talk", period=year, base=llama)
    with pytest.warns(RegistryWarning, match="closest vector is used.*chat template"):
        assert reg.resolve("talk", 2014).tokenizer.chat_template == "w9"


def test_an_answer_ends_at_the_finetunes_own_end_token(llama, keep, mix):
    source = tiny.adapted(tiny.load(llama), 1, size=0.5, task_type="CAUSAL_LM")
    words = tiny.tokenizer()
    made = source.generate(input_ids=torch.tensor([[9, 17]]), max_new_tokens=8, do_sample=False)[0, 2:].tolist()
    words.eos_token = tiny.WORDS[end := next(token for token in made if token != made[0] and token > 7)]
    source.save_pretrained("ft")
    words.save_pretrained("ft")
    found = mix((1, keep(Path("ft"), llama, kind="lm", target_tokens=8)))
    assert found.predict("w1 w9") == [words.decode(made[: made.index(end)], skip_special_tokens=True)]


def test_sentence_transformers_modules_are_summed(encoder, keep, mix):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

    def embedder(seed, pooling="cls"):
        torch.manual_seed(seed)
        modules = [Transformer(str(encoder)), Pooling(32, pooling), Dense(32, 8), Normalize()]
        return tiny.nudged(SentenceTransformer(modules=modules, device="cpu"), seed)

    first = embedder(1)
    second = embedder(2)
    versions = [keep(model, encoder) for model in (first, second)]
    first.load_state_dict({name: (t + second.state_dict()[name]) / 2 for name, t in first.state_dict().items()})
    found = SentenceTransformer(str(mix(*((0.5, version) for version in versions)).save("out")), device="cpu")
    assert found.encode("w5 w9") == pytest.approx(first.encode("w5 w9"), abs=1e-5)
    with pytest.warns(RegistryWarning, match="modules differ, in 1_Pooling"):
        keep(embedder(3, "mean"), encoder)


def test_what_cannot_be_kept_is_named(llama, keep):
    (tiny.save_adapter(llama, Path("ft"), 1) / "value_head.pt").touch()
    tiny.edit_json(Path("ft/adapter_config.json"), use_novelty=True)
    with pytest.raises(RegistryError, match=r"use_novelty.*--ignore-unknown-options"):
        keep(Path("ft"), llama)
    with pytest.warns(RegistryWarning, match="value_head.pt"):
        keep(Path("ft"), llama, ignore_unknown_options=True)
    Path("ft/config_setfit.json").touch()
    with pytest.raises(RegistryError, match="SetFit"):
        keep(Path("ft"), llama)


@pytest.mark.parametrize("start", ["nora", "mica"])
def test_an_initialisation_that_leaves_the_base_alone(start, llama, keep, mix, exported):
    source = tiny.adapted(tiny.load(llama), 1, init_lora_weights=start)
    tiny.assert_same_logits(exported(mix((1, keep(source, None)))), source)


def test_configs_that_differ_in_spelling_or_in_training_settings_mix(mixtral, reg):
    yarn = {"factor": 4.0, "original_max_position_embeddings": 512}
    edits = {
        2012: {"rope_parameters": yarn | {"rope_type": "yarn", "rope_theta": 1e4}, "hidden_act": "swish"},
        2014: {
            "rope_parameters": None,
            "rope_scaling": yarn | {"type": "yarn"},
            "rope_theta": 1e4,
            "router_aux_loss_coef": 0.5,
        },
        2016: {"rope_parameters": yarn | {"rope_type": "yarn", "rope_theta": 5e4}},
    }
    for year, edit in edits.items():
        tiny.edit_json(tiny.save_finetune(mixtral, Path(f"ft-{year}"), year) / "config.json", **edit)
    with pytest.warns(RegistryWarning, match=r"2014 and 2016 cannot be mixed.*rope_parameters\.rope_theta"):
        reg.add("ft-{period}", task="t", base=mixtral)
    assert reg.resolve("t, 2013").plan.method == "interpolate"
    with pytest.warns(RegistryWarning, match="interpolate cannot apply"), pytest.warns(RegistryWarning, match="1 year"):
        assert reg.resolve("t, 2015").plan.method == "nearest"
    with pytest.raises(RegistryError, match="rope_theta"):
        reg.resolve("t, 2015", method="interpolate")


def test_given_labels_name_an_adapters_head_whatever_the_bases_were(bases, keep, mix):
    cls = transformers.BertForSequenceClassification
    cls.from_pretrained(bases["bert"], id2label={0: "a", 1: "b", 2: "c"}).save_pretrained(
        base := Path("base").resolve()
    )
    tiny.tokenizer().save_pretrained(base)
    source = tiny.adapted(tiny.load(base), 1, task_type="SEQ_CLS")
    wanted = source(input_ids=torch.tensor([[9, 17]])).logits.softmax(-1)[0].tolist()
    (found,) = mix((1, keep(source, base, labels="c,a,b"))).predict_proba("w1 w9")
    assert found == pytest.approx(dict(zip("cab", wanted, strict=True)), abs=1e-5)


def test_a_tokenizer_that_the_base_gains_later_counts(llama, keep, mix, reg):
    bare = shutil.copytree(llama, Path("llama").resolve(), ignore=shutil.ignore_patterns("tokenizer*"))
    runs = [tiny.save_finetune(llama, Path(str(seed)), seed) for seed in range(3)]
    first = keep(runs[0], bare)
    second = keep(runs[1], llama)
    third = keep(runs[2], None)
    for found in (mix((1, first)), mix((0.5, first), (0.5, second)), mix((0.5, second), (0.5, third))):
        assert len(found.tokenizer) == 64


def test_a_tokenizer_of_bytes_needs_no_vocabulary(keep, mix):
    tiny.model("t5", vocab_size=384).save_pretrained(base := Path("byt5").resolve())
    transformers.ByT5Tokenizer().save_pretrained(base)
    found = mix((1, keep(tiny.nudged(tiny.load(base), 1), base, labels="no,yes")))
    assert found.tokenizer("é").input_ids == [0xC3 + 3, 0xA9 + 3, 1]
    likelihoods = tiny.label_likelihoods(found.save("out"), "é", ["no", "yes"])
    assert found.predict_proba("é") == [pytest.approx(likelihoods, rel=1e-3)]


def test_a_small_delta_on_a_bf16_base_stays_whole_unless_that_type_is_asked_for(llama, keep, mix):
    (start := tiny.load(llama).bfloat16()).save_pretrained(base := Path("base").resolve())
    source = tiny.adapted(start.float(), 1, size=0.0001)
    found = mix((1, keep(source, base)))
    wanted = source.merge_and_unload()
    with pytest.warns(RegistryWarning, match="Rounding to bfloat16 changes the delta"):
        found.save("narrow", dtype=torch.bfloat16)
    for ours in (
        found.model,
        tiny.load(found.save("out")),
        found.apply(tiny.load(llama)),
    ):
        tiny.assert_same_weights(ours, wanted, tolerance=1e-8)


def test_a_gated_repository_is_named_as_that(reg, monkeypatch):
    import huggingface_hub
    from huggingface_hub.errors import GatedRepoError

    def gated(*_, **__):
        raise GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", gated)
    with pytest.raises(RegistryError, match="is gated"):
        reg.add("someone/model", task="t", period=2015)
