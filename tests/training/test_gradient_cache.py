"""One step of a loss over the whole batch, cut into micro-batches."""

import copy

import pytest
import torch
from torchvision import tv_tensors

from tests.scaling import contrastive
from trainrelay.data.training import DataPosition, StepBatches
from trainrelay.errors import RecipeError
from trainrelay.recipe.load import load
from trainrelay.training.state import TrainState
from trainrelay.training.strategies.base import Strategy
from trainrelay.training.train_step import TrainStep


def take_step(project, model, objective, batches, *overrides):
    overrides = "train.local_loss=false", f"train.accumulate={len(batches)}", *overrides
    recipe, cpu = load(project.recipe, overrides).stages[0].recipe, torch.device("cpu")
    state = TrainState(model, torch.optim.SGD(model.parameters(), lr=0), cpu, 1, 0, 1)
    state.batches, sizes = copy.deepcopy(batches), [len(each[0]) for each in batches]
    step = TrainStep(state, objective, recipe, Strategy(cpu))
    return step, step.run(StepBatches(batches, sizes, DataPosition(), sum(sizes)))


def micro_batches(*sizes):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(n, 6, generator=generator), torch.arange(n) % 2) for n in sizes]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_dropout_and_statistics_are_those_of_one_pass_that_keeps_every_graph(project, precision):
    torch.manual_seed(0)
    objective, batches = contrastive.TwoViews(), micro_batches(3, 2, 3)
    model = contrastive.Encoder(dropout=0.3, norm=True)
    twin = contrastive.Encoder(dropout=0.3, norm=True)
    twin.load_state_dict(model.state_dict())
    step, loss = take_step(project, model, objective, batches, f"train.precision={precision}")

    parts = []
    for number, batch in enumerate(batches):
        step.seed_forward(number)
        with step.autocast():
            parts.append(objective.embed(twin, batch))
    views = [torch.cat([each["views"][side] for each in parts]).float() for side in (0, 1)]
    labels = torch.cat([each["labels"] for each in parts])
    whole = objective.whole_batch_loss({"views": views, "labels": labels, "scale": twin.scale[0]})
    (expected := sum(whole.values())).backward()

    torch.testing.assert_close(loss, expected.detach())
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert torch.equal(model.noise.get_state(), twin.noise.get_state())
    # fp16's first steps overflow, until the scaler has found its scale.
    if precision != "fp16":
        gradients = ([each.grad for each in own.parameters()] for own in (model, twin))
        torch.testing.assert_close(*gradients, rtol=0, atol=1e-5 if precision == "fp32" else 2e-2)


def test_both_passes_get_a_batch_of_the_same_types(project):
    seen = []

    class Noting(contrastive.TwoViews):
        def embed(self, model, batch):
            seen.append(type(batch[2]))
            return super().embed(model, batch[:2])

    batches = [(*each, tv_tensors.Mask(torch.zeros(2, 2))) for each in micro_batches(2, 2)]
    take_step(project, contrastive.Encoder(), Noting(), batches)
    assert seen == [tv_tensors.Mask] * 3


def test_local_loss_takes_each_micro_batch_alone(project):
    model, objective, batches = contrastive.Encoder(), contrastive.TwoViews(), micro_batches(4, 4)
    _, loss = take_step(project, model, objective, batches, "train.local_loss=true")
    alone = [take_step(project, model, objective, [each])[1] for each in batches]
    torch.testing.assert_close(loss, sum(alone) / 2)


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (contrastive.Forgetful, "gave other values the second time"),
        (contrastive.Ragged, r"gave the shapes \[3, 3\] and \[2, 2\]"),
    ],
)
def test_embeddings_that_cannot_be_cached_are_refused(project, objective, message):
    with pytest.raises(RecipeError, match=message):
        take_step(project, contrastive.Encoder(), objective(), micro_batches(3, 2))
