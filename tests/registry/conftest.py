import itertools

import pytest

from tests import tiny


@pytest.fixture
def keep(reg, tmp_path):
    """Save a model or an adapter, unless it is a folder already, and add it for a new period."""
    years = itertools.count(2001)

    def keep(model, base, **options):
        year = next(years)
        folder = model
        if hasattr(model, "save_pretrained"):
            model.save_pretrained(folder := tmp_path / f"kept-{year}")
        return reg.add(folder, base=base, **{"task": "news", "period": year} | options)

    return keep


@pytest.fixture
def mix(reg):
    """Any weighted sum of versions, as a plan."""

    def mix(*weighted):
        first = weighted[0][1]
        terms = [{"vector": v.vector, "task": v.task, "period": v.period, "weight": float(w)} for w, v in weighted]
        names = {"domain": first.domain, "task": first.task, "period": "2000", "base": first.base}
        return reg.build({"format": 1, "method": "fitted", "terms": terms, **names})

    return mix


@pytest.fixture
def exported(tmp_path):
    """What plain transformers makes of a saved model."""
    numbers = itertools.count()
    return lambda found: tiny.load(found.save(tmp_path / f"out-{next(numbers)}"))
