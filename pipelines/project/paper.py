"""The datasets, settings and released models of Nylund, Gururangan and Smith (arXiv:2312.13401)."""

from pathlib import Path
from typing import Any, NamedTuple

from pipelines.project.yaml_files import to_yaml
from registry.data.file_names import SPLITS
from registry.errors import InputError, some
from registry.operations.add import Addition
from registry.values.names import key, suggestion
from registry.values.period import Period

OWNER = "KaiNylund"
_NEWS, _TWITTER = ([str(year) for year in years] for years in (range(2012, 2017), range(2015, 2021)))
_SCIENCE = [f"{year}-{year + 2}" for year in range(2006, 2019, 3)]
# The authors count months from zero, and have no data for August 2012 and June 2016.
_MONTHS = {f"{y}-{m + 1:02}": f"{y}-{m}" for y in _NEWS for m in range(12) if f"{y}-{m}" not in ("2012-7", "2016-5")}
_MONTHS_OF = {"lm-wmt": _MONTHS, "poli_aff": {f"{y}-{m + 1:02}": f"{y}-{m}" for y in _TWITTER for m in range(12)}}
# The classifiers answer with the number of their label. PoliAff's two are inferred, and AIC's are not known.
_LABELS = {"newscls": {"nytimes": "0", "washingtonpost": "1", "foxnews": "2"}, "poliaff": {"0": "0", "1": "1"}}
_PROMPTS = {"lm": "lm:", "summarization": "summarize: ", "classification": "lm:"}
_INPUT_TOKENS = {"newssum": 1024}
_LUU = "https://github.com/Temporal-Misalignment/time-waits-for-no-one"
_NEWSROOM = {
    "path": "data/newsroom.jsonl.gz",
    "obtain": "Request Newsroom at https://lil.nlp.cornell.edu/newsroom, and join its three files into this one.",
}


class Size(NamedTuple):
    """How the paper trains one size of T5."""

    tag: str
    method: str
    learning_rate: float


SIZES = {
    "small": Size("60M", "full", 8e-4),
    "large": Size("770M", "lora", 8e-4),
    "3b": Size("3b", "lora", 2e-4),
}


class Dataset(NamedTuple):
    """One of the paper's datasets, with the name of its released models."""

    task: str
    domain: str
    kind: str
    model: str
    periods: list[str]
    data: dict[str, Any]

    @property
    def spec(self) -> dict[str, Any]:
        """How the dataset's models are prompted."""
        inputs = _INPUT_TOKENS.get(self.task, 128)
        return {
            "kind": self.kind,
            "prompt": _PROMPTS[self.kind],
            "input_tokens": inputs,
            "target_tokens": 128,
        }


def _hub(name: str, pattern: str = "{period}_{split}") -> dict[str, Any]:
    return {"dataset": f"{OWNER}/{name}-splits", "pattern": pattern}


def _luu(folder: str, advice: str) -> dict[str, Any]:
    return {
        "path": f"data/{folder}",
        "pattern": "**/{period}.*{split}*",
        "obtain": f"Get its files from {_LUU}{advice}.",
    }


DATASETS = {
    "wmt": Dataset("lm", "news", "lm", "lm-wmt", _NEWS, _hub("WMT-year")),
    "newssum": Dataset("newssum", "news", "summarization", "news_sum", _NEWS, _NEWSROOM),
    "newscls": Dataset(
        "newscls",
        "news",
        "classification",
        "news_cls",
        _NEWS,
        _NEWSROOM | {"columns": {"label": "url"}, "label_pattern": r"\b(foxnews|nytimes|washingtonpost)\.com"},
    ),
    "twitter": Dataset("lm", "twitter", "lm", "lm-twitter", _TWITTER, _hub("twitter-year")),
    "poliaff": Dataset(
        "poliaff", "twitter", "classification", "poli_aff", _TWITTER, _luu("poliaff", ", and add each tweet's `text`")
    ),
    "arxiv": Dataset("lm", "science", "lm", "lm-arxiv", _SCIENCE, _hub("arxiv-year")),
    "aic": Dataset("aic", "science", "classification", "aic", _SCIENCE, _luu("aic", "")),
}
MONTHLY = DATASETS["wmt"]._replace(periods=list(_MONTHS), data=_hub("WMT-month", "{year}_{month0}_{split}"))


