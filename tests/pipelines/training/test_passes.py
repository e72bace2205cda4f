"""The passes that a GPU takes, on a CPU: fixed shapes, no waiting, checked shortcuts, and a lack of memory."""

import random

import pytest
import torch
import transformers
from safetensors.torch import load_file

from benchmarks.harness import resident
from pipelines.project import precision
from pipelines.project.params import Training
from pipelines.training import graphs, models, passes
from pipelines.training.devices import Devices
from pipelines.training.jobs import read_run
from pipelines.training.learner import Learner
from registry import RegistryError
from registry.tasks import runner as running
from registry.tasks.collation import collated, fixed_width
from registry.tasks.examples import Example
from registry.tasks.runner import Runner
from registry.values.manifest import TaskSpec
from tests import chats, tiny
from tests.pipelines.training.test_current_models import MODELS, saved
from tests.pipelines.training.test_training import prepared, trained
from tests.registry.weights.test_architectures import ARCHITECTURES, GROUPED

CONFIGS = MODELS | {name: config for name, (config, _) in ARCHITECTURES.items() if "Classification" not in name}
CONFIGS["Gemma2ForCausalLM"] = GROUPED | {"sliding_window": 4, "attn_logit_softcapping": None}
CASES = [
    *((name, "classification" if name.startswith(("Deberta", "XLM")) else "lm") for name in CONFIGS),
    *((name, kind) for name in ("t5", "llama") for kind in ("classification", "summarization")),
    *((name, kind) for name in tiny.ENCODERS for kind in ("classification", "multilabel", "lm")),
    ("chat", "chat"),
]
WAITING = {"MixtralForCausalLM", "Qwen3MoeForCausalLM", "Qwen3_5ForConditionalGeneration", "XLMWithLMHeadModel"}
"""The architectures whose pass reads values from the device, so that it is not captured."""
ROWS = [row | {"text": row["text"][: 9 + 4 * n]} for n, row in enumerate(tiny.corpus([2015], 6))]
on_a_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's sums are not repeatable")


