"""Deletes the files that a run's records have given up. It can be repeated at any point."""

from collections.abc import Collection

from trainrelay.artifact.model_artifact import ModelArtifact
from trainrelay.artifact.schema import REPORT
from trainrelay.checkpoint.io_threads import THREADS, in_threads
from trainrelay.checkpoint.protocol import freeing
from trainrelay.checkpoint.protocol.deletion import Deleter, describe_unused
from trainrelay.retention.plan import RUN_FOLDERS, VERSIONS, Place, obsolete_files
from trainrelay.runs.exports import is_local, recorded_exports
from trainrelay.store.base import DeleteRefused, Run, RunInfo

_PROBE = "freed/probe"


def check_deletes_work(run: Run) -> None:
    """Nothing may be given up in a store that would keep its files all the same."""
    run.files.put(_PROBE, b"")
    (deleter := Deleter(run.files, warns=False)).delete([_PROBE])
    if deleter.refusal:
        raise DeleteRefused(
            f"nothing was freed, since the store does not delete: {deleter.refusal}"
        )


def find_obsolete(
    run: Run,
    info: RunInfo,
    registered: Collection[Place],
    with_run: bool = False,
    with_folders: Collection[str] = (),
) -> dict[str, int]:
    """The files to delete, with their sizes. The last two arguments are for a dry run."""
    is_freed = with_run or freeing.is_freed(info.records)
    folders = {each.folder for each in freeing.freed_versions(info.records).values()}
    sizes = _sizes(run, (*RUN_FOLDERS, VERSIONS) if is_freed else (VERSIONS,))
    paths = obsolete_files(
        sizes,
        run_is_freed=is_freed,
        freed_folders={*folders, *with_folders},
        registered_folders={each.folder for each in registered if each.run_id == run.run_id},
        exported=() if is_freed else _exported_among_versions(run, info),
    )
    return {path: sizes[path] for path in paths}


def delete(run: Run, paths: Collection[str]) -> None:
    """Raises if any is still there. S3 reports a denied delete as done, so this lists them."""
    # Reports go first, since one says that its folder is whole. An emptied folder goes with its
    # last file, so the deepest come next.
    ordered = sorted(paths, key=lambda path: -path.count("/"))
    reports = [path for path in ordered if path.split("/")[2:] == [REPORT]]
    for path in reports:
        run.files.delete(path)
    others = [path for path in ordered if path not in reports]
    in_threads(run.files.delete, others, 1 if is_local(run) else THREADS)
    if left := _sizes(run, {path.partition("/")[0] for path in paths}).keys() & paths:
        raise DeleteRefused(f"the store kept {describe_unused(left)}")


def _sizes(run: Run, folders: Collection[str]) -> dict[str, int]:
    return {path: size for folder in folders for path, size in run.files.sizes(folder).items()}


def _exported_among_versions(run: Run, info: RunInfo) -> set[str]:
    artifacts = (ModelArtifact.find(run.files, each.folder) for each in recorded_exports(info))
    return {each.path_of(name) for each in artifacts if each for name in each.digests}
