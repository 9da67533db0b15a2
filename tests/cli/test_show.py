"""`show` and `logs` on the morning after. tests/registry/test_presentation.py has the versions."""

import shutil
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
from mlflow import MlflowClient

from tests.faults import scene
from trainrelay.cli.commands import run as command
from trainrelay.cli.commands.inspect import logs, show
from trainrelay.errors import CodeError, UsageError
from trainrelay.flows.pipeline import run_pipeline
from trainrelay.flows.task_set import PLAIN_TASKS
from trainrelay.store.base import FLOW_RUN_NAMES_TAG, NAME_TAG

STAGES = "stages=[{name: head, train: {steps: 6}}, {name: all}]"


@pytest.fixture
def project(project):
    shutil.copy(Path(scene.__file__).with_name("trouble.py"), project.folder)
    project.use_mlflow()
    return project


def night(project, *overrides, id="one"):
    run_pipeline(context := project.open("export.formats=[]", *overrides, id=id), PLAIN_TASKS)
    return context.run


def endings(report):
    ends = [each["ended"] for each in report["attempts"]]
    return [end if end == "finished" else end["kind"] for end in ends]


def test_a_second_stage_reads_as_a_stage_and_a_kill_as_a_kill(project):
    run = night(project, STAGES, scene.hooks(scene.at(12, saved=10)))
    shown = show("one")

    attempts = shown.data["attempts"]
    assert [(each["stage"], each["stage_name"]) for each in attempts] == [
        *[(0, "head"), (1, "all"), (1, "all")]
    ]
    assert endings(shown.data) == ["finished", "killed", "finished"]
    assert 0 < sum(each["seconds"] for each in attempts) <= shown.data["seconds"] + 0.2
    assert shown.data["started"] <= attempts[0]["started"] <= attempts[2]["started"]
    assert shown.text.count("resumed from") == 1 and "3, stage all, resumed from" in shown.text
    assert "killed by SIGKILL" in shown.text
    on_disk = [file for file in run.files.local("").rglob("*") if file.is_file()]
    assert shown.data["stored_bytes"] == sum(file.stat().st_size for file in on_disk)
    log = logs("one").text
    assert log.index("starts at step 0") < log.index("killed by SIGKILL") < log.index("step 27/27")


def test_the_log_and_the_attempt_outlive_a_sigkill_of_every_process(project):
    overrides = scene.hooks(scene.at(12, "pause", saved=10)), "monitor.every={steps: 3}"
    flow = scene.Flow(project, *overrides)
    trainer = scene.paused_trainer(project)
    scene.wait_until(lambda: "step 9: validation" in logs("one").text)
    assert [each["ended"] for each in show("one").data["attempts"]] == [None]
    for process in (flow.process, trainer):
        process.kill()
    flow.ended()

    before, killed = logs("one").data["log"], show("one").data
    assert "step 9: validation" in before and "finished" not in before
    assert endings(killed) == ["killed"] and "interrupted: its process" in show().text
    night(project, *overrides)
    after = show("one").data
    assert logs("one").text.startswith(before) and logs("one").text.endswith("finished")
    assert endings(after) == ["killed", "finished"] and after["seconds"] > killed["seconds"] > 0
    assert after["attempts"][0]["seconds"] == killed["attempts"][0]["seconds"] > 0


def test_the_list_has_each_runs_name_metric_and_cause_and_takes_those_names(project):
    good = night(project, id="good")
    with pytest.raises(CodeError):
        night(project, "train.retries=0", scene.hooks(scene.at(9, "fail", saved=7)), id="bad")
    name = 'it\'s 100% `é` "x" \\'
    good.set_tags({NAME_TAG: name, FLOW_RUN_NAMES_TAG: "calm-otter\nbrave-otter"})

    listed = show()
    _, bad_row, good_row = listed.text.splitlines()
    best = show("good").data["metric"]
    assert listed.data["runs"][1]["metric"] == best
    assert name in good_row and f"accuracy {best['value']:.4g}" in good_row
    assert good_row.endswith("finished") and "in step 9" in bad_row.partition("failed: ")[2]
    assert listed.data["runs"][0]["metric"]["step"] == 7
    assert "Traceback" in logs("bad").text
    for reference in (name, "calm-otter", "brave-otter"):
        assert show(reference).data["run_id"] == good.run_id
    for reference in ("otter", "%", "calm_otter"):
        with pytest.raises(UsageError, match="no run"):
            show(reference)


def test_a_skipped_night_shows_the_earlier_run_as_it_stands_now(project, monkeypatch):
    skipped = {"run_id": night(project).run_id, "skipped": True}
    monkeypatch.setattr(command, "_describing_failure", nullcontext)
    monkeypatch.setattr(command, "_prefect", lambda *_: nullcontext())
    monkeypatch.setattr(command, "flows", SimpleNamespace(run=lambda *_: skipped))

    text = command.run(str(project.recipe), skip_unchanged=True).text
    assert text.startswith("Skipped") and text.endswith(show("one").text)


def test_the_data_is_an_input_whose_digest_follows_it_and_libraries_are_named(project):
    project.write("mine.py", "import json, tiny\nimport filelock\nNet = tiny.Net")
    changes = {"one": "model.target=mine:Net", "two": "data.train.args.seed=5"}
    client = MlflowClient(project.store.connection.uri)
    runs = [project.train(change, "train.steps=1", id=id).run for id, change in changes.items()]
    one, two = (client.get_run(each.run_id) for each in runs)

    first, second = (
        {each.dataset.name: each.dataset.digest for each in run.inputs.dataset_inputs}
        for run in (one, two)
    )
    assert first["tiny-val"] == second["tiny-val"] and first["tiny-train"] != second["tiny-train"]
    assert "version.filelock" in one.data.tags and "version.json" not in one.data.tags
    assert "version.filelock" not in two.data.tags
    assert len(client.search_runs([one.info.experiment_id])) == 2
