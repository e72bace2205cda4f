"""mergekit's TIES, DARE and SLERP beside our weighted sums, on the same vectors of the quality benchmark."""

import json
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import mergekit, shared
from benchmarks.quality import FOLDER, SCOPES, SEEDS, spread, study_for, trainer_for
from pipelines.evidence.cases import INTERPOLATE, RECENT, Case, cases_of
from pipelines.scoring.series import Terms, alone
from pipelines.training.trainer import Trainer
from registry.resolved import Resolved
from registry.values.display import table
from registry.weights.ingest.draft import draft_vector

_SERIES = "cve-minilm"
_DENSITIES = {"ties": (0.5, 0.8), "dare_linear": (0.5, 0.9), "slerp": (1,)}
_MERGE_ALL = """
import json, sys
from mergekit.config import MergeConfiguration
from mergekit.merge import MergeOptions, run_merge
for out, recipe in json.load(sys.stdin).items():
    run_merge(MergeConfiguration.model_validate(recipe), out, MergeOptions(quiet=True, random_seed=0))
"""


def peers(work: Path) -> Iterator[str]:
    """Macro F1 on hidden periods, for one seed. A peer gets its best density, by that period's validation labels."""
    runs = {f"peers-{seed}": partial(_measure, seed, work / str(seed)) for seed in SEEDS[_SERIES][:1]}
    seeds = list(shared(FOLDER, runs).values())
    rows = [
        [method, *(spread([np.mean(seed[scope][method]) for seed in seeds]) for scope in SCOPES)]
        for method in seeds[0]["gap"]
    ]
    yield from table([_SERIES, *SCOPES], rows).splitlines()


def _measure(seed: int, work: Path) -> dict[str, Any]:
    trainer = trainer_for(_SERIES, seed)
    study = study_for(trainer)
    cases = [
        (scope, case, case.plans[option])
        for scope, option in zip(SCOPES, (INTERPOLATE, RECENT), strict=True)
        for case in cases_of(study, scope, lambda: trainer)
        if option in case.plans
    ]
    recipes = {
        str(work / f"{number}-{method}-{density}"): _recipe(case, terms, method, density, work)
        for number, (_, case, terms) in enumerate(cases)
        for method, densities in _DENSITIES.items()
        for density in densities
    }
    subprocess.run([mergekit("python"), "-c", _MERGE_ALL], input=json.dumps(recipes), text=True, check=True)
    scores: dict[str, Any] = {scope: defaultdict(list) for scope in SCOPES}
    for number, (scope, case, terms) in enumerate(cases):
        scores[scope]["weighted sum"].append(float(case.test(terms)[0]))
        for method, densities in _DENSITIES.items():
            merged = [_as_terms(trainer, case, work / f"{number}-{method}-{density}") for density in densities]
            best = int(np.argmax(study.scores((each, case.validation) for each in merged))) if merged[1:] else 0
            scores[scope][method].append(float(case.test(merged[best])[0]))
    return scores


def _recipe(case: Case, terms: Terms, method: str, density: float, work: Path) -> dict[str, Any]:
    """The same vectors at the same weights. SLERP takes two, so it gets the largest."""

    def exported(number: int, weight: float) -> str:
        term = terms[number].model_copy(update={"weight": weight})
        if not (folder := work / (term.vector if weight else "base")).exists():
            Resolved(case.study.plan([term]), case.study.scorer.objects).save(folder)
        return str(folder)

    if method == "slerp":
        models = [{"model": exported(number, 1.0)} for number in (0, 1)]
        share = terms[1].weight / (terms[0].weight + terms[1].weight)
        return {"merge_method": method, "base_model": models[0]["model"], "models": models, "parameters": {"t": share}}
    weighted = [
        {"model": exported(number, 1.0), "parameters": {"weight": term.weight, "density": density}}
        for number, term in enumerate(terms)
    ]
    return {"merge_method": method, "base_model": exported(0, 0.0), "models": weighted}


def _as_terms(trainer: Trainer, case: Case, folder: Path) -> Terms:
    draft = trainer.drafts.keep(draft_vector(folder, trainer.base, trainer.spec))
    return alone(case.hidden.but(vector=draft.manifest.id))
