"""A call hashes its base once and reads it once, and trains and scores on that one copy."""

import gc
import shutil
import weakref
from collections import Counter

import pytest
import torch

import pipelines
from benchmarks.harness import resident
from pipelines.data.samples import Sample
from pipelines.evidence.inputs import registered
from pipelines.project import precision
from pipelines.project.params import Training
from pipelines.scoring.series import alone
from pipelines.scoring.study import Study
from pipelines.training import trainer
from pipelines.training.learner import Learner
from registry import RegistryError
from registry.api import backend_of
from registry.planning.query import Query
from registry.store import objects
from registry.tasks import encoded
from registry.tasks.runner import Runner
from registry.weights.device import fits_in_float32, to_torch
from registry.weights.ingest import draft
from registry.weights.merge import resident as residing
from registry.weights.merge.resident import Resident
from tests import chats, projects, tiny

pytestmark = pytest.mark.filterwarnings("ignore:The (newest )?vector used")


def in_bf16(base, folder):
    tiny.load(base).bfloat16().save_pretrained(shutil.copytree(base, folder))
    return folder


@pytest.fixture
def reads(monkeypatch):
    """How often each of a base's tensors is put on the device."""
    counts = Counter()
    tensor = Resident._tensor

    def counted(own, base, name, dtype):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(residing, "to_torch", lambda array: counts.update([name]) or to_torch(array))
            return tensor(own, base, name, dtype)

    monkeypatch.setattr(Resident, "_tensor", counted)
    return counts


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["encoder", "every weight", "bf16 chat"])
def test_a_call_hashes_and_reads_its_base_once_and_leaves_it_as_it_was(case, encoder, chat_base, reads, reg, tmp_path):
    if case == "bf16 chat":
        keys = {"base": in_bf16(chat_base, tmp_path / "base"), "training": {"epochs": 1, "precision": "bf16"}}
        rows = [row for year in (2019, 2020, 2021) for row in chats.rows(year)]
    else:
        keys = {"base": encoder, "training": tiny.FAST | {"method": "lora" if case == "encoder" else "full"}}
        rows = tiny.labelled([2019, 2020, 2021])
    bases = []
    residents = set()
    draft_base = draft.draft_base
    build = Resident.build
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(draft, "draft_base", lambda folder: bases.append(draft_base(folder)) or bases[-1])
        patch.setattr(Resident, "build", lambda own, *given: residents.add(own) or build(own, *given))
        patch.delattr(trainer, "digest_of_files")
        patch.delattr(objects, "file_digest")  # Nor is the stored copy hashed for each period.
        assert len(pipelines.train(rows, task="side", promote="always", **keys)) == 3
    assert len(bases) == 1
    assert set(reads.values()) == {1}
    (kept,) = residents
    stored = backend_of(reg).objects.open(bases[0].manifest.id)
    for name, tensor in kept._tensors.items():
        assert torch.equal(tensor.cpu().float(), to_torch(stored.tensor(name).whole()).float())


def test_an_update_vets_trains_and_judges_on_one_base(chain, reads):
    assert pipelines.update("side", tiny.labelled([2016, 2017], seed=1)).trained == ["2016", "2017"]
    assert set(reads.values()) == {1}


def test_no_other_model_is_alive_while_a_period_trains(reg, encoder, monkeypatch):
    built = weakref.WeakSet()
    alive = []
    build = Resident.build
    expect = Learner.fit_new_labels

    def noted_build(*given):
        built.add(model := build(*given))
        return model

    def noted_start(learner, rows):
        gc.collect()
        alive.append(len(built))
        expect(learner, rows)

    monkeypatch.setattr(Resident, "build", noted_build)
    monkeypatch.setattr(Learner, "fit_new_labels", noted_start)
    training = tiny.FAST | {"start": "base"}
    pipelines.train(tiny.labelled([2012, 2013]), task="side", base=encoder, training=training)
    pipelines.update("side", tiny.labelled([2014], seed=1))
    assert alive == [1, 1, 1]