@pytest.fixture
def like_a_gpu(monkeypatch):
    """Fixed shapes, fused attention and shortcuts. Unless there is a GPU, a graph is the work done again."""
    monkeypatch.setattr(Devices, "is_remote", True)
    monkeypatch.setattr(Devices, "takes_shortcuts", True)
    monkeypatch.setattr(models, "best_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if not torch.cuda.is_available():
        monkeypatch.setattr(graphs, "Recorder", lambda: lambda work: (work(), work)[1])


def learner_and_examples(name, kind, bases, chat_base, folder):
    if name in CONFIGS:
        base = saved(name, CONFIGS[name], folder)
    else:
        base = tiny.save_encoder(name, folder) if name in tiny.ENCODERS else {**bases, "chat": chat_base}[name]
    labels = ("left", "right") if kind in ("classification", "multilabel") else ()
    spec = TaskSpec(kind=kind, labels=labels, input_tokens=200, target_tokens=200, chat_template=kind == "chat")
    learner = Learner(resident(base), Training(precision="fp32", dropout=False), spec)
    with torch.no_grad():
        for parameter in learner.parameters.values():
            parameter += 0.1 * torch.randn_like(parameter)
    rows = [row | {"label": f'["{row["label"]}"]'} for row in ROWS] if kind == "multilabel" else ROWS
    if kind == "chat":
        turns = [chats.user("a"), chats.assistant("bc"), chats.user("d" * 9)]
        return learner, [e for n in (1, 3) for e in learner.model.template.examples([*turns[:n], turns[1]], 200, 9)]
    if "Qwen3_5" in name:  # Its tokenizer class cannot read our tiny words.
        return learner, [Example([9] * (n + 1), [20 + n] * (5 - n)) for n in range(4)]
    return learner, learner.model.kind.examples(learner.model, rows)


def own_loss(learner, example):
    """An example's summed loss, by transformers' `labels`, with no padding."""
    runner = learner.runner
    ids = example.source
    labels = example.target
    if runner.has_classifier:
        labels = labels[0] if len(labels) == 1 else [float(mark) for mark in labels]
    elif runner.masked:
        hidden = iter(labels)
        labels = [next(hidden) if token == runner.mask_token else -100 for token in ids]
    elif runner.is_decoder:
        ids = ids + labels
        labels = [token if place in example.scored else -100 for place, token in enumerate(ids)]
    inputs = {"input_ids": [ids], "labels": [labels]}
    if runner.seq2seq:
        inputs["decoder_input_ids"] = [[runner.decoder_start, *labels[:-1]]]
    tensors = {name: torch.tensor(value, device=learner.device) for name, value in inputs.items()}
    return runner.model(**tensors).loss * len(example.scored)


def assert_gradients_are_transformers_own(learner, examples):
    learner.runner.model.eval()
    wanted = sum(own_loss(learner, example) for example in examples) / sum(len(e.scored) for e in examples)
    parameters = list(learner.parameters.values())
    gradients = torch.autograd.grad(wanted, parameters, allow_unused=True, materialize_grads=True)
    assert any(gradient.any() for gradient in gradients)
    for _ in range(3):  # Eagerly, as it is captured, and replayed.
        assert learner.passes(examples).item() == pytest.approx(wanted.item(), rel=1e-4)
        found = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        torch.testing.assert_close(found, list(gradients), atol=1e-5, rtol=1e-3)


class NoCopiesToTheDevice(torch.overrides.TorchFunctionMode):
    """A graph cannot hold a copy from the host either, which the meta device alone would let pass."""

    def __torch_function__(self, func, _, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        is_made = func in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor) and not torch.is_tensor(args[-1])
        if (is_made or (func is torch.Tensor.to and args[0].is_cpu)) and result.is_meta:
            raise RuntimeError("A copy from the host.")
        return result


@pytest.fixture
def with_a_mask_token(monkeypatch):
    monkeypatch.setattr(Runner, "mask_token", 63)


@pytest.mark.gpu
@pytest.mark.usefixtures("like_a_gpu", "with_a_mask_token")
@pytest.mark.parametrize(("name", "kind"), CASES)
def test_a_fixed_pass_has_transformers_own_gradients_and_reads_no_value(name, kind, bases, chat_base, tmp_path, capfd):
    learner, examples = learner_and_examples(name, kind, bases, chat_base, tmp_path / "base")
    assert_gradients_are_transformers_own(learner, examples)
    assert name in WAITING or "goes on without" not in capfd.readouterr().err
    learner.passes.close()
    learner.runner.model.to("meta")
    batch = learner.runner.on_device(collated(learner.runner, examples, fixed=True))
    assert batch["input_ids"].shape[1] in (8, 16, 32, 64, 96)
    try:
        with NoCopiesToTheDevice():
            learner.model.kind.losses(learner.runner, batch).sum().backward()
        waits = False
    except (RuntimeError, NotImplementedError):
        waits = True
    assert waits == (name in WAITING)


@pytest.mark.gpu
@pytest.mark.usefixtures("like_a_gpu", "with_a_mask_token")
@pytest.mark.parametrize("name", ["t5", "llama", "bert", "Gemma2ForCausalLM", "BartForConditionalGeneration"])
def test_a_loss_in_chunks_is_the_whole_loss(name, bases, chat_base, tmp_path, monkeypatch):
    """Gemma 2 caps its logits and BART adds to them, so theirs are taken whole."""
    monkeypatch.setattr(running, "LOGITS_AT_ONCE", 3 * 64)
    learner, examples = learner_and_examples(name, "lm", bases, chat_base, tmp_path / "base")
    assert_gradients_are_transformers_own(learner, examples)
    sizes = []
    learner.runner.model.get_output_embeddings().register_forward_hook(lambda *given: sizes.append(given[2].numel()))
    learner.loss(examples)
    assert (max(sizes) <= 3 * 64) == (name in ("t5", "llama", "bert"))


def test_widths_are_few_and_waste_little():
    widths = {tokens: fixed_width(tokens) for tokens in range(1, 4097)}
    assert len(set(widths.values())) == 42
    assert all(tokens <= width < max(tokens + 32, 1.125 * tokens) for tokens, width in widths.items())


def test_a_ceiling_holds_whatever_the_batch_size(bases):
    learner = Learner(resident(bases["gpt2"]), Training(tokens_per_pass=40, batch_size=8))
    sizes = []
    learner.runner.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: sizes.append(ids[0].numel()))
    rng = random.Random(0)
    examples = [Example([9] * rng.randint(1, 8), [20] * rng.randint(1, 8)) for _ in range(8)]
    learner.step(examples, 1e-3)
    learner.loss(examples)
    assert max(sizes) <= 40


def vector(project, work):
    return load_file(trained(project, work=work) / "adapter_model.safetensors")


def refusing(work):
    work()
    raise RuntimeError("operation not permitted when stream is capturing")


def stale(work):
    """A graph whose replay writes no gradient."""
    loss = work()
    return lambda: loss


@on_a_cpu
@pytest.mark.usefixtures("like_a_gpu")
@pytest.mark.parametrize(
    ("record", "cause"), [(refusing, "RuntimeError: operation not"), (stale, "its result differs")]
)
def test_a_capture_that_fails_or_is_wrong_gives_the_vector_of_a_clean_run(record, cause, bases, tmp_path, capfd):
    project = prepared(tmp_path, bases["t5"], dropout=True, max_examples=64)
    clean = vector(project, "clean")
    assert "goes on without" not in capfd.readouterr().err
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graphs, "Recorder", lambda: record)
        torch.testing.assert_close(vector(project, "failed"), clean, atol=0, rtol=0)
    assert capfd.readouterr().err.count(f"goes on without CUDA graphs: {cause}") == 1


