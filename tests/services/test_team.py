"""The team of the pure tests, with real registries and a real bucket."""

import botocore.client
import pytest

from registry import Registry
from registry.errors import ResolveError
from registry.store.s3 import Bucket
from tests.team import BUCKET, PEOPLE, InterruptError, Team

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("processes"), pytest.mark.filterwarnings("ignore")]


class OnS3(Team):
    finetunes = 4

    def __init__(self, seed, url, registries, add, monkeypatch):
        super().__init__(seed)
        self.url = url
        self.registry = registries | {BUCKET: Registry(url)}
        self._add_finetune = add
        self.monkeypatch = monkeypatch

    def versions(self, who):
        return self.registry[who].history() if who != BUCKET or self.read_index() else []

    def has_weights(self, who, version):
        return not self.registry[who]._location.origin.problems([version.base, version.vector])

    def plans(self, who):
        try:
            return [self.registry[who].resolve("news", period).plan.terms for period in ("2015-12", "2030")]
        except ResolveError:
            return None

    def add(self, who, period, finetune, promote):
        return self._add_finetune(finetune, period, to=self.registry[who], promote=promote).vector

    def promote(self, who, version):
        self.registry[who].promote(f"news, {version.period}@{version.vector}")

    def retire(self, who, version):
        self.registry[who].retire(f"news, {version.period}@{version.vector}")

    def alias(self, who, name, version):
        self.registry[who]._location.catalog.client.set_registered_model_alias(version.name, name, str(version.number))

    def gc(self, who):
        self.registry[who].gc()

    def push(self, who, prefer, fault):
        def call(client, operation, arguments, original=botocore.client.BaseClient._make_api_call):
            is_last = fault and operation == "PutObject" and arguments["Key"].endswith("index.json")
            response = None if is_last and fault == "killed" else original(client, operation, arguments)
            if is_last:
                raise InterruptError
            return response

        if self.versions(who):
            with self.monkeypatch.context() as patched:
                patched.setattr(botocore.client.BaseClient, "_make_api_call", call)
                self.registry[who].push(self.url, prefer=prefer)

    def pull(self, who, prefer, period):
        self.registry[who].pull(self.url, period and f"news, {period}", prefer=prefer)

    def read_index(self):
        return Bucket(self.url).read("index.json", 1 << 20)

    def write_index(self, data):
        Bucket(self.url).write("index.json", data)


@pytest.mark.parametrize("seed", range(2))
def test_no_choice_and_no_guarded_weights_are_lost(seed, url, new_registry, tmp_path, add, monkeypatch):
    OnS3(seed, url, {who: new_registry(tmp_path / who) for who in PEOPLE}, add, monkeypatch).play(30)
