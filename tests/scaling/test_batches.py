"""Which rank gets which samples, and that the ranks together do what one process does."""

import pytest
import torch

from tests.faults.scene import hooks, steps
from tests.harness.project import state_of
from tests.scaling.support import ONE_STEP, SMOOTH, TRY_THE_LOSS, assert_close, notes, only, ranked
from tests.training.support import curves, key
from trainrelay.check.launch import rehearse
from trainrelay.errors import RecipeError
from trainrelay.recipe.load import load


@pytest.mark.parametrize("kind", ["Numbered", "NumberedStream"])
def test_a_step_has_the_same_samples_for_any_number_of_processes(project, kind):
    seen = {}
    for count in (1, 2, 3):
        data = f"data.train.target=ranked:{kind}", "model.target=ranked:Blocks"
        project.train(
            *data, f"train.processes={count}", hooks(ranked("ListSamples")), id=str(count)
        )
        written = notes(project, "samples")
        (project.folder / "samples.jsonl").unlink()
        seen[count] = [
            sorted(n for each in written if each["step"] == step for n in each["samples"])
            for step in range(1, 15)
        ]
    for step, samples in enumerate(seen[1], 1):
        for count in (2, 3):
            # An epoch's last two samples are too few to share. The others repeat them, unweighted.
            assert seen[count][step - 1] == sorted(samples * (1 if step % 7 else count))


@pytest.mark.parametrize(
    "more",
    [
        ["train.accumulate=2", "train.clip_norm=0.5"],
        ["data.batch_size=11", "data.train.args.count=49"],
        ["model.target=ranked:Routed", "train.optimizer={target: 'torch.optim:SGD', args: null}"],
    ],
    ids=["accumulated and clipped", "uneven", "a layer that only some ranks use"],
)
def test_uneven_shares_give_the_gradient_of_the_whole_batch(project, three, more):
    overrides = *SMOOTH, *more, TRY_THE_LOSS, "train.epochs=1"
    assert_close(project.train(*overrides, *three).run, project.train(*overrides, id="alone").run)


@pytest.mark.parametrize(
    ("kind", "count", "size"), [("Numbered", 31, 4), ("Numbered", 5, 8), ("NumberedStream", 13, 4)]
)
def test_validation_counts_each_sample_once(project, three, kind, count, size):
    overrides = *SMOOTH, *ONE_STEP, "objective.target=ranked:Counting"
    overrides += f"data.val.target=ranked:{kind}", f"data.val.args.count={count}"
    overrides += (f"data.val_batch_size={size}",)
    ours = state_of(project.train(*overrides, *three).run)["loop"]["metrics"]
    alone = state_of(project.train(*overrides, id="alone").run)["loop"]["metrics"]
    assert (ours["sum"], ours["most"]) == (count * (count + 1) / 2, count)
    assert ours == pytest.approx(alone, rel=1e-4)


def test_all_stop_when_a_hook_stops_one(project, three):
    run = project.train(*three, hooks(only(2, ranked("Stop", step=9)))).run
    assert steps(run)[-1] == 9
    assert [step for step, _ in curves(run)["val/loss"]] == [7, 9]


def test_an_objective_that_learns_is_averaged_too(project):
    optimizer = ranked("with_objective", model="$model")
    overrides = *SMOOTH, "objective.target=ranked:Tempered", "train.optimizer=null"
    overrides += key("train.optimizer", optimizer), TRY_THE_LOSS, "train.epochs=1"
    run = project.train(*overrides, "train.processes=3").run
    assert state_of(run)["objective"]["scale"] != 1
    assert_close(run, project.train(*overrides, id="alone").run, ["model", "objective"])
    with pytest.raises(RecipeError, match="has parameters that are not the model"):
        project.train(*overrides, "train.processes=2", "train.strategy=fsdp", id="sharded")


@pytest.mark.slow
def test_stages_and_a_warm_start(project, three):
    torch.save(state_of(project.train(*SMOOTH, id="first").run)["model"], project.folder / "a.pt")
    stages = [{"name": "head", "train": {"freeze": ["stem", "blocks"]}}, {"name": "all"}]
    overrides = *SMOOTH, "warm_start.from=a.pt", "train.epochs=1", key("stages", stages)
    overrides += (TRY_THE_LOSS,)
    assert_close(project.train(*overrides, *three).run, project.train(*overrides, id="alone").run)


def test_a_rehearsal_has_as_many_processes(project, three):
    overrides = [*three, "export.formats=[]", hooks(ranked("ListSamples"))]
    [verdict] = rehearse(load(project.recipe, overrides)).resumes.values()
    assert verdict.exact
    assert {each["rank"] for each in notes(project, "samples")} == {0, 1, 2}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.target=user_code:lazy"], "0.weight is lazy, and several processes need its shape"),
        (["model.target=ranked:Scaled", "train.strategy=fsdp"], "cannot shard scale, a scalar"),
        (["objective.target=ranked:Homemade"], "metric mean is no torchmetrics.Metric"),
        (
            ["data.train=null", key("data.train", ranked("uneven"))],
            "data.train differs between the processes: rank 0 has 50 samples, and rank 1 has 51",
        ),
    ],
)
def test_what_several_processes_cannot_do_is_named(project, overrides, message):
    with pytest.raises(RecipeError, match=message):
        project.train("train.processes=2", TRY_THE_LOSS, *overrides)
