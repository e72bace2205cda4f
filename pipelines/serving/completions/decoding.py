"""Write many answers together, a token of each at a time. Requests for any dates join and leave as they come."""

from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from pipelines.serving.completions.generation import Generation
from pipelines.serving.completions.rows import DecodedRows, can_join
from pipelines.serving.predicting import Predictor
from registry.errors import InputError, not_finite
from registry.tasks.cutting import batches
from registry.tasks.model import TaskModel, inferring
from registry.weights.merge.layout import Merge
from registry.weights.tensor import NUMPY

MOST_ROWS = 32


@dataclass
class _Group:
    """Generations that share their passes, in the order of their rows."""

    generations: list[Generation]
    rows: DecodedRows


class Decoder:
    """The answers under way. One thread calls `step`, and any may add to `waiting`."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self.waiting = deque[Generation]()
        self._active: dict[Generation, Merge] = {}
        self._groups: list[_Group] = []
        self._family = ""
        self._most_rows = MOST_ROWS

    @property
    def is_busy(self) -> bool:
        """Whether there is an answer to write."""
        return bool(self.waiting or self._active)

    def step(self) -> None:
        """Write one more token of each answer. The model is held for one pass at a time, so other routes get turns."""
        try:
            with inferring():
                for group in self._groups:
                    with self._holding(group.generations) as model:
                        model.runner.select(range(len(group.generations)))
                        group.rows.step(model.runner, [own.written[-1] for own in group.generations])
                self._start(self._admitted())
                self._groups = [group for group in self._groups if self._advance(group)]
        except Exception as error:  # Whatever the cause, no client may be left waiting.
            self._recover(error)
        if not self.is_busy:
            self._most_rows = MOST_ROWS

    def _holding(self, generations: Sequence[Generation]) -> AbstractContextManager[TaskModel]:
        return self._predictor.holding([self._active[generation] for generation in generations])

    def _admitted(self) -> list[Generation]:
        """The waiting requests that can start, in order. One that needs other dense weights waits for those running."""
        admitted = []
        while self.waiting and len(self._active) < self._most_rows:
            generation = self.waiting.popleft()
            if generation.cancelled:
                continue
            try:
                merge, family = self._predictor.laid_out(generation.plan)
                if self._active and family != self._family:
                    self.waiting.appendleft(generation)
                    break
                with self._predictor.holding([merge]) as model:
                    generation.prepare(model)
            except Exception as error:  # A bad request fails alone.
                self._fail([generation], error)
                continue
            self._family = family
            self._active[generation] = merge
            admitted.append(generation)
        return admitted

    def _start(self, generations: Sequence[Generation]) -> None:
        """Read the prompts, in passes of like length."""
        if not generations:
            return
        with self._holding(generations) as model:
            joins = can_join(model.runner)
            tokens = model.runner.tokens_per_pass if joins else 0
        for numbers in batches([len(own.source) + len(own.written) for own in generations], tokens):
            new = [generations[number] for number in numbers]
            with self._holding(new) as model:
                model.runner.select(range(len(new)))
                rows = DecodedRows(model.runner, [own.source for own in new], [own.written for own in new])
            if joins and self._groups:
                self._groups[0].rows.join(rows)
                self._groups[0].generations += new
            else:
                self._groups.append(_Group(new, rows))

    def _advance(self, group: _Group) -> bool:
        """Draw each row's token, and drop the rows that have ended. Returns whether any is left."""
        rows = list(zip(group.generations, group.rows.logits, strict=True))
        are_finite = group.rows.logits.amax(1).isfinite()
        drawn = torch.stack([generation.drawn(logits) for generation, logits in rows])
        for (generation, logits), token in zip(rows, drawn.where(are_finite, -1).tolist(), strict=True):
            if token >= 0:
                generation.write(token, logits)
            else:
                generation.has_ended = True
                self._fail([generation], not_finite(NUMPY[self._active[generation].dtype].name))
        kept = list(range(len(rows)))
        for number in reversed(range(len(rows))):
            if rows[number][0].has_ended:
                del self._active[rows[number][0]]
                kept[number] = kept[-1]  # The other rows keep their places, and so their stacks in the mixer.
                kept.pop()
        if 0 < len(kept) < len(rows):
            group.generations = [group.generations[number] for number in kept]
            group.rows.keep(kept)
        return bool(kept)

    def _recover(self, error: Exception) -> None:
        """After running out of memory, fewer rows go on from what they have written. Any other error ends them all."""
        active = [generation for generation in self._active if not generation.has_ended]
        self._active = {}
        self._groups = []
        if isinstance(error, torch.OutOfMemoryError):
            if len(active) > 1:
                self._most_rows = len(active) // 2
                self.waiting.extendleft(reversed(active))
                return
            error = InputError("The answer does not fit the device's memory. Shorten the prompt, or lower max_tokens.")
        self._fail(active, error)

    def _fail(self, generations: Sequence[Generation], error: Exception) -> None:
        self._predictor.note_failure(error)
        for generation in generations:
            generation.emit(error)
