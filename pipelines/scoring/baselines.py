"""What a user could make without us, from scikit-learn: TF-IDF, the frozen base, or both, with a linear model."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors.numpy import load_file, save_file

from pipelines.data.samples import Sample
from pipelines.scoring.series import SeriesScorer, Terms, alone
from pipelines.training.head_rows import MOST_PERIODS
from registry.store.files import new_file
from registry.tasks.base import Row
from registry.tasks.labelled import Labelled, tally
from registry.tasks.model import inferring
from registry.tasks.readability import WORD
from registry.values.documents import digest
from registry.weights.merge.heads import output_tensors
from registry.weights.tensor import Array

if TYPE_CHECKING:
    import torch

    from registry.tasks.runner import Batch, Runner

TFIDF = "TF-IDF with a linear SVM"
FROZEN = "the frozen base with a linear head"
COMBINED = "one SVM on both"
BASELINES = (TFIDF, FROZEN, COMBINED)
MOST_ROWS = 20_000
_STRENGTHS = (3, 30)
"""The inverse penalties that the frozen base's head tries."""


class Baselines:
    """Fits linear models to a classifier's rows. Features and results are cached beside the classifier's scores."""

    def __init__(self, study: SeriesScorer) -> None:
        assert isinstance(study.kind, Labelled)
        self.study = study
        self.kind = study.kind

    def counts(self, train: Sequence[Sample], test: Sample, most_frozen: int | None = None) -> dict[str, Array]:
        """Each baseline's tally on the test rows, unless there is too little to fit. `train` has the best rows first.

        With `most_frozen`, the base reads only so many rows, and the model on both kinds of features is left out.
        """
        rows = [row for sample in train for row in sample.rows]
        if len({row["label"] for row in rows}) < 2:
            return {}
        few = closest(train, most_frozen) if most_frozen else train

        def tfidf() -> Array:
            return self._tally(rows, test, _svm_answers, *_word_features(rows, test.rows))

        def frozen() -> Array:
            features = np.concatenate(list(map(self._features, few)))
            few_rows = [row for sample in few for row in sample.rows]
            return self._tally(few_rows, test, _frozen_answers, features, self._features(test))

        def combined() -> Array:
            from scipy.sparse import hstack

            dense = (np.concatenate(list(map(self._features, train))), self._features(test))
            both = (hstack(pair, "csr") for pair in zip(_word_features(rows, test.rows), dense, strict=True))
            return self._tally(rows, test, _svm_answers, *both)

        found = {
            TFIDF: self._kept([TFIDF, [sample.id for sample in train], test.id], tfidf),
            FROZEN: self._kept([FROZEN, [sample.id for sample in few], test.id], frozen),
        }
        if not most_frozen:
            found[COMBINED] = self._kept([COMBINED, [sample.id for sample in train], test.id], combined)
        return found

    def _tally(
        self, rows: Sequence[Row], test: Sample, answers: Callable[..., Array], known: Any, unknown: Any
    ) -> Array:
        labels = self.kind.columns([], rows)
        truth = self.kind.truth(labels, rows)
        single = bool((truth.sum(1) == 1).all())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of labels with few rows, and of fits that stop short.
            said = answers(known, truth.argmax(1) if single else truth, unknown)
        return tally(
            self.kind.truth(labels, test.rows), np.eye(len(labels))[said] if single else said.reshape(len(said), -1)
        )

    def _features(self, sample: Sample) -> Array:
        """The mean of each text's tokens, as the base sees them, at length 1."""

        def measured() -> Array:
            from registry.tasks.encoded import Encoded

            with self.study.model(self._frozen) as model, inferring():
                sources = model.runner.sources(
                    model.spec.prompt, [row["text"] for row in sample.rows], model.most_tokens
                )
                return Encoded.of(sources).outputs(model.runner, partial(_mean_states, model.runner))

        return self._kept(["features", sample.texts().id], measured)

    @cached_property
    def _frozen(self) -> Terms:
        """The base, in the form of the series' models. Of a vector it has only what it lacks itself, as a head."""
        (term,) = alone(self.study.vectors[0])
        vector = self.study.scorer.objects.open(term.vector)
        own = (n for n, w in vector.manifest.weights.items() if not (b := vector.base_tensor(n)) or b.shape != w.shape)
        return (term.model_copy(update={"only": tuple(sorted({*own, *output_tensors(vector.manifest)}))}),)

    def _kept(self, key: list[object], measure: Callable[[], Array]) -> Array:
        study = self.study
        reading = study.spec.model_dump(exclude={"labels"})
        path = study.scorer.file(digest([*key, study.vectors[0].base, reading, study.types]))
        if not path.exists():
            with new_file(path) as temporary:
                save_file({"values": np.ascontiguousarray(measure())}, temporary)
        return load_file(path)["values"]