def test_a_large_base_is_not_kept_beside_a_copy_that_is_trained_in_full(bases, monkeypatch):
    monkeypatch.setattr(residing, "free_bytes", lambda _: 0)
    base = resident(bases["llama"])
    Learner(base, Training(method="full"))
    assert base.resident.nbytes == 0


def test_a_matrix_of_12_by_12_tokenises_and_collates_12_samples(reg, bases, tmp_path, monkeypatch):
    years = [str(year) for year in range(2001, 2013)]
    lm = {"periods": years, "training": {"max_examples": 8}}
    project = projects.write(tmp_path, projects.params(bases["t5"], lm=lm))
    tiny.write_jsonl(tmp_path / "data.jsonl", tiny.corpus(range(2001, 2013), 200))
    projects.run_stages(project, until="train")
    calls = Counter()
    tokens = Runner.tokens
    collated = encoded.collated
    monkeypatch.setattr(Runner, "tokens", lambda own, texts: calls.update([texts != ["a"]]) or tokens(own, texts))
    monkeypatch.setattr(encoded, "collated", lambda *given: calls.update(["collated"]) or collated(*given))
    assert Study.of(project, "lm").matrix().scores.shape == (12, 12)
    assert calls[True] == calls["collated"] == 12


def test_batches_are_not_kept_on_a_device_that_is_short_of_memory(support, monkeypatch):
    monkeypatch.setattr(encoded, "free_bytes", lambda _: 0)
    study = registered(backend_of(support), Query("support"))
    study.counts([(alone(study.vectors[0]), Sample([{"text": "1 aaa", "summary": "A old"}]))])
    assert [kept._batches for kept in study.scorer._encoded.values()] == [{}]


def test_a_score_that_had_no_room_in_float32_is_not_kept_as_one(support, monkeypatch):
    def score_and_types():
        study = registered(backend_of(support), Query("support"))
        types = study.scorer.types(study.vectors[0].base, "fp32")
        return study.scores([(alone(study.vectors[0]), Sample([{"text": "1 aaa", "summary": "B new"}]))])[0], types

    with monkeypatch.context() as patch:
        patch.setattr(precision, "fits_in_float32", lambda *_: False)
        patch.setattr(precision, "is_gpu_with_bf16", lambda _: True)
        narrow, narrow_types = score_and_types()
    monkeypatch.setattr(precision, "is_gpu_with_bf16", lambda _: False)
    wide, wide_types = score_and_types()
    assert narrow_types == ("bf16", "bf16")
    assert wide_types == ("fp32", "fp32")
    assert narrow != wide == pytest.approx(narrow, rel=0.1)


@pytest.mark.parametrize(
    ("has_bf16", "stored", "wanted"),
    [
        ("GPU", "bf16", ("bf16", "bf16")),
        ("GPU", "fp32", ("fp32", "bf16")),
        ("CPU", "bf16", ("bf16", "bf16")),
        ("CPU", "fp32", ("fp32", "fp32")),
        ("neither", "bf16", ("fp32", "fp32")),
    ],
)
def test_the_default_types_of_a_score(has_bf16, stored, wanted, bases, tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "is_gpu_with_bf16", lambda _: has_bf16 == "GPU")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16 == "CPU")
    base = resident(in_bf16(bases["llama"], tmp_path / "base") if stored == "bf16" else bases["llama"])
    assert precision.for_scoring(None, base.draft.manifest, base.resident) == wanted


def test_the_environment_names_the_device(monkeypatch):
    monkeypatch.setenv("TVEC_DEVICE", "meta")
    assert Resident().device.type == "meta"
    monkeypatch.setenv("TVEC_DEVICE", "abacus")
    with pytest.raises(RegistryError, match="The device 'abacus' cannot be used"):
        Resident()


def test_room_is_judged_by_what_is_free_under_the_process_own_cap(monkeypatch):
    def card(free, fraction):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free << 30, 80 << 30))
        monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: fraction)
        return fits_in_float32(7 * 10**9, torch.device("cuda", 0))

    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
    assert card(free=79, fraction=1)
    assert not card(free=20, fraction=1)
    assert not card(free=79, fraction=0.3)
