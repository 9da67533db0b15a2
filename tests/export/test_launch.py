"""Exports of real runs, in child processes. TorchScript, where any format will do: it is quick."""

import json

import pytest
import torch

from tests.harness.tiny import Net
from trainrelay.checkpoint.history import read_history
from trainrelay.checkpoint.restore import read_weights
from trainrelay.errors import Refused, UsageError
from trainrelay.export import compat, launch
from trainrelay.runs import exports, opening

QUICK = "export.formats=[torchscript]"


def export_chosen(context, again=False):
    return [
        launch.export(context, checkpoint, format, again)[0]
        for checkpoint in launch.chosen(context)
        for format in context.recipe.export.formats
    ]


def reopened(project, *overrides):
    return opening.reopen(project.store, "one", overrides)


def test_checkpoints_are_chosen_by_name_or_step_and_a_missing_one_is_an_error(project):
    context = project.train("export.checkpoints=[3]", "monitor={metric: loss, mode: max}")
    live = [each.step for each in read_history(context.run).live]

    def steps(choices):
        return [
            each.step for each in launch.chosen(reopened(project, f"export.checkpoints={choices}"))
        ]

    assert steps("best") == [7]
    assert steps("[latest, 3, best, 21]") == [3, 7, 21]
    assert steps("every") == live
    with pytest.raises(UsageError, match="no checkpoint at step 4; it has: 3, 7,"):
        steps("[best, 4]")


def test_a_run_without_checkpoints_has_nothing_to_export(project):
    with pytest.raises(UsageError, match="no checkpoint yet"):
        launch.chosen(project.open("export.checkpoints=every"))


def test_the_stored_file_computes_with_the_checkpoints_weights(project):
    context = project.train(QUICK, "export.checkpoints=[3, latest]", "train.ema=0.5")

    for checkpoint, made in zip(launch.chosen(context), export_chosen(context), strict=True):
        model, x = Net().eval(), torch.randn(7, 6)
        model.load_state_dict(read_weights(context.run.files, checkpoint))
        file = context.run.files.local(f"{made.folder}/{made.file}")
        torch.testing.assert_close(compat.load(file)(x), model(x))
        metadata = json.loads(file.with_name("metadata.json").read_text())
        assert (metadata["run_id"], metadata["step"]) == (context.run.run_id, checkpoint.step)
        assert metadata["checkpoint_sha256"] == checkpoint.sha256
        assert launch.read_report(context.run.files, made)["notes"] == []
    assert [each.step for each in exports.noted(context.run.info())] == [3, 21]


def test_an_export_is_made_again_only_if_damaged_or_asked_for_or_its_settings_change(project):
    context = project.train(QUICK)
    [made] = export_chosen(context)
    file = context.run.files.local(f"{made.folder}/{made.file}")

    def remade(context, again=False):
        before = launch.read_report(context.run.files, made)
        [now] = export_chosen(context, again)
        return now != made or launch.read_report(context.run.files, now) != before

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
        for file in (project.folder / "out/tiny-step21").glob("*.json")
    }
    assert described == {"metadata.json": "model.pt", "metadata.pt2.json": "model.pt2"}


def test_an_output_that_cannot_be_written_loses_no_export(project):
    context = project.train(QUICK, "export.output=recipe.yaml")
    with pytest.raises(UsageError, match=r"export\.output: cannot write to"):
        export_chosen(context)
    assert any(path.endswith("model.pt") for path in context.run.files.list("exports"))


def test_a_refusal_leaves_a_report_and_no_file(project):
    context = project.train(QUICK)
    [passed] = export_chosen(context)
    code = project.folder / "tiny.py"
    code.write_text(code.read_text().replace("self.body(x)", "self.body(x + torch.randn_like(x))"))
    context = reopened(project, "export.output=out")
    [made] = export_chosen(context, again=True)
    assert (made.passed, made.file, made.folder) == (False, None, passed.folder)
    stored = [path.rpartition("/")[2] for path in context.run.files.list("exports")]
    assert sorted(stored) == ["report.json", "report.md"]
    assert not (project.folder / "out").exists()
    with pytest.raises(
        Refused, match=r"first diverges at tiny.py:\d+, in the result of randn_like"
    ):
        launch.require_passed(context, [made])
