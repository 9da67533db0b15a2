"""Reads what a plan needs. No query returns a run or a version that was freed before."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

from mlflow.utils import chunk_list

from trainrelay.checkpoint.protocol import freeing
from trainrelay.errors import UsageError
from trainrelay.recipe.sections.retention import RetentionConfig
from trainrelay.registry.alias import moved_aliases, read_moves
from trainrelay.registry.approval_requests import awaits_approval
from trainrelay.retention.plan import AliasHistory, FinishedRun, Inventory, OwnVersion, Place
from trainrelay.runs.freed import STARTS_FROM_TAG
from trainrelay.runs.versions_in_use import announced_moves
from trainrelay.store.base import FOLDERS_TAG, ID_TAG, RunInfo
from trainrelay.store.lookup import find_checkpoint_run
from trainrelay.store.mlflow.client import Connection, ignore_codes
from trainrelay.store.mlflow.registered_model import CHECKPOINT_TAG, RegisteredModel
from trainrelay.store.mlflow.runs import MlflowStore, all_pages
from trainrelay.store.status import read_status

FREED_TAG = "trainrelay.freed"
"""Set once a freed run's files are all gone, which takes it out of every later search."""
PRUNING_TAG = "trainrelay.pruning"
"""Set while a run has files of a version that may have left the registry already."""

_STATUS = "tags.`trainrelay.status`"
_PLACE = re.compile(r"([0-9a-f]{32})/(?:artifacts/)?((?:versions|exports|checkpoints)(?:/[^/]+)?)")
_COPY = re.compile(r"models:/+[^/@]+[/@].")
_IDS_IN_A_QUERY = 200


def read_inventory(
    store: MlflowStore, name: str, limits: RetentionConfig, with_scripts: bool, latest: str | None
) -> Inventory:
    """`with_scripts` also counts the runs that a `Checkpointer` made, which have no recipe."""
    # The order matters. A move shows itself in a version's tags, then the ledger, then the alias.
    registered = list_versions(store.connection)
    runs = [] if limits.runs is None else list(_finished_runs(store, name, with_scripts))
    versions = [] if limits.versions is None else list(_own_versions(store, name, registered))
    run_ids = {each.run_id for each in runs} | {each.place.run_id for each in versions}
    models = [RegisteredModel(store.connection, n) for n in {each.model for each in versions}]
    others = [each for each in registered if not _is_original(each)]
    return Inventory(
        runs=runs,
        versions=versions,
        aliases=[alias for model in models for alias in _aliases(model)],
        registered={(each.name, int(each.version)) for each in registered},
        copied=places_of(store.connection, others, run_ids),
        sources=set(_sources(store, latest)),
    )


def list_versions(connection: Connection) -> list[Any]:
    """MLflow's record of each version of each model. A copy may be in any of them."""
    with connection.to("list the versions") as client:
        return all_pages(client.search_model_versions, order_by=["name", "version_number"])


def places_of(connection: Connection, versions: Sequence[Any], runs: Collection[str]) -> set[Place]:
    """Where `versions` have their files, as far as those may be among the files of `runs`."""
    addresses = []
    for each in versions:
        if not _COPY.match(each.source or ""):
            addresses.append(each.source)
        elif not each.run_id or each.run_id in runs:
            gone = ignore_codes("RESOURCE_DOES_NOT_EXIST")
            with connection.to("find a version's files") as client, gone:
                addresses.append(client.get_model_version_download_uri(each.name, each.version))
    return set(filter(None, map(_place, addresses)))


def half_pruned_runs(store: MlflowStore, name: str) -> list[RunInfo]:
    return store.search_where(f"tags.`{PRUNING_TAG}` != ''", name)


def unfinished_runs(store: MlflowStore, name: str | None) -> list[RunInfo]:
    return store.search_where(f"{_STATUS} != 'finished'", name)


def _finished_runs(store: MlflowStore, name: str, with_scripts: bool) -> Iterator[FinishedRun]:
    for info in store.search_where(f"{_STATUS} = 'finished' AND tags.`{FREED_TAG}` IS NULL", name):
        if with_scripts or FOLDERS_TAG in info.tags:
            is_freed = freeing.is_freed(info.records)
            yield FinishedRun(info.run_id, info.tags.get(ID_TAG, ""), info.started, is_freed)


def _own_versions(store: MlflowStore, name: str, registered: Sequence[Any]) -> Iterator[OwnVersion]:
    originals = [each for each in registered if _is_original(each)]
    runs = {
        info.run_id: info
        for ids in chunk_list(sorted({each.run_id for each in originals}), _IDS_IN_A_QUERY)
        for info in store.search_where(f"attributes.run_id IN ({', '.join(map(repr, ids))})", name)
    }
    for each in originals:
        if (info := runs.get(each.run_id)) and (place := _place(each.source)):
            subject = freeing.version_subject(int(each.version), each.creation_timestamp)
            yield OwnVersion(
                model=each.name,
                number=int(each.version),
                place=place,
                subject=subject,
                run_has_finished=read_status(info).status == "finished",
                awaits_approval=awaits_approval(each.tags),
                has_stage=each.current_stage in ("Staging", "Production"),
                announced_moves=announced_moves(each.tags),
                is_freed=subject in freeing.freed(info.records),
            )


def _is_original(version: Any) -> bool:
    """Whether a run registered it. A copy has the same tags, and another kind of source."""
    place = _place(version.source)
    is_among_own = place and place.run_id == version.run_id and place.folder.startswith("versions/")
    return bool(is_among_own) and CHECKPOINT_TAG in version.tags


def _place(address: str | None) -> Place | None:
    found = _PLACE.findall(address or "")
    return Place(*found[-1]) if found else None


def _aliases(model: RegisteredModel) -> Iterator[AliasHistory]:
    entries, holders = model.entries(), model.aliases_and_tags()[0]
    for name in sorted(moved_aliases(entries) | holders.keys()):
        yield AliasHistory(model.name, name, holders.get(name), *read_moves(entries, name))


def _sources(store: MlflowStore, latest: str | None) -> Iterator[str]:
    """A run of any recipe may start from this one's, and the next night does as `latest` did."""
    runs = store.search(latest) if latest else []
    for tag in (STARTS_FROM_TAG, "warm_start.sha256"):  # The last release wrote only the second.
        runs += store.search_where(f"{_STATUS} != 'finished' AND tags.`{tag}` != ''")
    for info in runs:
        pinned = {key: info.tags.get(f"warm_start.{key}") for key in ("model", "version")}
        if pinned["version"]:
            yield f"models:/{pinned['model']}/{pinned['version']}"
        elif run_id := info.tags.get("warm_start.run_id"):
            yield f"run:{run_id}"
        elif (source := info.tags.get(STARTS_FROM_TAG, "")).startswith("run:"):
            with suppress(UsageError):  # that run will say what is wrong with it
                yield f"run:{find_checkpoint_run(store, source.removeprefix('run:'))[0].run_id}"
        else:
            yield source