@pytest.mark.gpu
@pytest.mark.usefixtures("like_a_gpu")
@pytest.mark.parametrize(("room", "remedy"), [(3, "a pass now has up to"), (0, "activations are now computed again")])
def test_a_lack_of_memory_gives_the_vector_of_a_clean_run(room, remedy, bases, tmp_path, monkeypatch, capfd):
    project = prepared(tmp_path, bases["t5"], max_examples=64, learning_rate=0.002)
    clean = vector(project, "clean")
    losses = Runner.losses

    def within_memory(runner, batch):
        found = losses(runner, batch)
        if found.requires_grad and len(found) > (8 if runner.model.is_gradient_checkpointing else room):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return found

    monkeypatch.setattr(Runner, "losses", within_memory)
    torch.testing.assert_close(vector(project, "short"), clean, atol=2e-5, rtol=0)
    assert remedy in capfd.readouterr().err


def test_when_nothing_fits_the_error_names_the_setting(bases, tmp_path, monkeypatch):
    def without_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(passes.Passes, "_loss", without_memory)
    with pytest.raises(RegistryError, match=r"ran out of memory. Lower `input_tokens`"):
        trained(prepared(tmp_path, bases["t5"]))


@pytest.mark.usefixtures("like_a_gpu")
@pytest.mark.parametrize(("tokens", "backend", "compiled"), [(1, "", 0), (1e12, "eager", 2), (1e12, "unknown", 0)])
def test_a_large_model_is_compiled_if_the_run_is_long(tokens, backend, compiled, bases, chat_base, monkeypatch):
    """Inductor would take a minute, so torch's tracing backend stands in for it."""
    compile_module = torch.nn.Module.compile
    monkeypatch.setattr(torch.nn.Module, "compile", lambda own, **_: compile_module(own, dynamic=True, backend=backend))
    monkeypatch.setattr(passes, "_LARGE_MODEL", 0)
    monkeypatch.setattr(passes, "_WORK_THAT_REPAYS_COMPILING", 1e12)
    learner, examples = learner_and_examples("llama", "lm", bases, chat_base, None)
    learner.passes.expect(tokens)
    assert_gradients_are_transformers_own(learner, examples)
    assert sum(bool(layer._compiled_call_impl) for layer in learner.runner.model.modules()) == compiled


@pytest.mark.parametrize(
    ("capability", "wanted"), [((6, 1), "fp32"), ((7, 0), "fp16"), ((7, 5), "fp16"), ((9, 0), "bf16")]
)
def test_auto_is_what_the_gpu_has_instructions_for(capability, wanted, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert precision.for_training("auto", torch.device("cuda")) == wanted


@pytest.mark.gpu
@pytest.mark.usefixtures("like_a_gpu")
def test_float16_learns_as_float32_does(bases, tmp_path):
    half, full = (
        read_run(trained(prepared(tmp_path / name, bases["gpt2"], precision=name, max_examples=64))).losses
        for name in ("fp16", "fp32")
    )
    assert half != full
    assert half == pytest.approx(full, rel=0.01)


def test_a_base_that_overflows_float16_is_trained_in_float32(bases, tmp_path, monkeypatch, capfd):
    base = tiny.save_base("llama", tmp_path / "base")
    tiny.rewrite(base, lambda tensors: {n: t * (1e7 if "up_proj" in n else 1) for n, t in tensors.items()})
    monkeypatch.setattr("pipelines.training.finetune.for_training", lambda *_: "fp16")
    assert read_run(trained(prepared(tmp_path, base, precision="auto", max_examples=16))).precision == "fp32"
    assert "starts again in float32" in capfd.readouterr().err


def test_a_run_goes_on_in_the_precision_that_it_started_in(bases, tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    project = prepared(tmp_path, bases["gpt2"], precision="auto", checkpoint_seconds=0, max_examples=160)
    monkeypatch.setattr("pipelines.training.finetune.for_training", lambda *_: "fp16")
    wanted = read_run(trained(project, work="whole"))
    with pytest.raises(KeyboardInterrupt):
        trained(project, watch=interrupt)
    monkeypatch.setattr("pipelines.training.finetune.for_training", lambda *_: "bf16")
    found = read_run(trained(project))
    assert found.precision == "fp16"
    assert found.losses == pytest.approx(wanted.losses, rel=1e-3 if torch.cuda.is_available() else 0)


@pytest.mark.parametrize("callers", [True, False])
def test_cudnns_attention_is_off_while_we_work_and_then_as_it_was(callers, bases, tmp_path, monkeypatch):
    seen = set()
    losses = Runner.losses
    masks = dict(transformers.AttentionMaskInterface())
    monkeypatch.setattr(Devices, "is_remote", True)
    monkeypatch.setattr(Runner, "losses", lambda *a: seen.add(torch.backends.cuda.cudnn_sdp_enabled()) or losses(*a))
    torch.backends.cuda.enable_cudnn_sdp(callers)
    trained(prepared(tmp_path, bases["t5"], max_examples=8))
    afterwards = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(True)
    assert seen == {False}
    assert afterwards == callers
    assert dict(transformers.AttentionMaskInterface()) == masks
