import io
import itertools
import os
import re
import shutil
import subprocess
from functools import partial
from pathlib import Path

import botocore.client
import pandas
import pytest

import pipelines
from registry import Registry, RegistryError, RegistryWarning
from registry.errors import ConflictError
from registry.operations import gc
from registry.store.s3 import Bucket
from registry.values.index import Index
from tests import processes, projects, tiny
from tests.releases import surface

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("servers")]


def state(registry):
    return sorted((v.period, v.vector, v.status) for v in registry.history())


def upload_release(release, s3, url, folder):
    surface.unpack(release, folder / "old")
    for path in filter(Path.is_file, (bucket := folder / "old/bucket").rglob("*")):
        s3.upload_file(str(path), "team", f"{url.rpartition('/')[2]}/{path.relative_to(bucket)}")


@pytest.fixture
def other(new_registry, tmp_path):
    return new_registry(tmp_path / "other")


@pytest.fixture
def requests(monkeypatch):
    """The operation and key of each call to S3."""
    seen = []
    original = botocore.client.BaseClient._make_api_call

    def recorded(client, operation, arguments):
        seen.append((operation, arguments.get("Key", "").partition("/")[2]))
        return original(client, operation, arguments)

    monkeypatch.setattr(botocore.client.BaseClient, "_make_api_call", recorded)
    return seen


def test_push_uploads_only_what_is_missing_and_the_index_last(add, reg, url, requests):
    add(0, 2015)
    reg.push(url)
    add(1, 2020)
    requests.clear()
    reg.push(url)
    assert [key.split("/")[0] for operation, key in requests if operation == "PutObject"] == [
        "blobs",
        "manifests",
        "index.json",
    ]
    assert reg.push(url) == (0, 0, 0)


def test_a_pushed_registry_downloads_only_the_plan_once_and_works_offline(
    add, reg, url, requests, bases, finetunes, monkeypatch
):
    unused = [add(number, year) for number, year in enumerate((2015, 2020, 2021))][-1]
    reg.push(url)
    requests.clear()
    wanted = tiny.summed(bases["t5"], [(0.4, finetunes[0]), (0.6, finetunes[1])])
    tiny.assert_same_weights(Registry(url).resolve("news, 2018").model, wanted)
    assert not {reg._location.store.manifest(unused.vector).blob.sha256, unused.vector} & {
        Path(key).stem for _, key in requests
    }
    requests.clear()
    Registry(url).resolve("news, 2018").save("out")
    assert requests == [("GetObject", "index.json")]
    with pytest.raises(RegistryError, match="read-only"):
        add(3, 2022, to=Registry(url))

    def unplugged(client, *_):
        raise botocore.exceptions.EndpointConnectionError(endpoint_url="")

    monkeypatch.setattr(botocore.client.BaseClient, "_make_api_call", unplugged)
    with pytest.warns(RegistryWarning, match="offline cache"):
        tiny.assert_same_weights(Registry(url).resolve("news, 2018").model, wanted)


def test_pull_of_one_query_and_then_of_everything(add, reg, other, url, tvec):
    for number, year in enumerate((2010, 2015, 2020)):
        add(number, year)
    reg.push(url)
    assert tvec("pull", url, "News, 2018", "--registry", "other", "--json").json["objects"] == 3
    assert other.resolve("news, 2018").plan == reg.resolve("news, 2018").plan
    other.push(url)
    other.pull(url)
    assert state(other) == state(reg) == state(Registry(url))


def test_rollbacks_and_retirements_travel_and_a_stale_side_does_not_undo_them(add, reg, other, url):
    add(0, 2015)
    add(1, 2015)
    add(2, 2016)
    reg.push(url)
    other.pull(url)
    other.promote("news, 2015@1")
    other.retire("news, 2016")
    other.push(url)
    add(3, 2017)
    for _ in range(2):
        reg.push(url)
    reg.pull(url)
    other.pull(url)
    assert [v.status for v in reg.history()] == ["current", "kept", "retired", "current"]
    assert state(reg) == state(other) == state(Registry(url))


