"""A bucket that is silent, cut off or peculiar, and a cache that is read-only or full."""

import io
import socket
import sys
import threading
import time
from pathlib import Path

import botocore.client
import pytest
from botocore.exceptions import ClientError

import pipelines
from registry import Registry, RegistryError, RegistryWarning
from registry.store import objects
from registry.store.s3 import Bucket
from registry.values.manifest import Blob
from tests import processes, tiny

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("processes")]


@pytest.fixture
def pushed(add, reg, url):
    add(0, 2015)
    add(1, 2016)
    reg.push(url)
    Registry(url).resolve("news, 2015").save("warm")
    return url


@pytest.fixture
def service(monkeypatch):
    """Puts a function between boto3's callers and its writes."""

    def between(quirk, original=botocore.client.BaseClient._make_api_call):
        def call(client, operation, arguments):
            def send(**changes):
                return original(client, operation, arguments | changes)

            return quirk(send, arguments) if operation == "PutObject" else send()

        monkeypatch.setattr(botocore.client.BaseClient, "_make_api_call", call)

    return between


def refusal(status):
    return ClientError({"Error": {"Code": str(status)}, "ResponseMetadata": {"HTTPStatusCode": status}}, "PutObject")


@pytest.mark.timed
@pytest.mark.parametrize("answer", [b"", b'HTTP/1.1 200 OK\r\nETag: "a"\r\nContent-Length: 999\r\n\r\n{"format":'])
def test_a_silent_or_cut_off_service_gives_the_offline_answer_in_time(answer, pushed, monkeypatch, finetunes):
    def respond():
        connection, _ = listener.accept()
        with connection:
            connection.recv(9999)
            connection.sendall(answer) if answer else time.sleep(12)

    address = Bucket(pushed).address
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
        monkeypatch.setattr(Bucket, "address", address)
        threading.Thread(target=respond, daemon=True).start()
        start = time.monotonic()
        with pytest.warns(RegistryWarning, match="offline cache"):
            Registry(pushed).resolve("news, 2015").save("out")
        assert time.monotonic() - start < 10
    tiny.assert_same_weights(tiny.load(Path("out")), tiny.load(finetunes[0]), tolerance=0)


def test_a_read_only_cache_answers_with_what_it_has(pushed, monkeypatch):
    from registry.store import files

    def unused(folder, original=files._unused):  # Modes do not stop root, as whom tests may run.
        if "cache" in folder.parts:
            raise PermissionError(13, "Permission denied")
        return original(folder)

    monkeypatch.setattr(files, "_unused", unused)
    assert Registry(pushed).resolve("news, 2015").save("out").is_dir()
    with pytest.raises(RegistryError, match="Set TVEC_CACHE"):
        Registry(pushed).resolve("news, 2016").save("out")


def test_the_cache_drops_what_was_used_longest_ago(pushed, reg, monkeypatch, finetunes):
    def size():
        return sum(path.stat().st_size for path in Path("cache/store/blobs").iterdir())

    limit = size() + 100
    remote = Registry(pushed)
    monkeypatch.setenv("TVEC_CACHE_GB", str(limit / 1e9))
    for number in (1, 0, 1):
        tiny.assert_same_weights(remote.resolve("news", 2015 + number).model, tiny.load(finetunes[number]), tolerance=0)
        assert size() <= limit


def twice(send, arguments):
    send()
    return send()


def unquoted(send, arguments):
    if arguments.get("IfMatch", "").startswith('"'):
        raise refusal(412)
    return send(**({"IfMatch": f'"{arguments["IfMatch"]}"'} if "IfMatch" in arguments else {}))


def throttled(send, arguments, last={}):  # noqa: B006
    if time.monotonic() - last.get(arguments["Key"], 0) < 1:
        raise refusal(429)
    last[arguments["Key"]] = time.monotonic()
    return send()


@pytest.mark.parametrize("quirk", [twice, unquoted, throttled])
def test_push_and_gc_work_on_a_peculiar_service(quirk, pushed, reg, service):
    service(quirk)
    reg.retire("news, 2016")
    reg.push(pushed)
    assert len(Registry(pushed).gc().files) == 2
    assert Registry(pushed).gc().files == []
    assert Registry(pushed).verify() == []


def test_a_service_that_refuses_every_condition_is_named(pushed, reg, service):
    def never(send, arguments):
        raise refusal(412)

    service(never)
    reg.retire("news, 2016")
    with pytest.raises(RegistryError, match="keeps refusing a conditional write"):
        reg.push(pushed)


def test_a_gc_in_the_middle_of_a_push_takes_nothing_that_the_push_needs(pushed, reg, service):
    reg.retire("news, 2016")
    reg.push(pushed)
    version = reg.promote("news, 2016@2")
    collected = []

    def gc_first(send, arguments):
        if arguments["Key"].endswith("index.json") and not collected:
            collected.append("begun")
            collected.extend(Registry(pushed).gc().files)
        return send()

    service(gc_first)
    reg.push(pushed)
    assert objects.manifest_key(version.vector) in collected
    assert Registry(pushed).verify() == []


