import json
import random
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.harness import resident
from benchmarks.servers import wait_for
from pipelines.cluster import worker
from pipelines.cluster.transfer import finished, store_at, unpack
from pipelines.project.params import Training
from pipelines.training import finetune as finetuning
from pipelines.training.finetune import finetune
from pipelines.training.jobs import STATE, read_run
from pipelines.training.learner import Learner
from pipelines.training.saving import run_in
from pipelines.training.trainer import Trainer
from registry import Registry, RegistryError
from registry.tasks.cutting import batches
from registry.tasks.examples import Example
from registry.weights.device import best_device
from tests import chats, projects, tiny


def prepared(root, base, kind="lm", **training):
    task = {"kind": kind, "periods": ["2012", "2013"], "input_tokens": 6, "target_tokens": 8, "training": training}
    return projects.run_stages(projects.write(root, projects.params(base, main=task)), until="split")


def trained(project, period="2012", work="work", watch=lambda run: None):
    job = Trainer.of(project, "main").job(period)
    finetune(job, resident(project.base), project.splits("main"), project.root / work, None, watch)
    return project.root / work / "result"


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens_per_pass", "recompute"), [(1, False), (2048, False), (2048, True)])
def test_a_step_is_that_of_transformers_own_loss_however_it_is_accumulated(tokens_per_pass, recompute, bases):
    learner = Learner(
        resident(bases["t5"]),
        Training(
            method="full",
            precision="fp32",
            dropout=False,
            tokens_per_pass=tokens_per_pass,
            gradient_checkpointing=recompute,
        ),
    )
    examples = [Example([9 + n] * (n + 1) + [1], [20 + n] * (5 - n) + [1]) for n in range(5)]
    oracle = tiny.load(bases["t5"])
    losses = (
        oracle(input_ids=torch.tensor([e.source]), labels=torch.tensor([e.target])).loss * len(e.target)
        for e in examples
    )
    loss = sum(losses) / sum(len(example.target) for example in examples)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(oracle.parameters(), 1)
    torch.optim.AdamW(oracle.parameters(), 1e-3, weight_decay=0).step()
    assert learner.step(examples, 1e-3).item() == pytest.approx(loss.item(), rel=1e-5)
    tiny.assert_same_weights(learner.runner.model, oracle, tolerance=2e-5)


def test_passes_hold_every_example_once_and_keep_to_their_limits():
    assert batches([10, 100, 10, 90, 10], padding=50) == [[1, 3], [0, 2, 4]]
    generator = random.Random(0)
    for _ in range(200):
        lengths = [generator.randint(1, 130) for _ in range(generator.randint(0, 40))]
        groups = batches(lengths, 512, padding=64)
        assert sorted(number for group in groups for number in group) == list(range(len(lengths)))
        for sizes in ([lengths[number] for number in group] for group in groups):
            assert len(sizes) * max(sizes) <= min(512, sum(sizes) + 64)
        assert all(len(group) == 1 or len(group) * lengths[group[0]] <= 100 for group in batches(lengths, 100))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["lm", "classification", "summarization"])
@pytest.mark.parametrize(("model", "method", "precision"), [("t5", "lora", "bf16"), ("gpt2", "full", "fp32")])
def test_every_kind_learns_on_both_kinds_of_model(kind, model, method, precision, bases, tmp_path):
    run = read_run(trained(prepared(tmp_path, bases[model], kind, method=method, precision=precision)))
    assert sum(run.losses[-4:]) < 0.95 * sum(run.losses[:4])
    assert (run.device, run.precision) == (best_device().type, precision)


def test_all_periods_start_from_the_same_lora_factors(bases, tmp_path):
    project = prepared(tmp_path, bases["t5"], max_examples=8)  # One step, in which A has no gradient.
    first, second = (
        load_file(trained(project, period, period) / "adapter_model.safetensors") for period in ("2012", "2013")
    )
    assert all(torch.equal(tensor, second[name]) == ("lora_A" in name) for name, tensor in first.items())


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's sums are not repeatable")
@pytest.mark.parametrize(("method", "file"), [("lora", "adapter_model.safetensors"), ("full", "model.safetensors")])
def test_an_interrupted_run_goes_on_to_the_same_weights(method, file, bases, tmp_path):
    project = prepared(tmp_path, bases["t5"], method=method, dropout=True, checkpoint_seconds=0, max_examples=64)
    seen = []

    def interrupt(run):
        seen.append(len(run.losses))
        if len(seen) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trained(project, watch=interrupt)
    assert (trained(project, watch=interrupt) / file).read_bytes() == (
        trained(project, work="whole") / file
    ).read_bytes()
    assert seen == list(range(1, 9))


