"""Exports of real runs, in child processes. TorchScript, where any format will do: it is quick."""

import itertools
import json
import shutil
from contextlib import suppress

import pytest
import torch

from tests.harness.tiny import Net
from trainrelay import torch_compat
from trainrelay.artifact.model_artifact import ModelArtifact
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.checkpoint.restore import read_weights
from trainrelay.errors import Outage, Refused, TrainrelayError, UsageError
from trainrelay.export import launch, storage
from trainrelay.export.metadata import digests
from trainrelay.runs import exports, lifecycle
from trainrelay.store.local_files import LocalFiles

QUICK = "export.formats=[torchscript]"
FAULTS = """\
import resource
from pathlib import Path

import torch


class Noise(torch.nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


def noisy(model):
    return torch.nn.Sequential(model, Noise()) if Path("noisy").exists() else model


def cramped(model):
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))
"""


def export_chosen(context, again=False):
    return [
        launch.export(context, checkpoint, format, again)[0]
        for checkpoint in launch.chosen_checkpoints(context)
        for format in context.recipe.export.formats
    ]


def reopened(project, *overrides):
    return lifecycle.reopen(project.store, "one", overrides)


def test_checkpoints_are_chosen_by_name_or_step_and_a_missing_one_is_an_error(project):
    context = project.train("export.checkpoints=[3]", "monitor={metric: loss, mode: max}")
    live = [each.step for each in read_history(context.run).live]

    def steps(choices):
        return [
            each.step
            for each in launch.chosen_checkpoints(
                reopened(project, f"export.checkpoints={choices}")
            )
        ]

    assert steps("best") == [7]
    assert steps("[latest, 3, best, 21]") == [3, 7, 21]
    assert steps("every") == live
    with pytest.raises(UsageError, match="no checkpoint at step 4; it has: 3, 7,"):
        steps("[best, 4]")


def test_a_run_without_checkpoints_has_nothing_to_export(project):
    with pytest.raises(UsageError, match="no checkpoint yet"):
        launch.chosen_checkpoints(project.open("export.checkpoints=every"))


def test_the_stored_file_computes_with_the_checkpoints_weights(project):
    context = project.train(QUICK, "export.checkpoints=[3, latest]", "train.ema=0.5")

    for checkpoint, made in zip(
        launch.chosen_checkpoints(context), export_chosen(context), strict=True
    ):
        model, x = Net().eval(), torch.randn(7, 6)
        model.load_state_dict(read_weights(context.run.files, checkpoint))
        file = context.run.files.local(f"{made.folder}/{made.file}")
        torch.testing.assert_close(torch_compat.jit_load(file)(x), model(x))
        metadata = json.loads(file.with_name("metadata.json").read_text())
        assert (metadata["run_id"], metadata["step"]) == (context.run.run_id, checkpoint.step)
        assert metadata["checkpoint_sha256"] == checkpoint.sha256
        assert ModelArtifact.open(context.run.files, made.folder).report["notes"] == []
    assert [each.step for each in exports.recorded_exports(context.run.info())] == [3, 21]


def test_an_export_is_made_again_only_if_damaged_or_asked_for_or_its_settings_change(project):
    context = project.train(QUICK)
    [made] = export_chosen(context)
    file = context.run.files.local(f"{made.folder}/{made.file}")

    def remade(context, again=False):
        before = ModelArtifact.open(context.run.files, made.folder).report
        [now] = export_chosen(context, again)
        return now != made or ModelArtifact.open(context.run.files, now.folder).report != before

    assert not remade(reopened(project, "export.output=out", "export.checkpoints=[best, best]"))
    assert remade(context, again=True)
    file.write_bytes(file.read_bytes()[:-1])
    assert len(list(launch.verify_exports(context.run))) == 1
    assert remade(context)
    assert list(launch.verify_exports(context.run)) == []
    assert remade(reopened(project, "export.max_rows=5"))
    assert file.exists()


def test_output_gets_copies_under_the_name_template(project):
    output = "export.output={folder: out, name: '{name}/{format}-{step:04d}-{run}'}"
    context = project.train(QUICK, output, "export.checkpoints=latest")
    [made] = export_chosen(context)
    folder = project.folder / f"out/tiny/torchscript-0021-{context.run.run_id}"
    assert sorted(file.name for file in folder.iterdir()) == ["metadata.json", "model.pt"]
    assert (folder / "model.pt").read_bytes() == context.run.files.get(f"{made.folder}/model.pt")


def test_formats_that_share_an_output_folder_each_keep_their_metadata(project):
    export_chosen(project.train(QUICK, "export.output=out", "export.checkpoints=latest"))
    export_chosen(reopened(project, "export.formats=[pt2, torchscript]"))
    described = {
        file.name: json.loads(file.read_text())["file"]
        for file in project.folder.glob("out/tiny-step21-*/*.json")
    }
    assert described == {"metadata.json": "model.pt", "metadata.pt2.json": "model.pt2"}


def test_an_output_that_cannot_be_written_loses_no_export(project):
    context = project.train(QUICK, "export.output=out")
    project.write("out", "a file that came during the training")
    with pytest.raises(UsageError, match=r"export\.output: cannot write to"):
        export_chosen(context)
    assert any(path.endswith("model.pt") for path in context.run.files.list("exports"))