def test_a_service_that_ignores_conditions_is_found_out(add, reg, url, service):
    add(0, 2015)
    service(lambda send, arguments: [arguments.pop(name, None) for name in ("IfMatch", "IfNoneMatch")] and send())
    with pytest.raises(RegistryError, match="ignores conditional writes"):
        reg.push(url)


def test_labels_travel_and_a_pulled_version_is_known_by_its_very_rows(chain, url, new_registry):
    chain.push(url)
    (other := new_registry(Path("other"))).pull(url)
    pipelines.adopt("side", registry=other)
    assert pipelines.update("side", tiny.labelled(range(2012, 2016)), registry=other).periods == []
    pipelines.relabel("side", rename={"Left": "port"})
    chain.push(url)
    other.pull(url)
    assert (
        Registry(url).resolve("side, 2013").task.labels == other.resolve("side, 2013").task.labels == ("port", "Right")
    )
    assert pipelines.update("side", tiny.labelled(range(2012, 2016)), registry=other).periods == []
    assert pipelines.update("side", tiny.labelled([2016], seed=1), registry=other).promoted == ["2016"]


def blob_of(registry, version):
    return registry._location.store.manifest(version.vector).blob.sha256


@pytest.fixture
def faults(monkeypatch):
    """Puts a function between boto3's callers and every request."""

    def between(fault, original=botocore.client.BaseClient._make_api_call):
        def call(client, operation, arguments):
            return fault(operation, arguments.get("Key", ""), lambda: original(client, operation, arguments))

        monkeypatch.setattr(botocore.client.BaseClient, "_make_api_call", call)

    return between


def test_a_push_that_fails_beside_a_gc_leaves_the_old_state(pushed, reg, faults):
    reg.retire("news, 2016")
    reg.push(pushed)
    reg.promote("news, 2016@2")
    stages = []

    def gc_then_outage(operation, key, send):
        if stages == ["collecting", "down"]:
            raise refusal(503)
        if operation == "PutObject" and key.endswith("index.json") and not stages:
            stages.append("collecting")
            Registry(pushed).gc()
            stages.append("down")
        return send()

    faults(gc_then_outage)
    with pytest.raises(RegistryError, match="not working now"):
        reg.push(pushed)
    stages.append("up")
    assert [version.period for version in Registry(pushed).list()] == ["2015"]
    assert Registry(pushed).verify() == []


def test_a_copy_stops_at_its_first_error(reg, url, faults):
    store = reg._location.store
    blobs = [Blob(sha256=store.put_small_blob(b"%02d" % number), size=2) for number in range(60)]
    tried = []

    def expired(operation, key, send):
        tried.append(key)
        raise refusal(400)

    faults(expired)
    with pytest.raises(RegistryError, match="session token has expired"):
        objects.copy_blobs(store, Bucket(url), blobs, "")
    assert len(tried) <= 24


def test_a_pull_goes_on_if_a_teammate_collects_a_version_meanwhile(pushed, reg, new_registry, faults):
    gone = blob_of(reg, reg.retire("news, 2016"))
    stages = []

    def collect_first(operation, key, send):
        if operation == "GetObject" and gone in key and not stages:
            stages.append(reg.push)
            reg.push(pushed)
            Registry(pushed).gc()
        return send()

    faults(collect_first)
    (other := new_registry(Path("other"))).pull(pushed)
    assert [version.status for version in other.history()] == ["current", "retired"]


def test_an_index_that_is_corrupted_on_its_way_is_fetched_again(pushed, faults):
    spoilt = []

    def spoil_once(operation, key, send):
        response = send()
        if key.endswith("index.json") and not spoilt:
            spoilt.append(key)
            response["Body"] = io.BytesIO(response["Body"].read().replace(b"2015", b"2014"))
        return response

    faults(spoil_once)
    assert [version.period for version in Registry(pushed).list()] == ["2015", "2016"]
    assert spoilt


def test_a_dry_run_of_gc_writes_nothing(pushed, reg, service):
    reg.retire("news, 2016")
    reg.push(pushed)

    def read_only(send, arguments):
        raise refusal(403)

    service(read_only)
    assert len(Registry(pushed).gc(dry_run=True).files) == 2


def test_gc_ends_the_uploads_of_a_killed_push_and_no_others(pushed, s3):
    prefix = pushed.rpartition("/")[2]
    keys = [f"{prefix}/blobs/{'0' * 64}", f"{prefix}/theirs"]
    for key in keys:
        s3.create_multipart_upload(Bucket="team", Key=key)
    Registry(pushed).gc()
    assert [upload["Key"] for upload in s3.list_multipart_uploads(Bucket="team", Prefix=prefix)["Uploads"]] == keys[1:]


def test_a_fork_has_its_own_connections(pushed):
    bucket = Bucket(pushed)
    parents = bucket.client
    assert processes.exit_code(processes.started(lambda: sys.exit(bucket.client is parents))) == 0
    assert bucket.client is parents


def test_an_unchanged_index_is_downloaded_once(pushed, faults):
    downloads = []

    def count(operation, key, send):
        response = send()
        downloads.append(key.rpartition("/")[2])
        return response

    faults(count)
    Registry(pushed).export("news", "models")
    assert downloads.count("index.json") == 1