def _mean_states(runner: "Runner", batch: "Batch") -> "torch.Tensor":
    from torch.nn.functional import normalize

    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    if runner.is_decoder:  # Not every decoder has its body as `base_model`.
        with runner.head_only_at():
            states = runner.model(**inputs, output_hidden_states=True, use_cache=False).hidden_states[-1]
    else:
        states = (runner.model.get_encoder() if runner.seq2seq else runner.model.base_model)(**inputs)[0]
    return normalize((states.float() * batch["attention_mask"][..., None]).sum(1))


def closest(samples: Iterable[Sample], most: int = MOST_ROWS) -> list[Sample]:
    """The first of some periods' samples, up to a number of rows in all."""
    taken = []
    for sample in islice(samples, MOST_PERIODS):
        if most > 0 and sample.rows:
            taken.append(sample if len(sample.rows) <= most else Sample(sample.rows[:most]))
        most -= len(sample.rows)
    return taken


def _word_features(train: Sequence[Row], test: Sequence[Row]) -> tuple[Any, Any]:
    """The TF-IDF of words and pairs of words, for the rows to fit and for those to answer."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    texts = [row["text"] for row in train]
    vectorizer = TfidfVectorizer(token_pattern=WORD.pattern, ngram_range=(1, 2), min_df=2, sublinear_tf=True)
    try:
        known = vectorizer.fit_transform(texts)
    except ValueError:  # No word occurs twice.
        vectorizer = TfidfVectorizer(analyzer="char", ngram_range=(1, 3), sublinear_tf=True)
        known = vectorizer.fit_transform(texts)
    return known, vectorizer.transform([row["text"] for row in test])


def _svm_answers(features: Any, truth: Array, unknown: Any) -> Array:
    from sklearn.svm import LinearSVC

    model = LinearSVC(C=0.5, class_weight="balanced", random_state=0)
    return np.asarray(_fitted(model, features, truth).predict(unknown))


def _frozen_answers(features: Array, truth: Array, unknown: Array) -> Array:
    """The answers of a logistic regression, whose penalty is chosen on a fifth of the rows."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import f1_score

    def fitted(strength: float, rows: Array | slice) -> Any:
        return _fitted(
            LogisticRegression(C=strength, class_weight="balanced", max_iter=200), features[rows], truth[rows]
        )

    held = np.arange(len(truth)) % 5 == 4

    def held_out_score(strength: float) -> float:
        return float(f1_score(truth[held], fitted(strength, ~held).predict(features[held]), average="macro"))

    can_choose = held.any() and len(np.unique(truth[~held], axis=0)) > 1
    best = max(_STRENGTHS, key=held_out_score) if can_choose else _STRENGTHS[0]
    return np.asarray(fitted(best, slice(None)).predict(unknown))


def _fitted(model: Any, features: Any, truth: Array) -> Any:
    from sklearn.multiclass import OneVsRestClassifier

    return (model if truth.ndim == 1 else OneVsRestClassifier(model)).fit(features, truth)
