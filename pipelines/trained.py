"""A project's finetunes as vectors, read where they lie. This needs no registry."""

from collections.abc import Iterable
from functools import cached_property

from pipelines.project import Project
from pipelines.training.jobs import read_run
from registry.importing import base_name_of
from registry.vector import Version
from registry.weights.ingest import Draft, draft_base, draft_vector


class Trained:
    def __init__(self, project: Project) -> None:
        self.project = project
        self._drafts: dict[str, Draft] = {}
        self._versions: dict[tuple[str, str], list[Version]] = {}

    @cached_property
    def base(self) -> Draft:
        draft = draft_base(self.project.base)
        return self._drafts.setdefault(draft.manifest.id, draft)

    def open(self, object_id: str) -> Draft:
        return self._drafts[object_id]

    def prefetch(self, object_ids: Iterable[str]) -> None:
        """They are all at hand."""

    def series(self, entry: str) -> list[Version]:
        """The vectors of the periods in `params.yaml`. A period that was removed there leaves its folder behind."""
        found = (version for period in self.project.task(entry).periods for version in self.of(entry, period))
        return sorted(found, key=lambda version: version.span)

    def of(self, entry: str, name: str) -> list[Version]:
        """What the finetune for a period or a variant made."""
        if (entry, name) not in self._versions:
            task, folder = self.project.task(entry), self.project.vectors(entry) / name
            versions = []
            for period, checkpoint in read_run(folder).checkpoints.items():
                with draft_vector(folder / checkpoint, self.base, self.project.spec(entry)) as draft:
                    self._drafts[draft.manifest.id] = draft
                versions.append(
                    Version(
                        domain=task.domain,
                        task=task.name,
                        variant=name if name in task.variants else None,
                        base=self.base.manifest.id,
                        base_name=base_name_of(self.project.params.base.model),
                        period=period,
                        vector=draft.manifest.id,
                    )
                )
            self._versions[entry, name] = sorted(versions, key=lambda version: version.span)
        return self._versions[entry, name]
