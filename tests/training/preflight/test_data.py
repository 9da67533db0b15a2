"""Validation rows that leak into training, and data that is replaced under a run."""

import pytest
import torch

from tests.harness.tiny import Points
from tests.training.preflight.support import forget_checks, refusal, stop_at, stopped
from tests.training.support import key, saved_steps
from trainrelay.build import build_seeded
from trainrelay.errors import CodeError
from trainrelay.process.job import Job
from trainrelay.process.launch import run_job
from trainrelay.training.preflight.probe import summarize_sample

FUNCTION = "train=null", "train={function: {target: 'my_splits:function'}, retries: 0}"


def data(name, argument, train, val):
    parts = {"train": train, "val": val}
    made = {k: {"target": f"my_splits:{name}", "args": {argument: v}} for k, v in parts.items()}
    return "data=null", key("data", made | {"batch_size": 8})


def split(name):
    return *data(name, "part", 0, 1), "train.epochs=null", "train.steps=1"


@pytest.mark.parametrize(
    "name",
    [
        "plain",
        "augmented",
        "by_numpy",
        "by_shuffle",
        "computed",
        "streamed",
        "from_a_drawn_pool",
        "by_one_generator",
    ],
)
def test_a_split_by_the_global_generators_is_refused(project, name):
    message = refusal(project, *split(name))
    assert "of the 40 rows compared are in data.train too" in message
    assert "generator=torch.Generator().manual_seed(0)" in message


def test_it_is_refused_for_a_function_and_in_several_processes(project):
    assert "are in data.train too" in refusal(project, *split("plain"), *FUNCTION)
    project.store = type(project.store)(project.root / "other")
    more = "train.processes=2", "data.workers=1"
    assert "are in data.train too" in refusal(project, *split("computed"), *more)


@pytest.mark.parametrize(
    "name",
    [
        "seeded",
        "seeded_globally",
        "drawn",
        "drawn_and_split",
        "few_distinct_rows",
        "sampled_from_train",
    ],
)
def test_overlap_that_no_seed_causes_is_not_refused(project, name):
    assert saved_steps(project.train(*split(name)).run) == [1]


def rows_of(context, *keys):
    builder = context.builder()
    return [build_seeded(builder, "data", key).indices for key in keys]


@pytest.mark.parametrize("name", ["at_import", "cached"])
def test_a_split_that_is_drawn_once_gives_the_gate_the_rows_that_training_validated(project, name):
    context = project.train(*split(name))
    _, in_training = run_job(Job(rows_of, context, "train", "val"), what="training")
    assert run_job(Job(rows_of, context, "val"), what="the gate") == [in_training]


def write(project, name, seed=0, change=lambda points, labels: (points, labels)):
    points = Points(48, seed)
    torch.save(change(points.points, points.labels), project.folder / f"{name}.pt")


def on_disk(project, kind="on_disk", step=7):
    write(project, "train")
    write(project, "val", 1)
    return *data(kind, "name", "train", "val"), "train.epochs=2", stop_at(step)


@pytest.mark.parametrize(
    ("kind", "name", "more"),
    [
        ("on_disk", "train", []),
        ("on_disk", "val", ["data.workers=1"]),
        ("stream_on_disk", "train", []),
    ],
)
def test_other_data_of_the_same_length_is_refused_until_it_is_restored(project, kind, name, more):
    overrides = on_disk(project, kind)
    stopped(project, *overrides)
    write(project, name, seed=5)
    message = refusal(project, *overrides, *more)
    assert f"data.{name} has changed since the checkpoint: 16 of the 16 samples" in message
    on_disk(project)
    assert saved_steps(project.train(*overrides, *more).run)[-1] == 12


def test_a_functions_data_is_compared_too(project):
    overrides = *on_disk(project), *FUNCTION
    project.write("fail", "")
    with pytest.raises(CodeError):
        project.train(*overrides)
    write(project, "train", change=lambda points, labels: (points, (labels + 1) % 3))
    assert "data.train has changed" in refusal(project, *overrides)


@pytest.mark.parametrize("why", ["Vouched", "Jittery", "not yet validated", "an older run"])
def test_what_cannot_be_compared_resumes(project, why):
    overrides = on_disk(project, why if why.istitle() else "on_disk", 2 if "yet" in why else 7)
    run = stopped(project, *overrides)
    write(project, "val", seed=5)
    if "older" in why:
        forget_checks(run)
    assert saved_steps(project.train(*overrides).run)[-1] == 12


def test_rounding_and_a_moved_folder_are_no_change(tmp_path):
    pixels = torch.rand(3, 64, 64)
    for folder in "ab":
        (tmp_path / folder / "cat.png").mkdir(parents=True)
    before = summarize_sample({"image": pixels, "file": tmp_path / "a/cat.png", "label": 1})
    rounded = pixels.nextafter(torch.ones(()))
    assert before.matches(
        summarize_sample({"image": rounded, "file": tmp_path / "b/cat.png", "label": 1})
    )
    for image, label in ((pixels.flip(2), 1), (pixels, 2)):
        other = {"image": image, "file": tmp_path / "a/cat.png", "label": label}
        assert not before.matches(summarize_sample(other))