@pytest.mark.parametrize("side", ["ours", "theirs"])
def test_a_conflict_is_reported_and_settled(side, add, reg, other, url, tvec):
    versions = {"theirs": add(0, 2015, to=other), "ours": add(1, 2015)}
    other.push(url)
    assert "--ours" in tvec("push", url).error
    with pytest.raises(ConflictError, match="for 2015"):
        reg.pull(url)
    assert state(Registry(url)) == state(other)
    assert tvec("push", url, f"--{side}").code == 0
    for registry in (reg, other):
        registry.pull(url)
        assert [v.vector for v in registry.list()] == [versions[side].vector]
        assert len(registry.history()) == 2


def test_pushes_at_once_are_all_published(add, new_registry, url, tmp_path):
    barrier = processes.FORK.Barrier(4)
    for number in range(4):
        add(number, 2010 + number, to=new_registry(tmp_path / str(number)))

    def push(number):
        barrier.wait()
        Registry(tmp_path / str(number)).push(url)

    assert list(map(processes.exit_code, [processes.started(push, number) for number in range(4)])) == [0] * 4
    assert len(Registry(url).list()) == 4
    assert Registry(url).verify() == []


@pytest.mark.parametrize("command", ["push", "pull"])
def test_a_kill_at_any_step(command, add, reg, other, url, tmp_path):
    add(0, 2015)
    reg.push(url)
    other.pull(url)
    shutil.copytree(tmp_path / "mlruns", tmp_path / "old")
    add(1, 2015)
    add(2, 2016)
    reg.push(url)
    for step in itertools.count():
        folder = shutil.copytree(
            tmp_path / ("mlruns" if command == "push" else "other"), tmp_path / str(step) / "mlruns"
        )
        remote = f"{url}-{step}" if command == "push" else url
        if command == "push":
            Registry(shutil.copytree(tmp_path / "old", folder.with_name("old"))).push(remote)
        work = partial(getattr(Registry(folder), command), remote)
        changed = remote if command == "push" else folder
        if not processes.killed_at(step, work):
            break
        assert state(Registry(changed)) in (state(other), state(reg))
        assert Registry(changed).verify() == []
        work()
        assert state(Registry(changed)) == state(reg)
    assert step >= 5


@pytest.mark.parametrize(("command", "room"), [("push", 100), ("pull", 100), ("pull", 20_000), ("pull", 70_000)])
def test_a_full_disk(command, room, add, reg, url, tmp_path, new_registry):
    add(0, 2015)
    folder = shutil.copytree(tmp_path / "mlruns", tmp_path / "full") if command == "push" else tmp_path / "full"
    if command == "pull":
        reg.push(url)
        new_registry(folder)
    processes.fails_on_a_full_disk(room, lambda: getattr(Registry(folder), command)(url))
    assert state(Registry(folder)) in ([], state(reg))
    assert Registry(folder).verify() == []
    getattr(Registry(folder), command)(url)
    assert state(Registry(folder)) == state(Registry(url)) == state(reg)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:-1] + b"!"], ids=["truncated", "flipped"]
)
def test_damage_on_either_side_never_becomes_a_model_and_is_repaired(
    damage, add, reg, other, url, s3, finetunes, tmp_path
):
    version = add(0, 2015)
    reg.push(url)
    name = f"blobs/{reg._location.store.manifest(version.vector).blob.sha256}"
    local = tmp_path / "mlruns/store" / name
    damaged = damage(local.read_bytes())
    local.write_bytes(damaged)
    reg.pull(url)
    assert reg.verify() == []

    s3.put_object(Bucket="team", Key=f"{url.rpartition('/')[2]}/{name}", Body=damaged)
    assert [problem.object for problem in Registry(url).verify()] == [version.vector]
    for attempt in (lambda: Registry(url).resolve("news, 2015").model, lambda: other.pull(url)):
        with pytest.raises(RegistryError, match="damaged"):
            attempt()
    assert other.history() == []
    assert not ((tmp_path / "cache/store" / name).exists())
    reg.push(url, repair=True)
    tiny.assert_same_weights(Registry(url).resolve("news, 2015").model, tiny.load(finetunes[0]), tolerance=0)