def stored_names(context):
    return sorted(path.rpartition("/")[2] for path in context.run.files.list("exports"))


def test_a_refusal_leaves_a_report_and_no_file(project):
    project.write("faults.py", FAULTS)
    context = project.train(QUICK, "export.output=out", "export.prepare.target=faults:noisy")
    project.write("noisy", "")
    [made] = export_chosen(context)
    assert (made.passed, made.file, exports.recorded_exports(context.run.info())) == (
        False,
        None,
        [made],
    )
    assert stored_names(context) == ["report.json", "report.md"]
    assert not (project.folder / "out").exists()
    with pytest.raises(
        Refused, match=r"first diverges at faults.py:\d+, in the result of randn_like"
    ) as refusal:
        launch.require_passed(context, [made])
    assert refusal.value.exports == [made]
    (project.folder / "noisy").unlink()
    assert export_chosen(context) == exports.recorded_exports(context.run.info())
    assert stored_names(context) == ["metadata.json", "model.pt", "report.json", "report.md"]


def test_the_good_export_outlasts_a_refusal_and_a_full_disk(project):
    project.write("faults.py", FAULTS)
    context = project.train(QUICK, "export.prepare.target=faults:noisy")
    [good] = export_chosen(context)
    file = context.run.files.local(f"{good.folder}/{good.file}")
    content = file.read_bytes()

    project.write("noisy", "")
    for overrides in [(), ("export.max_rows=9",)]:
        assert not export_chosen(reopened(project, *overrides), again=True)[0].passed
    for formats in (QUICK, "export.formats=[pt2]", "export.formats=[onnx]"):
        cramped = reopened(project, formats, "export.prepare.target=faults:cramped")
        with pytest.raises(TrainrelayError, match="cannot write to the temporary folder"):
            export_chosen(cramped, again=True)
    assert (exports.recorded_exports(context.run.info()), file.read_bytes()) == ([good], content)
    assert list(launch.verify_exports(context.run)) == []
    shutil.rmtree(file.parent)
    assert list(launch.verify_exports(context.run)) == [f"{good.folder}/report.json is missing"]


def test_a_store_that_fails_at_any_write_still_has_a_whole_export(project, tmp_path, monkeypatch):
    context = project.train(QUICK)
    [made] = export_chosen(context)
    run, put = project.run(), LocalFiles.put
    report = ModelArtifact.open(run.files, made.folder).report
    (source := tmp_path / "new").mkdir()
    for writes in itertools.count():
        for name in report["files"]:
            (source / name).write_text(str(writes))
        report["files"] = digests(source)
        left = iter(range(writes))

        def failing(*arguments, left=left):
            if next(left, None) is None:
                raise Outage("No space left on device")
            put(*arguments)

        monkeypatch.setattr(LocalFiles, "put", failing)
        with suppress(Outage):
            assert storage.store(run, made.checkpoint, report, source, made.folder) == made
            break
        [listed] = exports.recorded_exports(run.info())
        assert ModelArtifact.open(run.files, listed.folder).report["passed"]
        assert list(launch.verify_exports(run)) == []
    assert writes > 4
    assert stored_names(context) == ["metadata.json", "model.pt", "report.json", "report.md"]
    assert run.files.get(f"{made.folder}/model.pt") == str(writes).encode()


def contents(folder):
    files = [file for file in folder.rglob("*") if file.is_file()]
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def test_output_never_replaces_another_runs_files_or_the_users(project):
    output = "export.output={folder: out, name: served}"
    export_chosen(project.train(QUICK, output))
    first = contents(project.folder / "out/served")
    second = project.train(QUICK, output, "seed=1", id="two")
    [made] = export_chosen(second)
    assert contents(project.folder / "out/served") == first
    beside = contents(project.folder / f"out/served-{second.run.run_id}")
    assert beside["model.pt"] == second.run.files.get(f"{made.folder}/model.pt")

    project.write("mine/model.pt", "the user's own")
    export_chosen(context := reopened(project, "export.output={folder: mine, name: .}"))
    assert (project.folder / "mine/model.pt").read_text() == "the user's own"
    assert contents(project.folder / "mine" / context.run.run_id) == first


def test_output_holds_one_checkpoint_with_one_set_of_settings(project):
    project.write("assets/old.txt", "old")
    readme = project.write("out/served/README", "the user's own")
    output = "export.output={folder: out, name: served}"
    both = "export.formats=[torchscript, pt2]"
    context = project.train(both, output, "export.files=[assets]", "export.checkpoints=[3]")
    export_chosen(context)
    assert list(context.scanned_files) == ["assets/old.txt"]
    assert {"model.pt", "model.pt2", "assets/old.txt"} < contents(readme.parent).keys()

    (project.folder / "assets/old.txt").rename(project.folder / "assets/new.txt")
    export_chosen(reopened(project, QUICK))
    names = {"README", "model.pt", "metadata.json", "assets/new.txt"}
    assert contents(readme.parent).keys() == names
    export_chosen(reopened(project, "export={formats: pt2, checkpoints: latest, files: []}"))
    assert {file.name for file in readme.parent.iterdir()} == {
        *("README", "model.pt2", "metadata.json")
    }
    assert json.loads((readme.parent / "metadata.json").read_text())["step"] == 21
