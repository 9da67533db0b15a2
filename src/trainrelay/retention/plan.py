"""What to free, as pure functions. docs/storage.md lists what is always kept."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trainrelay.artifact.schema import REPORT
from trainrelay.recipe.sections.retention import RetentionConfig
from trainrelay.registry.alias import Move, former_holders

ROLLBACK_TARGETS = 3
RUN_FOLDERS = ("checkpoints", "exports")
"""What a freed run loses."""
VERSIONS = "versions"


class Place(NamedTuple):
    """A folder among a run's files, two levels down, such as versions/step-00000021-ab12."""

    run_id: str
    folder: str


@dataclass(frozen=True)
class FinishedRun:
    run_id: str
    id: str
    started: float
    is_freed: bool = False
    """A `prune` has decided so, and did not get to remove all of its files."""


@dataclass(frozen=True)
class OwnVersion:
    """A version that one of the recipe's runs has registered."""

    model: str
    number: int
    place: Place
    subject: str = ""
    run_has_finished: bool = True
    awaits_approval: bool = False
    has_stage: bool = False
    announced_moves: Mapping[str, int] = field(default_factory=dict, compare=False)
    is_freed: bool = False
    """A `prune` has decided so, and did not get to take it out of the registry."""


@dataclass(frozen=True)
class AliasHistory:
    model: str
    name: str
    holder: int | None
    moves: Sequence[Move] = ()
    done: bool = True
    """Whether the last move has been carried out."""


@dataclass(frozen=True)
class Inventory:
    """What a store holds of one recipe, and who uses it."""

    runs: Sequence[FinishedRun] = ()
    versions: Sequence[OwnVersion] = ()
    aliases: Sequence[AliasHistory] = ()
    registered: Collection[tuple[str, int]] = ()
    """The model and number of every version, other recipes' and other tools' too."""
    copied: Collection[Place] = ()
    """The folders that copies and other tools' versions point to."""
    sources: Collection[str] = ()
    """What unfinished runs start from: run:RUN_ID, or models:/NAME/VERSION."""


@dataclass
class Plan:
    runs: list[FinishedRun] = field(default_factory=list)
    versions: list[OwnVersion] = field(default_factory=list)
    kept: dict[FinishedRun | OwnVersion, str] = field(default_factory=dict)
    """What is past a limit and stays all the same, with the reason."""


def make_plan(inventory: Inventory, limits: RetentionConfig, latest: str | None = None) -> Plan:
    """`latest` is a run that has just finished. It counts as the newest, whenever it began."""
    plan = Plan()
    for run in _runs_past(inventory.runs, limits.runs, latest):
        if not run.is_freed and (reason := next(_reasons_for_run(run, inventory), None)):
            plan.kept[run] = reason
        else:
            plan.runs.append(run)
    past = _versions_past(inventory.versions, limits.versions)
    needed = dict(_needed_by_aliases(inventory)) if past else {}
    for version in past:
        if reason := next(_reasons_for_version(version, inventory, needed), None):
            plan.kept[version] = reason
        else:
            plan.versions.append(version)
    return plan


def obsolete_files(
    paths: Collection[str],
    *,
    run_is_freed: bool,
    freed_folders: Collection[str],
    registered_folders: Collection[str],
    exported: Collection[str],
) -> list[str]:
    """Those of a run's `paths` that nothing needs. `exported` are the files of its exports."""

    def is_obsolete(path: str) -> bool:
        folder = "/".join(parts := path.split("/")[:2])
        if folder in registered_folders:
            return False
        if folder in freed_folders:
            return run_is_freed or path not in exported
        # A whole version that no `prune` has freed stays: another registry may know of it.
        is_partial = parts[0] == VERSIONS and f"{folder}/{REPORT}" not in paths
        return run_is_freed and (parts[0] in RUN_FOLDERS or is_partial)

    return sorted(filter(is_obsolete, paths))


def _runs_past(
    runs: Sequence[FinishedRun], limit: int | None, latest: str | None
) -> list[FinishedRun]:
    whole = [each for each in runs if not each.is_freed]
    whole.sort(key=lambda each: (each.run_id == latest, each.started, each.run_id), reverse=True)
    return [each for each in runs if each.is_freed] + ([] if limit is None else whole[limit:][::-1])


def _versions_past(versions: Sequence[OwnVersion], limit: int | None) -> list[OwnVersion]:
    past = [each for each in versions if each.is_freed]
    for model in () if limit is None else {each.model for each in versions}:
        whole = [each for each in versions if each.model == model and not each.is_freed]
        past += sorted(whole, key=lambda each: -each.number)[limit:]
    return sorted(past, key=lambda each: (each.model, each.number))


def _reasons_for_run(run: FinishedRun, inventory: Inventory) -> Iterator[str]:
    if f"run:{run.run_id}" in inventory.sources:
        yield "an unfinished run starts from it"
    for run_id, folder in inventory.copied:
        if run_id == run.run_id and folder.partition("/")[0] in RUN_FOLDERS:
            yield f"a registered version points to its {folder}"


def _reasons_for_version(
    version: OwnVersion, inventory: Inventory, needed: Mapping[tuple[str, int], str]
) -> Iterator[str]:
    aliases = {each.name: each for each in inventory.aliases if each.model == version.model}
    yield from (f"it is the {a.name}" for a in aliases.values() if a.holder == version.number)
    if version.place in inventory.copied:
        yield "it has been copied"
    if version.has_stage:
        yield "it is in a stage"
    if version.is_freed:
        return  # The reasons above are made by hand, in MLflow. The others can no longer arise.
    if reason := needed.get((version.model, version.number)):
        yield reason
    if version.awaits_approval:
        yield "it awaits approval"
    if not version.run_has_finished:
        yield "its run has not finished"
    if f"models:/{version.model}/{version.number}" in inventory.sources:
        yield "an unfinished run starts from it"
    for name, number in version.announced_moves.items():
        if name not in aliases or len(aliases[name].moves) < number:
            yield f"it is about to become the {name}"


def _needed_by_aliases(inventory: Inventory) -> Iterable[tuple[tuple[str, int], str]]:
    for alias in inventory.aliases:
        # Until a move is done, the alias may be at either of its ends.
        ends = [] if alias.done else [alias.moves[-1].before, alias.moves[-1].to]
        for number in filter(None, ends):
            yield (alias.model, number), f"the alias {alias.name} is being moved"
        former = dict.fromkeys(former_holders(alias.moves, alias.holder))
        present = [n for n in former if (alias.model, n) in inventory.registered and n not in ends]
        for number in present[:ROLLBACK_TARGETS]:
            yield (alias.model, number), f"a rollback of {alias.name} can go back to it"
