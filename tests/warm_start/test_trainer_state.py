import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adafactor, AdamW, RMSprop, SparseAdam
from torch.optim.swa_utils import AveragedModel

from tests.warm_start.models import Net, tree
from tests.warm_start.steps import FIXTURES, assert_same, expected, start
from trainrelay.errors import DataError, RecipeError
from trainrelay.warm_start.trainer_state import take_over

IMAGES = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
Momentum = partial(SGD, lr=0.1, momentum=0.9)


def train(model, optimizer, steps, images=IMAGES):
    for _ in range(steps):
        optimizer.zero_grad()
        model(images).square().mean().backward()
        optimizer.step()


def trained(kind=AdamW, parameters=nn.Module.parameters, model=None):
    model = model or Net()
    optimizer = kind(parameters(model))
    train(model, optimizer, 4)
    return model, optimizer


def by_decay(model):
    return [{"params": [p for p in model.parameters() if (p.ndim > 1) == big]} for big in (1, 0)]


@pytest.fixture
def move(tmp_path):
    """Saves a job, and takes it over with another model and optimizer."""

    def run(job, model, optimizer, extra=None, ema=None, steps_per_epoch=None, **keys):
        saved = {"model": job[0].state_dict(), "optimizer": job[1].state_dict()}
        torch.save(saved | ({"step": 4} if extra is None else extra), tmp_path / "job.pt")
        weights, report = start(model, tmp_path / "job.pt", state=True, **keys)
        return take_over(weights, report, model, optimizer, ema, steps_per_epoch)

    return run


@pytest.mark.parametrize(
    ("file", "best"),
    [
        ("lightning/model.ckpt", 3.0),
        ("fvcore/model.pth", None),
        ("mmcv/model.pth", 0.75),
        ("mmengine/model.pth", None),
        ("detectron2/model.pth", None),
    ],
)
def test_job_of_another_trainer_goes_on_as_it_would_have_there(file, best):
    model, recorded = Net(), expected(file.partition("/")[0])
    optimizer = AdamW(model.parameters(), lr=0.01)
    ema = Net() if "ema" in recorded else None
    weights, report = start(model, FIXTURES / file, state=True)
    assert take_over(weights, report, model, optimizer, ema, 100) == (4, best)
    assert weights.best_mode == ("max" if "lightning" in file else None)
    train(model, optimizer, 2, recorded["images"])
    torch.testing.assert_close(model.eval()(recorded["images"]), recorded["continued"])
    if ema is not None:
        torch.testing.assert_close(ema.eval()(recorded["images"]), recorded["ema"])


@pytest.mark.parametrize("kind", [AdamW, Momentum, SGD, Adafactor])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (nn.Module.parameters, by_decay),
        (by_decay, by_decay),
        (lambda model: reversed(list(model.named_parameters())), nn.Module.parameters),
    ],
    ids=["one group into two", "same groups", "by name"],
)
def test_training_goes_on_exactly(move, kind, theirs, ours):
    job, model = trained(kind, theirs), Net()
    optimizer = kind(ours(model))
    move(job, model, optimizer)
    train(*job, 2)
    train(model, optimizer, 2)
    assert_same(model, job[0])


def test_sparse_optimizer_is_taken_over(move):
    source, model = (nn.Embedding(3, 2, sparse=True) for _ in range(2))
    saved, optimizer = SparseAdam(source.parameters()), SparseAdam(model.parameters())
    train(source, saved, 4, torch.tensor([0, 2]))
    move((source, saved), model, optimizer)
    torch.testing.assert_close(optimizer.state[model.weight], saved.state[source.weight])


def test_recipe_keeps_its_settings_and_its_scheduler(move):
    job, model = trained(), Net()
    optimizer = AdamW(model.parameters(), lr=0.5, weight_decay=0.25)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    steps = []
    move(job, model, optimizer)
    assert_same(model, job[0])
    train(model, optimizer, 1)
    scheduler.step()
    [group] = optimizer.param_groups
    assert (group["lr"], group["weight_decay"], steps) == (0.25, 0.25, [1])


def test_state_follows_layers_that_are_defined_in_another_order(move):
    job = trained(model=nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))
    model = tree(second=nn.Linear(8, 8), first=nn.Linear(8, 8))
    optimizer = AdamW(model.parameters())
    move(job, model, optimizer, modules={"0": "first", "1": "second"})
    torch.testing.assert_close(optimizer.state[model.first.weight], job[1].state[job[0][0].weight])


