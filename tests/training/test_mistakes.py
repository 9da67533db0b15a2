"""What users get wrong, and what they are told."""

import pytest

from tests.training.support import key, own, saved_steps, scheduler
from trainrelay.errors import CodeError, DataError, Diverged, RecipeError

SEQUENCE = {"target": "builtins:list"}
BATCHES = {
    "target": "torch.utils.data:BatchSampler",
    "args": {"sampler": [0, 1], "batch_size": 2, "drop_last": False},
}
LOADER = {"target": "torch.utils.data:DataLoader", "args": {"dataset": [1]}}

RECIPE_MISTAKES = {
    "override train.freeze: train.freeze.0: the model has no bdy; did you mean body?": [
        "train.freeze=[bdy]"
    ],
    "train.freeze leaves the model no parameter to train": ["train.freeze=[body, head]"],
    "model has no parameter to train": ["model.target=torch.nn:ReLU"],
    "model should give a torch.nn.Module, not list": [key("model", SEQUENCE)],
    "train.device is cuda:99, but torch sees": ["train.device=cuda:99"],
    "train.optimizer should give a torch.optim.Optimizer, not list": [
        key("train.optimizer", SEQUENCE)
    ],
    "data.train should give a data set": [key("data.train", LOADER)],
    "data.val is a generator, which can be read only once": [key("data.val", own("once"))],
    "data.sampler should give single indices": [key("data.sampler", BATCHES)],
    "data.sampler cannot be used with an iterable": [
        key("data", {"train": own("Stream"), "sampler": SEQUENCE})
    ],
    "data.collate should give a function": [key("data.collate", own("wide"))],
    "$total_steps is not known, since data.train has no length": [
        key("data.train", own("Stream")),
        scheduler("CosineAnnealingLR", T_max="$total_steps"),
    ],
    "watches a metric, so it needs data.val": [scheduler("ReduceLROnPlateau"), "data.val=null"],
    "has mode min, but the best accuracy is its max": [scheduler("ReduceLROnPlateau", mode="min")],
    "loss should be a tensor of one value, not torch.Size([8])": [
        key("objective", own("PerSample"))
    ],
    "loss has no gradient": [key("objective", own("NoGradient"))],
    "train.hooks.0 is a class; use target": ["train.hooks={ref: 'user_code:Diary'}"],
    "has state_dict but no load_state_dict": [key("train.hooks", own("Forgetful"))],
    "stop() in on_start": [key("train.hooks", own("Diary", stop_at=0))],
}


def failure(project, kind, *overrides):
    with pytest.raises(kind) as caught:
        project.train(*overrides, "train.retries=0")
    return str(caught.value)


@pytest.mark.parametrize("message", RECIPE_MISTAKES)
def test_a_mistake_in_the_recipe_is_named(project, message):
    assert message in failure(project, RecipeError, *RECIPE_MISTAKES[message])


@pytest.mark.parametrize("split", ["train", "val"])
def test_an_empty_data_set_is_refused_before_the_first_step(project, split):
    hooks = key("train.hooks", own("Diary"))
    message = failure(project, DataError, f"data.{split}.args.count=0", hooks)
    assert message == f"data.{split} has no samples"
    assert not (project.folder / "diary.txt").exists()


@pytest.mark.parametrize("split", ["train", "val"])
def test_a_batch_of_the_wrong_shape_is_shown_with_the_users_traceback(project, split):
    message = failure(project, CodeError, key(f"data.{split}", own("wide")))
    assert "tiny.py" in message
    assert message.endswith(f"The batch of data.{split} holds 0: float32 [8, 9], 1: int64 [8]")


def test_a_last_batch_too_short_for_batch_norm_points_at_drop_last(project):
    message = failure(project, CodeError, "data.batch_size=49")
    assert "in step 2" in message
    assert "short last batch, which data.drop_last: true leaves out" in message


def test_samples_of_several_shapes_point_at_collate(project):
    message = failure(project, DataError, key("data.train", own("ragged")))
    assert all(text in message for text in ("float32 [6]", "float32 [7]", "data.collate"))


def test_a_message_from_a_loader_worker_arrives_as_it_was_written(project):
    overrides = key("data.train", own("Unreadable")), "data.workers=1"
    assert failure(project, DataError, *overrides) == "cat.png is not an image"


def test_fp16_that_skips_every_update_stops(project):
    overrides = key("objective", own("NanGradient")), "train.precision=fp16", "train.steps=40"
    assert "fp16 skips each update" in failure(project, Diverged, *overrides)
    assert saved_steps(project.run())[-1] < 30