@pytest.mark.parametrize("command", ["push", "pull"])
@pytest.mark.parametrize(
    ("bucket", "environment", "message"),
    [
        ("s3://absent/prefix", {}, "'absent' does not exist"),
        (None, {"AWS_SECRET_ACCESS_KEY": "wrong-secret"}, "refused the keys"),
        (None, {"AWS_ENDPOINT_URL": "http://127.0.0.1:1", "AWS_MAX_ATTEMPTS": "1"}, "cannot be reached"),
    ],
)
def test_a_remote_that_fails_gives_one_message_and_no_secret(
    command, bucket, environment, message, add, reg, url, tvec, tmp_path, monkeypatch
):
    add(0, 2015)
    reg.push(url)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    error = tvec(command, bucket or url).error
    assert message in error
    assert error.count("\n") == 1
    written = error.encode() + b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"-secret" not in written


@pytest.mark.filterwarnings("ignore:The vector used")
def test_evidence_travels(add, reg, other, url, tvec):
    add(0, 2012, kind="lm", input_tokens=4)
    add(1, 2014)
    tiny.write_jsonl(Path("data.jsonl"), tiny.corpus([2012, 2014], 300))
    recorded = tvec("backtest", "news", "--data", "data.jsonl", "--budget", "1", "--json").json["future"]["id"]
    reg.push(url)
    other.pull(url, "news, 2020")
    assert [r.resolve("news, 2020").plan.evidence.id for r in (other, Registry(url))] == [recorded] * 2