@pytest.mark.parametrize("rate", [30, 1e30])
def test_a_diverged_run_leaves_nothing_to_register(rate, bases, tmp_path):
    with pytest.raises(RegistryError, match=r"diverged.*learning_rate"):
        trained(prepared(tmp_path, bases["gpt2"], method="full", learning_rate=rate))
    assert not (tmp_path / "work").exists()


def test_an_encoder_without_a_mask_token_is_refused_as_a_language_model(bases, tmp_path):
    with pytest.raises(RegistryError, match="unless its tokenizer has a mask token"):
        trained(prepared(tmp_path, bases["bert"]))


def test_the_variants_are_registered_beside_the_periods(project):
    months = [f"{year}-{month}" for year in range(2012, 2016) for month in ("02", "08")]
    assert [version.period for version in Registry().list("lm", variant="online")] == months
    assert Registry().resolve("lm, 2013", variant="all-periods").plan.terms[0].period == "2012-2015"
    assert Registry().resolve("lm, 2013-02").plan.terms[0].period == "2013"
    runs = [
        read_run(project.vectors("lm") / name).examples
        for name in ("all-periods", "online", *project.task("lm").periods)
    ]
    assert runs[0] == runs[1] == sum(runs[2:])


def test_training_and_evaluation_need_neither_mlflow_nor_dvc(project):
    wanted = json.loads((project.results("side") / "metrics.json").read_text())
    for folder in (project.scratch, project.results("side"), project.vectors("side") / "2012", project.receipt.parent):
        shutil.rmtree(folder)
    script = """
import sys
sys.modules.update(mlflow=None, dvc=None)
from pipelines.cli.stages import stage
stage("train", "side", "2012")
stage("evaluate", "side")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert json.loads((project.results("side") / "metrics.json").read_text()) == wanted
    assert not project.receipt.parent.exists()


@pytest.mark.gpu
def test_lora_leaves_a_bf16_base_narrow_and_trains_in_float32(bases, tmp_path):
    tiny.load(bases["llama"]).bfloat16().save_pretrained(base := shutil.copytree(bases["llama"], tmp_path / "base"))
    learner = Learner(resident(base), Training(precision="bf16", gradient_checkpointing=True))
    types = {(p.requires_grad, p.dtype) for p in learner.runner.model.parameters()}
    assert types == {(False, torch.bfloat16), (True, torch.float32)}
    first, *_, last = (learner.step([Example([9, 12], [20, 21, 1])], 0.02) for _ in range(5))
    assert last < first


def test_a_retried_ray_task_goes_on_from_the_checkpoint_in_the_store(bases, tmp_path, monkeypatch):
    project = prepared(tmp_path, bases["gpt2"], checkpoint_seconds=0, max_examples=64)
    trainer = Trainer.of(project, "main")
    store = store_at(str(tmp_path / "store"))
    steps = []
    monkeypatch.setattr(finetuning, "_STEPS_BETWEEN_READS", 1)  # A GPU's run is saved only when its losses are read.
    job = trainer.job("2012")
    trainer.base.write(store)
    arguments = (
        str(store),
        trainer.base.manifest.id,
        job,
        {"2012": trainer.splits.path("2012", "train").read_bytes()},
        None,
    )
    wanted = read_run(trained(project)).losses

    def uploaded_steps():
        if store.size(key := f"checkpoints/{job.key}") is not None:
            store.give(key, archive := tmp_path / f"{time.monotonic()}.tar")
            shutil.unpack_archive(archive, tmp_path / "uploaded", filter="data")
            return len(run_in(tmp_path / "uploaded" / STATE).losses)
        return 0

    def step(learner, *arguments, original=Learner.step):
        steps.append(1)
        if len(steps) == 6:
            wait_for(lambda: uploaded_steps() == 5)
            raise KeyboardInterrupt
        return original(learner, *arguments)

    monkeypatch.setattr(Learner, "step", step)
    with pytest.raises(KeyboardInterrupt):
        worker.finetune(*arguments)
    worker.finetune(*arguments)
    unpack(store, finished(store, job.key), tmp_path / "delivered")
    assert len(steps) == 9
    assert read_run(tmp_path / "delivered").losses == pytest.approx(wanted, rel=1e-4)


def test_no_model_would_fetch_kernels_from_the_hub(support, chat_base):
    assert not Learner(resident(chat_base), Training()).runner.model.use_kernels
    assert not support.resolve("support, 2019").model.use_kernels


def test_threads_can_share_a_model(support):
    found = support.resolve("support, 2019")
    samples = [chats.rows(2019, 2 + number, seed=3) for number in range(8)]
    wanted = [found.score(rows).score for rows in samples]
    with ThreadPoolExecutor(4) as pool:
        assert [score.score for score in pool.map(found.score, samples)] == pytest.approx(wanted)
