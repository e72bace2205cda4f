"""Races, kills, full disks and damage, on a folder registry."""

import itertools
import shutil
import signal
from functools import partial

import pytest

from benchmarks.servers import wait_for
from registry import Registry, RegistryError
from tests import processes, tiny


def state(folder):
    return [(v.period, v.vector, v.status) for v in Registry(folder).history()]


def test_eight_processes_add_to_a_registry_that_does_not_exist(bases, finetunes, tmp_path, add):
    add(0, 2000)  # Imports all that the forks need.
    folder = tmp_path / "new"
    barrier = processes.FORK.Barrier(8)

    def work(number):
        barrier.wait()
        Registry(folder).add(finetunes[number % 4], task="news", period=2010 + number % 4, base=bases["t5"])
        Registry(folder).add(finetunes[0], task="news", period=2020 + number, base=bases["t5"])

    assert list(map(processes.exit_code, [processes.started(work, n) for n in range(8)])) == [0] * 8
    versions = Registry(folder).history()
    assert [int(v.period) for v in versions if v.current] == [*range(2010, 2014), *range(2020, 2028)]
    assert sorted(v.number for v in versions) == list(range(1, 13))
    assert Registry(folder).verify() == []


@pytest.mark.parametrize("command", ["add", "first add", "gc"])
def test_a_kill_at_any_step_leaves_the_old_state_or_the_new(command, add, reg, tmp_path, new_registry):
    add(0, 2015)
    add(2, 2016)
    reg.retire("news, 2016")
    start = new_registry(tmp_path / "empty")._location.address if command == "first add" else tmp_path / "mlruns"

    def work(folder):
        return Registry(folder).gc() if command == "gc" else add(1, 2015, to=Registry(folder))

    work(done := shutil.copytree(start, tmp_path / "done"))
    for step in itertools.count():
        folder = shutil.copytree(start, tmp_path / str(step) / "mlruns")
        if not processes.killed_at(step, partial(work, folder)):
            break
        assert state(folder) in (state(start), state(done))
        assert Registry(folder).verify() == []
        work(folder)
        assert state(folder) == state(done)
        assert len(list(folder.glob("store/ledgers/*"))) <= 3
    assert step >= (2 if command == "gc" else 6)


def test_a_kill_while_the_database_is_created(add, tmp_path):
    add(0, 2000)
    folder = tmp_path / "new"
    process = processes.started(lambda: add(0, 2015, to=Registry(folder)))
    wait_for(lambda: any(path.stat().st_size for path in folder.glob(".partial-*")))
    process.kill()
    assert processes.exit_code(process) == -signal.SIGKILL
    assert state(folder) == []
    assert add(0, 2015, to=Registry(folder)).current


@pytest.mark.parametrize("room", [1_000, 20_000, 70_000], ids=["a small file", "the weights", "the database"])
def test_a_full_disk_loses_nothing(room, add, tmp_path):
    add(0, 2015)
    folder = shutil.copytree(tmp_path / "mlruns", tmp_path / "full")
    before = state(folder)
    processes.fails_on_a_full_disk(room, lambda: add(1, 2015, to=Registry(folder)))
    failed = state(folder)
    assert Registry(folder).verify() == []
    assert add(1, 2015, to=Registry(folder)).current
    assert failed in (before, state(folder))


def test_gc_beside_a_running_add_frees_nothing_that_it_needs(add, tmp_path):
    add(0, 2000)
    folder = shutil.copytree(tmp_path / "mlruns", tmp_path / "busy")
    adding = processes.started(lambda: [add(n, 2010 + n, to=Registry(folder)) for n in range(4)])
    rounds = 0
    while adding.is_alive():
        Registry(folder).gc()
        rounds += 1
    assert processes.exit_code(adding) == 0
    assert len(state(folder)) == 5
    assert Registry(folder).verify() == []
    assert rounds > 1


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :]


@pytest.mark.parametrize("codec", ["raw", "zstd"])
def test_damage_anywhere_is_named_and_never_becomes_a_model(codec, add, bases, finetunes, tmp_path, tvec):
    add(0, 2015, codec=codec)
    folder = tmp_path / "mlruns"

    def built():
        return {
            p.name: p.read_bytes()
            for p in Registry(folder).resolve("news, 2015", method="scale", coefficients=[0.5]).save("out").iterdir()
        }

    whole = built()
    refused = 0
    for path in [*folder.glob("store/blobs/*"), *folder.glob("store/manifests/*")]:
        data = path.read_bytes()
        for damaged in (flipped(data, 20), flipped(data, len(data) // 2), flipped(data, len(data) - 3), data[:-5]):
            path.write_bytes(damaged)
            verified = tvec("verify")
            assert verified.code == 1
            assert path.stem in verified.out
            try:
                assert built() == whole
            except RegistryError:
                refused += 1
        add(0, 2015, codec=codec)
        assert Registry(folder).verify() == []
    assert refused >= 20
    tiny.assert_same_weights(tiny.load(tmp_path / "out"), tiny.summed(bases["t5"], [(0.5, finetunes[0])]))


def test_threads_that_share_a_damaged_tensor_are_all_refused(reg, tmp_path):
    """One thread reads the last chunk, and the other had read the damaged one before."""
    from registry.weights.tensor import CHUNK

    base = tiny.model("gpt2", vocab_size=CHUNK // 4)
    base.save_pretrained(tmp_path / "base")
    version = reg.add(tiny.save_finetune(tmp_path / "base", tmp_path / "run", 0), task="t", period=1999, base="base")
    name = "transformer.wte.weight"
    path = tmp_path / "mlruns/store/blobs" / reg._location.store.manifest(version.vector).blob.sha256
    data = path.read_bytes()
    path.write_bytes(
        flipped(data, data.index(reg._backend.objects.open(version.vector).tensor(name).chunk(0).tobytes()))
    )
    shared = Registry()._backend.objects.open(version.vector).tensor(name)
    *first, last = shared.chunks
    for chunk in first:
        shared.chunk(chunk)
    for _ in ("one thread", "the other"):
        with pytest.raises(RegistryError, match="does not match its checksum"):
            shared.chunk(last)
