"""Files that are in the store though retention has pruned them."""

import errno
import os
import re

import pytest

from trainrelay.checkpoint.protocol.history import read_history, verify_checkpoints
from trainrelay.cli import summary
from trainrelay.runs.cleanup import free_checkpoints
from trainrelay.runs.report import describe
from trainrelay.store.local_files import LocalFiles


def damage(run):
    return [how for each in verify_checkpoints(run) for how in each["damage"]]


@pytest.mark.parametrize("keep", [{}, {"last": 1, "every": 4}])
def test_a_pruned_manifest_that_a_late_upload_brings_back_is_not_live(start, run, keep):
    saved = start(**keep).save_all([1, 2, 0])
    late = {each.position.path: run.files.get(each.position.path) for each in saved[1:]}
    newer = start(**keep)
    newer.save_all([0, 9, 0, 0], first=4)
    newer.attempt.finish()
    kept = newer.steps

    for path, content in late.items():
        run.files.put(path, content)

    assert (newer.steps, damage(run)) == (kept, [])
    assert kept == ([2, 4, 5, 7] if keep else [5, 6, 7])
    last = start(**keep)
    last.attempt.finish()
    assert (last.steps, last.strays) == (kept, [])


def test_nor_is_one_that_was_pruned_after_the_last_save(project):
    run = project.train().run
    path = read_history(run).live[-2].position.path
    content = run.files.get(path)
    free_checkpoints(project.train("checkpoint.keep={last: 1, best: 0}"))
    assert run.files.get(path) is None

    run.files.put(path, content)

    assert damage(run) == []


@pytest.fixture(params=["denied", "silent"])
def refusals(request, monkeypatch):
    """The paths that the store was asked to delete, and did not."""
    asked, unlink = [], os.unlink

    def refuse(path, **options):
        if not re.search(r"attempt-\d+/[^.]", str(path)):
            return unlink(path, **options)
        asked.append(path)
        if request.param == "denied":
            raise PermissionError(errno.EACCES, "Permission denied")
        return None

    monkeypatch.setattr(os, "unlink", refuse)
    return asked


def test_training_goes_on_when_deletes_are_refused(start, run, refusals, caplog, monkeypatch):
    training = start()
    training.save_all([None] * 40)
    training.attempt.finish()

    assert (training.steps, damage(run), len(training.strays)) == ([39, 40], [], 76)
    cause, total = caplog.messages
    assert re.match("cannot delete .*(Permission denied|kept the file)", cause)
    assert total.startswith("could not free 76 unused files in checkpoints/attempt-0001: cannot")
    assert len(refusals) < 20

    reads, get = [], LocalFiles.get
    monkeypatch.setattr(LocalFiles, "get", lambda *given: reads.append(given) or get(*given))
    assert start().restored["model"]["step"].tolist() == [40, 1]
    assert len(reads) < 6


def test_a_finished_run_lists_what_was_not_freed_until_it_is(project, refusals, monkeypatch):
    context = project.train("checkpoint.drop_optimizer=true")
    live = read_history(context.run).live
    optimizer = {s.path(c.attempt) for c in live for s in c.shards if s.group == "optimizer"}

    free_checkpoints(context)

    report = describe(context.run)
    assert (report["status"], set(report["unfreed"])) == ("finished", optimizer)
    assert f"not freed    {len(optimizer)} unused files" in summary.format_run(report)
    monkeypatch.undo()
    free_checkpoints(context)
    assert describe(context.run)["unfreed"] == []
