"""A resume in other circumstances than the start."""

import shutil

import pytest
import torch

from tests.faults import scene
from tests.faults.scene import Flow, at, hooks, resumed_from
from tests.harness.project import assert_same_state, state_of, train_to_the_end
from trainrelay.errors import Killed, RecipeError
from trainrelay.runs import lifecycle

STOP = hooks(at(12, saved=10)), "train.retries=0"


def stopped(project, *overrides, id="one"):
    with pytest.raises(Killed):
        project.train(*STOP, *overrides, id=id)
    return project.run(id)


def resume(project, *overrides):
    context = lifecycle.reopen(project.store, "one", overrides)
    lifecycle.adopt_recipe_and_code(context)
    return train_to_the_end(context).run


def test_resume_with_no_local_files(project, assert_unharmed, monkeypatch):
    project.use_mlflow()
    stopped(project)
    shutil.rmtree(project.folder)
    elsewhere = project.root / "elsewhere"
    elsewhere.mkdir()
    (elsewhere / "after_step-12-kill.count").write_text("x")
    monkeypatch.chdir(elsewhere)
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.root / "new cache"))
    run = resume(project)
    assert resumed_from(run) == [None, 10]
    assert_unharmed(run)


@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 0)])
def test_resume_with_another_worker_count(project, assert_unharmed, before, after):
    stopped(project, f"data.workers={before}")
    assert_unharmed(resume(project, f"data.workers={after}"))


@pytest.mark.slow
def test_resume_with_another_number_of_cores(project, caplog):
    """The tests' own children have one thread."""
    recipe = "model.target=trouble:Summing", "train.epochs=2", hooks(at(9, saved=7))
    two = {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2", "OMP_WAIT_POLICY": "PASSIVE"}
    assert (
        Flow(project, *recipe, "train.retries=0", env=two, own_fork_server=True).ended().code == 1
    )
    run = project.train(*recipe).run
    if (threads := run.info().records["threads"]) == "1":
        pytest.skip("this machine has one core")
    assert "using 2 threads, not 1" in caplog.text and resumed_from(run) == [None, 7]
    whole = project.open(*recipe, id="two threads")
    whole.run.record("threads", threads)
    assert_same_state(run, train_to_the_end(whole).run)
    single = project.train(*recipe, id="one thread").run
    weights = [state_of(each)["model"]["head.1.weight"] for each in (run, single)]
    assert not torch.equal(*weights), "the test must use a model that the threads affect"


FILES = "data.train={target: trouble:Files, args: {names: $data.names}}"
PREPARE = "data.prepare={target: trouble:list_files}"


def add_files(project, numbers):
    for number in numbers:
        project.write(f"data/{number}", str(number))


def test_resume_after_the_data_folder_grew(project):
    add_files(project, range(100, 150))
    stopped(project, FILES, PREPARE)
    whole = project.train(FILES, PREPARE, id="whole").run
    add_files(project, range(20))
    assert_same_state(resume(project), whole)
    assert project.train(FILES, PREPARE, id="later").stored("prepared")["names"][0] == "0"


@pytest.mark.parametrize(
    ("key", "change", "difference"),
    [
        ("train", lambda project: add_files(project, [7]), "had 50 samples.* now has 51 samples"),
        ("val", lambda project: project.write("data/100", "1"), "had.* 6225, and now has.* 6126"),
    ],
    ids=["length", "fingerprint"],
)
def test_changed_data_set_is_refused_with_the_difference(project, key, change, difference):
    add_files(project, range(100, 150))
    unpinned = f"data.{key}={{target: trouble:Files}}"
    run = stopped(project, unpinned)
    whole, before = project.train(unpinned, id="whole").run, scene.stored_files(run)
    change(project)
    with pytest.raises(RecipeError, match=f"data.{key} has changed.*{difference}"):
        resume(project)
    assert scene.stored_files(run) == before and len(resumed_from(run)) == 2
    shutil.rmtree(project.folder / "data")
    add_files(project, range(100, 150))
    assert_same_state(resume(project), whole)


def test_changed_recipe_is_refused_with_the_difference(project, assert_unharmed):
    run = stopped(project)
    change = "train.optimizer.args.lr=0.5"
    for start in (lambda: project.train(*STOP, change), lambda: resume(project, change)):
        with pytest.raises(RecipeError, match=r"train.optimizer.args.lr: was 0.02, is now 0.5"):
            start()
    assert resumed_from(run) == [None] and scene.status(run) == ("failed", "killed")
    assert_unharmed(resume(project, "checkpoint.every={epochs: 1}", "train.retries=5"))