def test_a_fresh_clone_pulls_from_dvc_and_trains_nothing(bases, url, tmp_path):
    first = tmp_path / "first"
    clone = tmp_path / "clone"
    projects.write(first, projects.params(bases["gpt2"], lm={"periods": ["2012"]}), dvc=True)
    projects.dvc(first, "remote", "add", "--default", "team", url)
    projects.repro(first)
    projects.dvc(first, "push")
    git = ["git", "-C", first, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["add", "."], ["commit", "-m", "Train"], ["clone", first, clone]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    projects.dvc(clone, "pull")
    assert projects.repro(clone) == ["configure", "register"]
    assert state(Registry(clone / "mlruns")) == state(Registry(first / "mlruns")) != []


@pytest.mark.filterwarnings("ignore:The (newest )?vector used")
@pytest.mark.parametrize("release", ["108fb9e", "80364e2", "206c760"])
def test_a_bucket_that_a_release_pushed_resolves_and_is_pulled_whole(release, s3, url, reg, tmp_path):
    upload_release(release, s3, url, tmp_path)
    answers = surface.pinned(release, "answers")
    reg.pull(url)
    assert state(reg) == sorted((v["period"], v["vector"], v["status"]) for v in answers["history"])
    for where in (Registry(url), reg):
        for query, plan in answers["plans"].items():
            was_the_default = plan["method"] == "recent" and not plan["evidence"]
            found = where.resolve(query, method="recent" if was_the_default else None).plan
            assert surface.as_released(found.to_dict()) == plan
        assert where.verify() == []


def test_a_push_and_a_gc_clear_the_hashes_that_an_earlier_release_pushed(s3, url, tmp_path, monkeypatch):
    def leaks():
        bucket = Bucket(url)
        return [key for key in bucket.listing() if re.search(rb'"(packed|words)":[\["{]', bucket.read(key, 1 << 24))]

    def answers():
        return Registry(url).resolve("desk, 2021").predict(["w0 w1 w30", "w30"], min_accuracy=0.9)

    upload_release("80364e2", s3, url, tmp_path)
    monkeypatch.setattr(gc, "STALE_SECONDS", -60)
    before = answers()
    Registry(url).gc()
    assert len(leaks()) > 10
    Registry(tmp_path / "old/mlruns").push(url)
    Registry(url).gc()
    assert leaks() == []
    assert answers() == before


def test_two_machines_share_one_journal_through_a_prefix(reg, other, url, encoder, monkeypatch):
    monkeypatch.setenv("TVEC_ROWS", f"{url}-rows")
    pipelines.train(rows := tiny.topics(2020), task="desk", base=encoder, training=tiny.FAST)
    reg.push(url)
    other.pull(url)
    late = tiny.topics(2020, rows=24, seed=1)
    assert pipelines.update("desk", late[:12]).waiting == ["2020"]
    assert [period.action for period in pipelines.update("desk", late[12:], registry=other).periods] == ["retrain"]
    other.promote("desk, 2020@1", why="It mistakes farms.")
    other.push(url)
    reg.pull(url)
    assert [alert.kind for alert in pipelines.update("desk").alerts] == ["pinned"]
    assert "It mistakes farms." in str(pipelines.log("desk"))
    assert pipelines.resume("desk").promoted == ["2020"]
    assert len(tiny.kept_rows(reg)) == len(tiny.kept_rows(other)) == len(rows + late)
    assert list(Path().glob("*-rows")) == []


def test_two_machines_that_update_at_once_lose_no_row(shared, encoder, url, monkeypatch, tmp_path):
    monkeypatch.setenv("TVEC_ROWS", f"{url}-rows")
    task = f"t{url[-8:]}"
    pipelines.train(tiny.topics(2020), task=task, base=encoder, training=tiny.FAST)

    def night(seed):
        os.environ["TVEC_CACHE"] = str(tmp_path / f"machine-{seed}")
        pipelines.update(task, tiny.topics(2020, rows=30, seed=seed))

    assert list(map(processes.exit_code, [processes.started(night, seed) for seed in (1, 2)])) == [0, 0]
    assert [(batch.new, len(batch.versions)) for batch in pipelines.batches(task).batches] == [
        (240, 1),
        (30, 1),
        (30, 1),
    ]


def test_forget_deletes_the_old_versions_in_a_versioned_bucket(reg, encoder, s3, url, monkeypatch):
    s3.create_bucket(Bucket=(name := f"versioned-{url[-8:]}"))
    s3.put_bucket_versioning(Bucket=name, VersioningConfiguration={"Status": "Enabled"})
    monkeypatch.setenv("TVEC_ROWS", f"s3://{name}/rows")
    pipelines.train(rows := tiny.topics(2020), task="desk", base=encoder, training=tiny.FAST)
    pipelines.forget("desk", rows[:1])
    stored = [v for v in s3.list_object_versions(Bucket=name)["Versions"] if "/batches/" in v["Key"]]
    bodies = [s3.get_object(Bucket=name, Key=v["Key"], VersionId=v["VersionId"])["Body"].read() for v in stored]
    assert [len(pandas.read_parquet(io.BytesIO(body))) for body in bodies] == [len(rows) - 1]


def test_a_teammate_without_the_journal_is_stopped_and_told_the_ways_out(chain, other, url):
    chain.push(url)
    other.pull(url)
    with pytest.raises(ConflictError, match=r"Set TVEC_ROWS.*`tvec adopt side`"):
        pipelines.update("side", tiny.labelled([2016], seed=1), registry=other)
    pipelines.adopt("side", registry=other)
    assert pipelines.update("side", tiny.labelled([2016], seed=1), registry=other).promoted == ["2016"]
    other.push(url)
    chain.pull(url)
    with pytest.raises(ConflictError, match="or another"):
        pipelines.update("side", [])


def test_two_changes_of_labels_conflict_until_one_is_chosen(chain, other, url):
    chain.push(url)
    other.pull(url)
    pipelines.adopt("side", registry=other)
    pipelines.relabel("side", rename={"Left": "Port"})
    pipelines.relabel("side", rename={"Left": "Red"}, registry=other)
    chain.push(url)
    for exchange in (other.push, other.pull):
        with pytest.raises(ConflictError, match="changed the labels of side"):
            exchange(url)
    other.push(url, prefer="ours")
    for registry in (chain, other):
        registry.pull(url)
        assert registry.resolve("side, 2015").task.labels == ("Red", "Right")


def test_the_trial_of_a_sum_travels(reg, encoder, url, new_registry, tmp_path):
    pipelines.train(tiny.labelled([2012, 2014]), task="side", base=encoder, training=tiny.FAST)
    reg.push(url)
    other = new_registry(tmp_path / "other")
    other.pull(url, "side, 2013")
    assert other.resolve("side", 2013).plan == reg.resolve("side", 2013).plan
    assert other.resolve("side", 2013).plan.evidence


def test_a_teammates_gc_frees_only_their_own_copy_and_spares_what_has_an_alias(reg, encoder, other, url, client):
    for seed in range(6):
        training = tiny.FAST | {"seed": seed, "epochs": 1}
        pipelines.train(tiny.labelled([2019]), task="side", base=encoder, training=training, promote="always")
    client.set_registered_model_alias("default.side.bert", "audited", "1")
    reg.push(url)
    other.pull(url)
    other.gc()
    assert [version.absent for version in other.history()] == [None, "freed", None, None, None, None]
    assert other.push(url).versions == other.pull(url).objects == 0
    Registry(url).gc()
    reg.pull(url)
    assert [version.absent for version in reg.history()] == [None] * 6
    with pytest.raises(RegistryError, match=r"was freed.*`tvec pull"):
        other.promote("side, 2019@2")
    other.pull(url, f"side, 2019@{other.history()[1].vector[:12]}")
    assert other.promote("side, 2019@2").current
    assert other.verify() == []


def test_a_pulled_version_has_its_run(chain, other, url):
    def runs(registry):
        client = registry._location.catalog.client
        ids = [client.get_model_version(v.name, str(v.number)).run_id for v in registry.history()]
        curves = [{point.step: point.value for point in client.get_metric_history(run, "loss")} for run in ids]
        return [client.get_run(run).data for run in ids], curves

    chain.push(url)
    other.pull(url)
    for theirs, ours in zip(runs(chain)[0], runs(other)[0], strict=True):
        assert ours.params == theirs.params
        assert ours.metrics == pytest.approx(theirs.metrics)
    assert runs(other)[1] == [pytest.approx(curve) for curve in runs(chain)[1]]


def test_a_partial_pull_plans_as_the_team_does_and_says_which_weights_it_lacks(add, reg, other, url):
    for number, year in enumerate((2020, 2010, 2015)):
        add(number, year)
    reg.push(url)
    other.pull(url, "news, 2015")
    assert [(v.number, v.absent) for v in other.list()] == [(2, "not pulled"), (3, None), (1, "not pulled")]
    assert other.resolve("news, 2018").plan == reg.resolve("news, 2018").plan
    with pytest.raises(RegistryError, match="never pulled"):
        other.resolve("news, 2018").save("model")
    with pytest.raises(RegistryError, match="Pull those first"):
        other.push(f"{url}-new")
    assert other.verify() == []


@pytest.mark.parametrize("changed", ["here", "in the bucket"])
def test_what_an_earlier_release_had_not_yet_exchanged_merges_without_a_conflict(changed, s3, url, tmp_path):
    upload_release("206c760", s3, url, tmp_path)
    bucket = Bucket(url)
    pushed = Index.unseal(bucket.read("index.json", Index.limit), "", "")
    earlier = next(v for v in pushed.versions if v.status == "kept" and not v.origin.staged)
    rolled_back = Index(format=1, versions=pushed.with_versions([earlier.but(current=True)]).versions)
    shutil.rmtree(exchanges := tmp_path / "old/mlruns/store/remotes", ignore_errors=True)
    exchanges.mkdir()
    (exchanges / "bucket.json").write_bytes((rolled_back if changed == "here" else pushed).sealed())
    bucket.write("index.json", rolled_back.sealed())
    old = Registry(tmp_path / "old/mlruns")
    before = state(old)
    old.push(url)
    old.pull(url)
    assert state(old) == state(Registry(url))
    assert (state(old) == before) == (changed == "here")
    assert not list(exchanges.iterdir())
