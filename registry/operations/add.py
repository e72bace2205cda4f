"""Add finetunes: find their base and task settings, store them, and register them all at once."""

import glob
import re
from collections.abc import Generator, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import ValidationError
from tqdm import tqdm

from registry.catalog.location import Location
from registry.errors import DamagedError, InputError, WeightsError, some, warn
from registry.operations.register import Newcomer, register
from registry.planning.query import Query, names_base
from registry.planning.selection import one_version, split_version
from registry.store.files import read_json
from registry.tasks import KINDS, kind, kind_name
from registry.tasks.prompted import AS_THE_TOKENIZER_SAYS
from registry.values.documents import first_problem
from registry.values.index import Index
from registry.values.labels import same_label
from registry.values.lineage import Lineage
from registry.values.manifest import TaskSpec
from registry.values.names import LM, slug
from registry.values.period import Period
from registry.values.timeline import Timeline
from registry.values.version import Version, now
from registry.weights.codecs import codec
from registry.weights.ingest.adapter import named_base
from registry.weights.ingest.checkpoint import chat_template_in, is_adapter, load_files, locate
from registry.weights.ingest.doubts import doubt_about
from registry.weights.ingest.draft import Draft, draft_base, draft_vector
from registry.weights.merge.agreement import disagreement, same_task
from registry.weights.merge.export import write_base
from registry.weights.reader import ObjectReader


@dataclass(frozen=True)
class Addition:
    """Checkpoints for the periods of one series."""

    checkpoints: Mapping[Period, str]
    domain: str
    task: str
    variant: str | None
    base: str | None
    spec: Mapping[str, Any]
    """The fields of the task's settings that were given."""
    codec: str
    promote: bool
    parent: str | None = None
    """What each was finetuned from, if that is said: `base`, `previous`, or a period or version of the series."""
    ignore_unknown_options: bool = False


def add(location: Location, addition: Addition) -> list[Version]:
    """Read the checkpoints, and register all of them or none."""
    codec(addition.codec)
    with closing(_drafted(location, addition)) as drafted:
        return register(location, drafted, addition.codec)


def _drafted(location: Location, addition: Addition) -> Generator[Newcomer, None, None]:
    """Read each checkpoint in turn, so that only one that PEFT had to merge lies on the disk at a time."""
    with ExitStack() as stack:
        bases = _Bases(location, addition, stack)
        checkpoints = addition.checkpoints
        index = location.catalog.read().index
        added: list[Version] = []
        for period, checkpoint in tqdm(checkpoints.items(), "Adding", disable=len(checkpoints) < 2 or None):
            folder = locate(checkpoint)
            base, base_name = bases.of(folder)
            version = Version(
                domain=addition.domain,
                task=addition.task,
                variant=addition.variant,
                base=base.manifest.id,
                base_name=base_name,
                period=period.name,
                vector=base.manifest.id,
                created=now(),
                lineage={"checkpoint": checkpoint}
                | ({"base_model": addition.base} if "/" in (addition.base or "") else {}),
            )
            parent = _parent(addition, version, index.with_versions(added)) if addition.parent else None
            spec = _task_spec(location, version, addition.spec, folder, base)
            # Only the user can say that a head which does not say so itself gives several labels.
            problem_type = kind(spec.kind).problem_type if spec and kind(spec.kind).answers_with_lists else None
            vector = draft_vector(folder, base, spec, addition.ignore_unknown_options, problem_type)
            _name_base(vector, addition.base)
            version = version.but(vector=vector.manifest.id)
            notes: dict[str, Any] = {"parent": parent.vector} if parent else {}
            notes |= {"from_base": True} if addition.parent and not parent else {}
            if doubt := doubt_about(vector, folder):
                notes["staged"] = doubt
                warn(f"{checkpoint} is staged, not promoted. {doubt} To use it anyway, run `{version.promotion()}`.")
            _compare_with_neighbour(location, index.with_versions(added), version, vector)
            added.append(version.but(current=True))
            yield Newcomer(version, vector, addition.promote and "staged" not in notes, Lineage.model_validate(notes))


def _name_base(vector: Draft, given: str | None) -> None:
    """An exported adapter names the base that was given, not the path on the machine that trained it."""
    origin = vector.manifest.adapter
    is_folder = bool(given) and Path(str(given)).expanduser().is_dir()
    if origin and given and given != origin.base_model and (is_folder or "/" in given):
        name = str(Path(given).expanduser().resolve()) if is_folder else given
        named = origin.model_copy(update={"base_model": name, "revision": None})
        vector.manifest = vector.manifest.model_copy(update={"adapter": named})


def _compare_with_neighbour(location: Location, index: Index, version: Version, vector: Draft) -> None:
    """A difference in the task's settings has had its own warning."""
    others = Timeline(other for other in index.current(version.series) if other.period != version.period)
    with suppress(DamagedError):
        if other := others.closest(version.span):
            theirs = location.store.manifest(other.vector)
            if problem := disagreement(theirs.model_copy(update={"task": vector.manifest.task}), vector.manifest):
                warn(f"{other.period} and {version.period} cannot be mixed: {problem} No plan will use both.")


def _parent(addition: Addition, version: Version, index: Index) -> Version | None:
    """The version that a checkpoint was finetuned from. The first of a chain has none."""
    named = str(addition.parent)
    if named.lower() == "base":
        return None
    if named.lower() == "previous":
        return index.current(version.series).preceding(version.span)
    own = Index(versions=tuple(index.series.get(version.series, ())))
    period, number = split_version(named, None)
    return one_version(own, Query.of(task=version.task, period=period, variant=version.variant), number)