def params(size: str) -> dict[str, Any]:
    """The fields of the preset's `params.yaml`."""
    tasks = {}
    for entry, dataset in {**DATASETS, "wmt-monthly": MONTHLY}.items():
        experiments = ["misalignment", "similarity", "interpolation", "soups", "swaps", "layers"]
        if dataset.task != "lm":
            experiments.append("analogy")
        monthly = dataset is MONTHLY
        tasks[entry] = {
            "name": dataset.task,
            "domain": dataset.domain,
            **dataset.spec,
            **({"labels": _LABELS[entry]} if entry == "newscls" else {}),
            "periods": list(dataset.periods),
            "data": dict(dataset.data),
            "training": {"epochs": 1 if dataset.task == "lm" else 3},
            "variants": ["online" if monthly else "all-periods"],
            "experiments": ["misalignment", "seasonality", "similarity"] if monthly else experiments,
        }
    training = {
        "method": SIZES[size].method,
        "learning_rate": SIZES[size].learning_rate,
        "batch_size": 2,
        "accumulation": 8,
        "start": "base",
    }
    return {
        "base": {"model": f"google-t5/t5-{size}", "revision": None},
        "training": training | {"lora": {"rank": 8, "alpha": 32, "dropout": 0.1, "targets": ["q", "v"]}},
        "data": {"max_rows": dict.fromkeys(SPLITS), "repeats": "drop"},
        "promote": "always",
        "evaluation": {"budget": 324},
        "ray": {"cpus": 4, "gpus": 1},
        "tasks": tasks,
    }


def params_text(size: str) -> str:
    """The preset as a `params.yaml`."""
    sizes = "".join(f"#   t5-{n}: method {s.method}, learning_rate {s.learning_rate}\n" for n, s in SIZES.items())
    return f"# The paper's settings for each size of T5:\n{sizes}{to_yaml(params(size))}"


def released(
    task: str, domain: str | None, size: str, period: str | None, monthly: bool, mirror: str | None
) -> Addition:
    """The authors' models of one task. `mirror` is a folder that holds them under their own names."""
    found = [d for entry, d in DATASETS.items() if key(task) in (d.task, entry) and key(domain or d.domain) == d.domain]
    if not found:
        where = f" in the domain {domain!r}" if domain else ""
        raise InputError(f"The paper has no task {task!r}{where}. {suggestion(key(task), ['lm', *DATASETS])}")
    if len(found) > 1:
        raise InputError(f"The paper has an lm for each of {some(d.domain for d in found)}. Choose one with --domain.")
    dataset = found[0]
    years = {name: name for name in dataset.periods}
    months = _MONTHS_OF.get(dataset.model, {})
    times = months if monthly else years
    if period is not None:
        times = {name: time for name, time in (years | months).items() if name == Period.parse(period).name}
    if not times:
        raise InputError(f"The paper's {dataset.task} has no model for {period or 'months'}. It has {some(years, 6)}.")
    owner = OWNER if mirror is None else Path(mirror).resolve()
    return Addition(
        checkpoints={
            Period.parse(name): f"{owner}/t5-{SIZES[size].tag}-{dataset.model}-{time}" for name, time in times.items()
        },
        domain=dataset.domain,
        task=dataset.task,
        variant=None,
        base=f"google-t5/t5-{size}",
        spec=dataset.spec | {"labels": list(_LABELS.get(dataset.task, {}).values())},
        codec="raw",
        promote=True,
    )