def test_frozen_parameters_that_the_source_listed_are_passed_over(move):
    source, model = Net(), Net()
    source.backbone.requires_grad_(False)
    job, optimizer = trained(model=source), AdamW(model.head.parameters())
    move(job, model, optimizer)
    torch.testing.assert_close(optimizer.state[model.head.bias], job[1].state[source.head.bias])


def test_new_head_starts_without_history(move):
    model = Net(classes=3)
    optimizer = AdamW(model.parameters())
    move(trained(), model, optimizer, allow_missing=["head"])
    assert set(optimizer.state) == set(model.backbone.parameters())


def test_state_of_marked_kernels_is_transposed(move):
    source, saved = trained(Momentum, model=nn.Conv2d(3, 3, 3))
    momentum = saved.state[source.weight]["momentum_buffer"]
    saved.state[source.weight]["momentum_buffer"] = momentum.permute(0, 2, 3, 1)
    model = nn.Conv2d(3, 3, 3)
    optimizer = Momentum(model.parameters())
    move((source, saved), model, optimizer, layout="nhwc")
    assert torch.equal(optimizer.state[model.weight]["momentum_buffer"], momentum)


@pytest.mark.parametrize(
    ("theirs", "ours", "cause"),
    [
        (Momentum, lambda m: AdamW(m.parameters()), "keeps momentum_buffer.*AdamW keeps step"),
        (SGD, lambda m: RMSprop(m.parameters()), "keeps nothing"),
        (AdamW, lambda m: SGD(m.parameters()), "SGD keeps nothing"),
        (AdamW, lambda m: AdamW(m.head.parameters()), "trained backbone.0.weight, which the"),
        (AdamW, lambda m: AdamW(list(m.parameters())[::-1]), "has the shape"),
    ],
)
def test_optimizer_that_does_not_fit_is_an_error(move, theirs, ours, cause):
    model = Net()
    with pytest.raises(RecipeError, match=cause):
        move(trained(theirs), model, ours(model))


def test_groups_that_cannot_be_paired_are_an_error(move):
    model = Net()
    with pytest.raises(RecipeError, match=r"groups have \[2, 3\] parameters.*have \[5\]"):
        move(trained(parameters=by_decay), model, AdamW(model.parameters()))


@pytest.mark.parametrize(
    ("kind", "extra", "step"),
    [
        (Momentum, {"global_step": 7, "epoch": 1}, 7),
        (Momentum, {"epoch": 1}, 4),
        (AdamW, {"epoch": 1}, 4),
        (AdamW, {"epoch": 2}, 4),
        (AdamW, {"epoch": 9}, 20),
        (AdamW, {}, 4),
    ],
)
def test_step_comes_from_the_step_the_epoch_or_the_optimizer(move, kind, extra, step):
    model = Net()
    extra = {**extra, "best_metric": torch.tensor(0.5)}
    found = move(trained(kind), model, kind(model.parameters()), extra, steps_per_epoch=2)
    assert found == (step, 0.5)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({}, "neither a step nor an epoch"),
        ({"epoch": 1}, "has no length"),
        ({"optimizer": None}, "no optimizer state"),
        ({"optimizer_states": [{"state": {}, "param_groups": []}]}, "2 optimizers"),
        ({"ema": Net().state_dict()}, "set train.ema"),
    ],
)
def test_state_that_cannot_be_taken_over_is_an_error(move, extra, cause):
    model = Net()
    with pytest.raises(RecipeError, match=cause):
        move(trained(Momentum), model, Momentum(model.parameters()), extra)


def test_average_is_taken_over_and_goes_on(move):
    theirs, model = AveragedModel(Net()), Net()
    ema = AveragedModel(model)
    extra = {"step": 4, "model_ema": theirs.state_dict()}
    move(trained(), model, AdamW(model.parameters()), extra, ema)
    assert_same(ema.module, theirs.module)
    assert ema.n_averaged == 4


def test_new_average_starts_from_the_loaded_weights(move):
    job, model = trained(), Net()
    ema = copy.deepcopy(model)
    move(job, model, AdamW(model.parameters()), ema=ema)
    assert_same(ema, job[0])


def test_average_that_lacks_a_parameter_is_an_error(move):
    model, averaged = Net(), Net().state_dict()
    del averaged["head.bias"]
    with pytest.raises(DataError, match=r"averaged weights have no head\.bias"):
        move(trained(), model, AdamW(model.parameters()), {"ema": averaged}, Net())
