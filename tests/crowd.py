"""5,000 vectors in 50 series, written straight into MLflow's tables, since its client would take minutes."""

import statistics
import time

import sqlalchemy
from mlflow.store.model_registry.dbmodels import models

from registry.catalog.mlflow_tags import FORMAT_TAG, tags_of
from registry.values.documents import digest
from registry.values.version import Version


def fill(uri):
    rows = {
        table: []
        for table in (
            "RegisteredModel",
            "RegisteredModelTag",
            "ModelVersion",
            "ModelVersionTag",
            "RegisteredModelAlias",
        )
    }
    for series in range(50):
        name = f"crowd.task{series}.t5"
        rows["RegisteredModel"].append({"name": name, "creation_time": 1, "last_updated_time": 1})
        rows["RegisteredModelTag"].append({"name": name, "key": FORMAT_TAG, "value": "2"})
        for number in range(1, 101):
            period = f"{1900 + number}"
            own = {"name": name, "version": number}
            version = Version(
                domain="crowd", task=f"task{series}", base=digest(0), base_name="t5", period=period, vector=digest(own)
            )
            rows["ModelVersion"].append(own | {"last_updated_time": 1, "source": f"tvec://vectors/{version.vector}"})
            rows["ModelVersionTag"] += [own | {"key": key, "value": value} for key, value in tags_of(version).items()]
            rows["RegisteredModelAlias"].append(own | {"alias": period})
    with sqlalchemy.create_engine(uri).begin() as connection:
        for table, values in rows.items():
            connection.execute(sqlalchemy.insert(getattr(models, f"Sql{table}")), values)
        # A database that had grown to this size would know it. One that does not takes minutes to list it.
        connection.execute(sqlalchemy.text("ANALYZE"))


def planning_seconds(registry):
    """After checking that listing misses none."""
    assert len({(version.task, version.period) for version in registry.list(domain="crowd")}) == 5000
    costs = []
    for series in range(0, 50, 5):
        start = time.perf_counter()
        plan = registry.resolve(f"task{series}, 1950-03").plan
        costs.append(time.perf_counter() - start)
        assert plan.terms[0].vector == digest({"name": f"crowd.task{series}.t5", "version": 50})
    print(f"Planning takes {1000 * statistics.median(costs):.1f} ms.")
    return statistics.median(costs)