def expand(pattern: str) -> dict[Period, str]:
    """The folders that fit a pattern such as `runs/poliaff-{period}`."""
    before, *rest = str(Path(pattern).expanduser()).split("{period}")
    shape = re.escape(before) + "(?P<period>[^/]+)" + "(?P=period)".join(map(re.escape, rest))
    found: dict[Period, str] = {}
    for path in sorted(glob.glob("*".join(map(glob.escape, [before, *rest])))):  # noqa: PTH207
        if not (match := re.fullmatch(shape, path)) or not Path(path).is_dir():
            continue
        try:
            period = Period.parse(match["period"])
        except InputError:
            warn(f"{path} is left out, since {match['period']!r} is not a period.")
            continue
        if found.setdefault(period, path) != path:
            raise InputError(f"Both {found[period]} and {path} are for {period}. Add them one at a time.")
    if not found:
        raise InputError(f"No folder fits the pattern {pattern!r}. For hub models, add each period by name.")
    return dict(sorted(found.items()))


def base_name_of(source: str) -> str:
    """The last part of a hub name or a path. In the hub's cache, that would be a revision."""
    path = Path(source).expanduser()
    if cached := re.search(r"models--(?:[^/]+--)?([^/]+)/snapshots/", source):
        return slug(cached[1])
    return slug((path.resolve() if path.name in ("", "..") else path).name)


def _has_head(folder: Path) -> bool:
    if is_adapter(folder):
        return read_json(folder / "adapter_config.json").get("task_type") == "SEQ_CLS"
    return (path := folder / "config.json").is_file() and "SequenceClassification" in str(
        read_json(path).get("architectures")
    )


def _task_spec(
    location: Location, version: Version, given: Mapping[str, Any], folder: Path, base: Draft
) -> TaskSpec | None:
    """What was given, completed from the series."""
    kept = [v for v in location.catalog.read().index.series.get(version.series, ()) if not v.retired]
    inherited = None
    for sibling in sorted(kept, key=lambda v: (v.current, v.created), reverse=True):
        with suppress(DamagedError):  # Adding again is how a damaged vector is repaired.
            inherited = location.store.manifest(sibling.vector).task
            break
    fields = dict(given)
    if "kind" in fields:
        fields["kind"] = kind_name(fields["kind"])
    if inherited and fields.get("kind", inherited.kind) == inherited.kind:
        fields = dict(inherited) | fields
    if "labels" in fields or version.task == LM:
        fields.setdefault("kind", "classification" if "labels" in fields else LM)
    has_head = _has_head(folder)
    files = load_files(folder, base.source.files)
    has_template = not has_head and chat_template_in(files) and not base.source.config.get("is_encoder_decoder")
    if has_template and not (fields or kept):
        fields["kind"] = "chat"
    if not fields:
        return None
    if "kind" not in fields:
        raise InputError(f"A prompt needs a kind of task. Give --kind with one of: {some(KINDS)}.")
    task_kind = kind(fields["kind"])
    fields = dict({"input_tokens": AS_THE_TOKENIZER_SAYS} if has_head else task_kind.imported) | fields
    fields.setdefault("chat_template", bool(has_template) and task_kind.uses_template(fields.get("prompt", "")))
    typed = fields.get("labels", ())
    labels = tuple(str(label).strip() for label in (typed.split(",") if isinstance(typed, str) else typed))
    task_kind.check_labels(labels)
    try:
        spec = TaskSpec.model_validate(fields | {"labels": labels})
    except ValidationError as error:
        raise InputError(f"The task's settings are not valid: {first_problem(error)}") from None
    unrelated = inherited and inherited.labels and not {*map(same_label, labels)} & {*map(same_label, inherited.labels)}
    if (unrelated or not same_task(spec, inherited)) and (
        others := [v.period for v in kept if v.current and v.period != version.period]
    ):
        warn(
            f"The kind, prompt or labels differ from those for {some(others)}. Until they agree, they cannot be mixed."
        )
    return spec


class _Bases:
    """Reads each base once, from a folder, the hub or the registry itself."""

    def __init__(self, location: Location, addition: Addition, stack: ExitStack) -> None:
        self.location = location
        self.addition = addition
        self.stack = stack
        self.drafts: dict[object, tuple[Draft, str]] = {}

    def of(self, checkpoint: Path) -> tuple[Draft, str]:
        wanted: tuple[str | None, str | None] = (self.addition.base, None)
        if self.addition.base is None and is_adapter(checkpoint):
            wanted = named_base(checkpoint)
        if wanted not in self.drafts:
            folder, name = self._find(checkpoint, *wanted)
            self.drafts[wanted] = (draft_base(folder), name)
        return self.drafts[wanted]

    def _find(self, checkpoint: Path, name: str | None, revision: str | None) -> tuple[Path, str]:
        versions = [v for v in self.location.catalog.read().index.versions if not v.retired]
        if name is None:
            versions = [v for v in versions if (v.domain, v.task) == (self.addition.domain, self.addition.task)]
        elif self.addition.base and "/" not in name and not Path(name).is_dir():
            versions = [v for v in versions if names_base(name, v.base_name, v.base)]
        else:
            versions = []
        known = {v.base: v.base_name for v in versions}
        if len(known) == 1:
            (base_id, base_name) = known.popitem()
            folder = Path(self.stack.enter_context(TemporaryDirectory()))
            write_base(ObjectReader(self.location.store).open(base_id), folder)
            return folder, base_name
        if name is None:
            several = f" This task has several: {some(known.values())}." if known else ""
            raise InputError(f"{checkpoint} does not say which model it was finetuned from. Give --base.{several}")
        try:
            return locate(name, revision), base_name_of(name)
        except WeightsError as error:
            if self.addition.base:
                raise
            raise WeightsError(f"{checkpoint} names a base that cannot be had, so give --base. {error}") from None
