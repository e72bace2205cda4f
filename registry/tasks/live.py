"""One loaded model for any sums of vectors. LoRA terms stay unmerged, and the others are summed in place."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from registry.tasks.loading import tokenizer_of
from registry.tasks.model import TaskModel
from registry.values.documents import digest
from registry.values.manifest import TaskSpec
from registry.weights.merge.apply import switch
from registry.weights.merge.cautions import check_files, check_rounding
from registry.weights.merge.heads import output_tensors
from registry.weights.merge.layout import Merge, Part
from registry.weights.merge.linear import use_the_quicker_products
from registry.weights.merge.load import load
from registry.weights.merge.mixing import Mixer
from registry.weights.merge.probing import layers_by_row
from registry.weights.merge.resident import Resident


class _Split(NamedTuple):
    """A merge, divided between the model's weights and its mixer."""

    in_place: Merge
    unmerged: set[str]
    """The tensors whose LoRA updates are left to the mixer."""
    family: str


class LiveModel:
    """A model that is switched from sum to sum. Not for two threads at once."""

    def __init__(self, device: torch.device, resident: Resident | None = None) -> None:
        self._device = device
        self._resident = resident
        self._layers_by_row: dict[str, set[str]] = {}
        self._splits = WeakKeyDictionary[Merge, _Split]()
        self._tokenizer: Any = None
        self.tokenizer_id = ""
        """A hash that is equal for models whose tokenizers are the same."""
        self._mixer: Mixer | None = None
        self.unload()

    def unload(self) -> None:
        """Let go of the model. The resident tensors stay."""
        self._remove_mixer()
        self._architecture = ""
        self._network: Any = None
        self._held: tuple[str, TaskSpec | None, TaskModel] | None = None

    def family(self, merge: Merge) -> str:
        """A hash that is equal for sums whose rows can share a pass, since they differ only in unmerged terms."""
        return self._split(merge).family

    def holds(self, merge: Merge) -> bool:
        """Whether a sum can be switched to without reading any of what it has in place."""
        return bool(self._held and self._held[:2] == (self.family(merge), None))

    def unmerged_in(self, merge: Merge) -> set[str]:
        """The tensors whose LoRA updates stay unmerged."""
        return self._split(merge).unmerged

    def switch_to(self, merges: Sequence[Merge], spec: TaskSpec | None = None) -> TaskModel:
        """The model for one sum, or for a sum of one family for each text. `spec` stands in for a missing task."""
        unmerged = set[str]().union(*map(self.unmerged_in, set(merges)))
        return self.mixing(merges[0], unmerged, [merge.parts for merge in merges], spec)

    def merged(self, merge: Merge) -> TaskModel:
        """The model with a whole sum in its weights, which spares each pass the work of mixing."""
        if self._mixer:
            self._mixer.select([()])
        model = self._holding(_Split(merge, set(), _family(merge)), None)
        model.runner.select = lambda _: None
        return model

    def mixing(
        self, merge: Merge, unmerged: set[str], rows: Sequence[Sequence[Part]], spec: TaskSpec | None = None
    ) -> TaskModel:
        """The model of a merge's family, which adds each text's own parts to some tensors, or one entry's to all.

        The parts take effect when the model's runner selects a pass's rows.
        """
        model = self._holding(self._split(merge), spec)
        known = set(self._mixer.weights if self._mixer else ())
        if not (self._mixer and known >= unmerged):
            self._remove_mixer()
            self._mixer = Mixer(self._network, merge.lead.manifest, sorted(known | unmerged))
        mixer = self._mixer
        model.runner.select = lambda numbers: mixer.select([rows[n] for n in numbers] if len(rows) > 1 else rows)
        return model

    def _remove_mixer(self) -> None:
        if self._mixer:
            self._mixer.select([()])
        self._mixer = None

    def _split(self, merge: Merge) -> _Split:
        if merge not in self._splits:
            check_files(merge)
            updated = {name for name, total in merge.tensors.items() if total.updates} - {*merge.ties.values()}
            architecture = _architecture(merge)
            if updated and architecture not in self._layers_by_row:
                self._load(merge.without_updates(updated))
                self._layers_by_row[architecture] = layers_by_row(self._network)
            unmerged = updated and updated & self._layers_by_row[architecture]
            in_place = merge.without_updates(unmerged)
            self._splits[merge] = _Split(in_place, unmerged, _family(in_place))
        return self._splits[merge]

    def _holding(self, split: _Split, spec: TaskSpec | None) -> TaskModel:
        if self._held and self._held[:2] == (split.family, spec):
            return self._held[2]
        merge = split.in_place
        self._load(merge)
        self._held = None
        switch(self._network, merge, self._resident.unshare if self._resident else lambda _: None)
        if self.tokenizer_id != (files := _files(merge)):
            self._tokenizer = tokenizer_of(merge.lead.model)
            self.tokenizer_id = files
        self._held = (split.family, spec, TaskModel.of(self._network, self._tokenizer, merge.task or spec))
        return self._held[2]

    def _load(self, merge: Merge) -> None:
        """Load a model anew only if the one in hand cannot hold the sum, as for more tokens."""
        if self._architecture != (architecture := _architecture(merge)):
            self.unload()
            check_rounding(merge)
            self._network = load(merge, self._device, resident=self._resident).requires_grad_(False)
            use_the_quicker_products(self._network)
            self._architecture = architecture


def _architecture(merge: Merge) -> str:
    outputs = output_tensors(merge.lead.manifest)  # A head is resized in place.
    layout = {name: (total.dtype, total.shape[name in outputs :]) for name, total in merge.tensors.items()}
    return digest([merge.lead.manifest.base, layout, merge.lead.manifest.settings | {"id2label": None}])


def _files(merge: Merge) -> str:
    return digest({name: file.meaning for name, file in merge.lead.manifest.files.items() if name != "config.json"})


def _family(in_place: Merge) -> str:
    recipes = {name: total.recipe for name, total in in_place.tensors.items()}
    task = in_place.task and in_place.task.model_dump()
    return digest([recipes, in_place.lead.manifest.settings, in_place.labels, task, _files(in_place)])
