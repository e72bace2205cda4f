"""Full checkpoints as people have them."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from registry import RegistryError, RegistryWarning
from tests import tiny


@pytest.fixture
def run(finetunes, tmp_path):
    return shutil.copytree(finetunes[0], tmp_path / "run")


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_any_architecture_is_exact_alone_and_float64_in_a_sum(kind, bases, keep, mix, exported, tmp_path):
    folders = [tiny.save_finetune(bases[kind], tmp_path / str(seed), seed) for seed in (1, 2)]
    first, second = (keep(folder, bases[kind]) for folder in folders)
    tiny.assert_same_weights(exported(mix((1, first))), tiny.load(folders[0]), tolerance=0)
    tiny.assert_same_logits(mix((1, first)).model, tiny.load(folders[0]))
    for weights in ((0.4, 0.6), (1.7, -0.4)):
        found = exported(mix(*zip(weights, (first, second), strict=True)))
        tiny.assert_same_weights(found, tiny.summed(bases[kind], zip(weights, folders, strict=True)))


def test_exact_is_bit_identical_where_adding_back_the_difference_is_not(bases, keep, mix, exported):
    base = tiny.load(bases["llama"])
    tuned = tiny.nudged(tiny.load(bases["llama"]), 1, 0.008)
    tuned.lm_head.weight.data[0] /= 1000
    before = base.lm_head.weight
    after = tuned.lm_head.weight
    assert not torch.equal(before + (after - before), after)
    assert torch.equal(exported(mix((1, keep(tuned, bases["llama"])))).lm_head.weight, after)


def test_a_base_with_a_tensor_that_no_finetune_saves(bases, run, keep, mix, tmp_path):
    base = shutil.copytree(bases["t5"], tmp_path / "t5")
    stray = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
    tiny.rewrite(base, lambda tensors: tensors | {stray: torch.ones(32, 4)})
    tiny.assert_same_logits(mix((1, keep(run, base))).model, tiny.load(run))


def test_tied_embeddings_are_one_delta_under_one_name_or_all(bases, finetunes, run, keep, mix, exported):
    names = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight")
    tiny.rewrite(run, lambda tensors: tensors | dict.fromkeys(names, tensors["shared.weight"]))
    version = keep(run, bases["t5"])
    assert version.vector == keep(finetunes[0], bases["t5"]).vector
    tiny.assert_same_weights(exported(mix((2, version))), tiny.summed(bases["t5"], [(2, finetunes[0])]))


@pytest.mark.parametrize("flag", [True, False])
def test_a_separate_head_stays_whatever_the_flag_says(flag, bases, keep, mix, exported, tmp_path):
    run = tiny.save_finetune(bases["flan"], tmp_path / "run", 1)
    tiny.edit_json(run / "config.json", tie_word_embeddings=flag)
    found = exported(mix((1, keep(run, bases["flan"]))))
    assert not torch.equal(found.lm_head.weight, found.shared.weight)
    tiny.assert_same_logits(found, tiny.load(run))


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_a_finetune_with_its_own_head_on_a_tied_base(kind, bases, keep, mix, exported):
    tied = tiny.nudged(tiny.load(bases[kind]), 1)
    own = tiny.untied(tiny.nudged(tiny.load(bases[kind]), 2))
    first = keep(tied, bases[kind])
    second = keep(own, bases[kind])
    tiny.assert_same_logits(exported(mix((1, second))), own)
    found = exported(mix((0.5, first), (0.5, second)))
    torch.testing.assert_close(found.lm_head.weight, (tied.lm_head.weight + own.lm_head.weight) / 2)


def test_gpt2_without_its_prefix_and_with_masks(bases, keep, mix, exported, tmp_path):
    base = shutil.copytree(bases["gpt2"], tmp_path / "gpt2")
    masks = {f"h.{layer}.attn.bias": torch.ones(1, 1, 8, 8) for layer in range(2)}
    tiny.rewrite(base, lambda tensors: {n.removeprefix("transformer."): t for n, t in tensors.items()} | masks)
    run = tiny.save_finetune(bases["gpt2"], tmp_path / "run", 1)
    tiny.assert_same_weights(exported(mix((0.5, keep(run, base)))), tiny.summed(bases["gpt2"], [(0.5, run)]))


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "module._orig_mod.", "model."])
def test_wrapper_prefixes_are_stripped(prefix, bases, finetunes, run, keep):
    tiny.rewrite(run, lambda tensors: {prefix + name: tensor for name, tensor in tensors.items()})
    assert keep(run, bases["t5"]).vector == keep(finetunes[0], bases["t5"]).vector


def classifier(base, seed, labels=("left", "right")):
    torch.manual_seed(seed)
    loaded = transformers.BertForSequenceClassification.from_pretrained(base, id2label=dict(enumerate(labels)))
    return tiny.nudged(loaded, seed).eval()


def test_a_new_head_is_kept_and_merged_only_where_that_has_a_meaning(bases, keep, mix, exported):
    models = [
        classifier(bases["bert"], 1),
        classifier(bases["bert"], 2),
        classifier(bases["bert"], 3, ("right", "left")),
    ]
    first, second, swapped = (keep(model, bases["bert"]) for model in models)
    tiny.assert_same_logits(exported(mix((1, first))), models[0])
    wanted = 0.25 * models[0].classifier.weight + 0.75 * models[1].classifier.weight
    torch.testing.assert_close(exported(mix((0.25, first), (0.75, second))).classifier.weight, wanted)
    best = models[0](**tiny.tokenizer()("w1 w2", return_tensors="pt")).logits.argmax()
    assert mix((1, first)).predict(["w1 w2"]) == [("left", "right")[best]]
    with pytest.raises(RegistryError, match=r"no tensor .*must sum to 1"):
        exported(mix((0.5, first), (0.7, second)))
    aligned = exported(mix((0.5, first), (0.5, swapped)))
    assert aligned.config.id2label == {0: "left", 1: "right"}
    torch.testing.assert_close(
        aligned.classifier.weight, (models[0].classifier.weight + models[2].classifier.weight.flip(0)) / 2
    )
    with pytest.warns(RegistryWarning, match="their labels differ"):
        other = keep(classifier(bases["bert"], 4, ("up", "down", "far")), bases["bert"])
    with pytest.raises(RegistryError, match="their labels differ"):
        exported(mix((0.5, first), (0.5, other)))


def test_added_tokens_are_kept_and_other_vocabularies_are_not_mixed(bases, keep, mix, exported, tmp_path):
    def grown(seed, tokens):
        model = tiny.nudged(tiny.load(bases["gpt2"]), seed)
        tokenizer = tiny.tokenizer()
        tokenizer.add_tokens(tokens)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        for part in (model, tokenizer):
            part.save_pretrained(tmp_path / str(seed))
        return model, keep(tmp_path / str(seed), bases["gpt2"])

    with pytest.warns(RegistryWarning, match="cannot be mixed"):
        (model, version) = grown(1, ["a", "b", "c"])
        (_, other) = grown(2, ["x", "y", "z"])
        (_, plain) = grown(3, [])
    tiny.assert_same_weights(exported(mix((1, version))), model, tolerance=0)
    assert len(mix((1, version)).tokenizer) == 67
    for partner in (other, plain):
        with pytest.raises(RegistryError, match="vocabularies"):
            exported(mix((0.5, version), (0.5, partner)))


def test_the_id_ignores_shards_order_and_file_format(bases, finetunes, run, keep, tmp_path):
    tiny.load(run).save_pretrained(tmp_path / "sharded", max_shard_size="8KB")
    torch.save(dict(reversed(tiny.load(run).state_dict().items())), tmp_path / "weights")
    (tmp_path / "weights").rename(run / "pytorch_model.bin")
    (run / "model.safetensors").unlink()
    assert len({keep(folder, bases["t5"]).vector for folder in (finetunes[0], tmp_path / "sharded", run)}) == 1
    shard = sorted((tmp_path / "sharded").glob("model-*"))[1]
    shard.unlink()
    with pytest.raises(RegistryError, match=shard.name):
        keep(tmp_path / "sharded", bases["t5"])


@pytest.mark.parametrize(
    ("dtypes", "wanted"),
    [
        (("bfloat16",) * 2, "bfloat16"),
        (("float16",) * 2, "float16"),
        (("bfloat16", "float32"), "float32"),
        (("bfloat16", "float16"), "float32"),
    ],
)
@pytest.mark.filterwarnings("ignore:Rounding to")
def test_narrow_floats_are_summed_wide_and_rounded_once(dtypes, wanted, bases, keep, mix, tmp_path):
    base = tiny.load(bases["llama"])
    models = [tiny.nudged(base, seed).to(getattr(torch, dtype)) for seed, dtype in enumerate(dtypes)]
    found = mix(*zip((0.9, 0.4), (keep(model, bases["llama"]) for model in models), strict=True))
    out = found.save(tmp_path / "out", dtype="bfloat16" if wanted == "bfloat16" else None)
    assert json.loads((out / "config.json").read_text())["dtype"] == wanted
    start, first, second = (model.lm_head.weight.double() for model in (base, *models))
    exact = start + 0.9 * (first - start) + 0.4 * (second - start)
    found = load_file(out / "model.safetensors")["lm_head.weight"]
    assert found.dtype == getattr(torch, wanted)
    assert ((found - exact).abs() <= (exact.to(found.dtype) - exact).abs() + 2e-8).all()


def test_the_finetunes_own_files_reach_the_output_and_else_the_bases(bases, run, keep, mix, tmp_path):
    tiny.edit_json(run / "generation_config.json", num_beams=3)
    out = mix((1, keep(run, bases["t5"]))).save(tmp_path / "out")
    assert transformers.GenerationConfig.from_pretrained(out).num_beams == 3
    assert (out / "tokenizer.json").read_bytes() == (bases["t5"] / "tokenizer.json").read_bytes()


def poisoned(value):
    return lambda run: tiny.rewrite(run, lambda tensors: tensors | {"shared.weight": torch.full((64, 16), value)})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (poisoned(torch.nan), "shared.weight.*NaN"),
        (poisoned(torch.inf), "shared.weight.*infinity"),
        (
            lambda run: (run / "model.safetensors").write_bytes((run / "model.safetensors").read_bytes()[:-9]),
            "truncated",
        ),
        (lambda run: tiny.edit_json(run / "config.json", quantization_config={"bits": 4}), "quantised"),
        (lambda run: tiny.rewrite(run, lambda ts: {n: t.to(torch.int8) for n, t in ts.items()}), "quantised"),
        (lambda run: tiny.rewrite(run, lambda ts: {n[::-1]: t for n, t in ts.items()}), "No tensor of .* matches"),
        (lambda run: tiny.rewrite(run, lambda ts: dict(list(ts.items())[1:])), "lacks the tensor"),
        (lambda run: (run / "model.safetensors").unlink(), "holds no model.safetensors"),
    ],
)
def test_a_broken_checkpoint_is_refused_and_leaves_nothing(damage, message, bases, run, keep, reg):
    damage(run)
    with pytest.raises(RegistryError, match=message):
        keep(run, bases["t5"])
    assert reg.history() == []


def test_the_wrong_base_warns_or_is_refused(bases, run, keep, tmp_path):
    with pytest.warns(RegistryWarning, match="implausibly large"):
        keep(run, tiny.save_base("t5", tmp_path / "other", seed=5))
    with pytest.raises(RegistryError, match="finetuned from"):
        keep(run, bases["gpt2"])


def test_unchanged_tensors_cost_nothing(bases, keep, reg):
    model = tiny.load(bases["llama"])
    model.lm_head.weight.data += 0.001
    shown = reg.show(keep(model, bases["llama"]).vector)
    assert shown["changed_tensors"] == 1
    assert shown["size"] < model.lm_head.weight.nbytes + 200


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_zstd_is_bit_exact_smaller_and_has_the_same_id(dtype, new_registry, tmp_path):
    base = tiny.save_base("llama", tmp_path / "base", vocab_size=40_000)  # Its embeddings span several chunks.
    tuned = tiny.nudged(tiny.load(base), 1, 1e-4).to(dtype)
    tuned.save_pretrained(tmp_path / "run")
    shown = {}
    for codec in ("raw", "zstd"):
        own = new_registry(tmp_path / codec)
        own.add(tmp_path / "run", task="news", period=2015, base=base, codec=codec)
        tiny.assert_same_weights(own.resolve("news, 2015").model, tuned, tolerance=0)
        shown[codec] = own.show("news, 2015")
    assert shown["raw"]["vector"] == shown["zstd"]["vector"]
    assert shown["raw"]["size"] <= 1.05 * (tmp_path / "run/model.safetensors").stat().st_size
    assert shown["zstd"]["size"] < 0.7 * shown["raw"]["size"]
