import json

import pytest
import torch
from torch import nn

from trainrelay.errors import RecipeError
from trainrelay.model_zoo.optim import WarmupCosine, grouped


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.cls_token = nn.Parameter(torch.zeros(1, 1, 2))
        self.stem = nn.Linear(2, 2)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(2, 2)) for _ in range(11))
        self.norm = nn.LayerNorm((2, 2))
        self.head = nn.Linear(2, 2)


def setting(model, optimizer, key):
    found = {p: group[key] for group in optimizer.param_groups for p in group["params"]}
    return {name: found[p] for name, p in model.named_parameters() if p in found}


def schedule(**args):
    return WarmupCosine(torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=2), **args)


def rates(scheduler, steps):
    found = []
    for _ in range(steps):
        found.append(scheduler.optimizer.param_groups[0]["lr"])
        scheduler.optimizer.step()
        scheduler.step()
    return found


@pytest.mark.parametrize("warmup", [2, 0.4])
def test_rate_rises_then_falls_and_stays_down(warmup):
    found = rates(schedule(total_steps=5, warmup=warmup, final=0.5), 8)
    assert found == pytest.approx([1, 2, 2, 1.75, 1.25, 1, 1, 1])


def test_schedule_resumes_from_plain_data():
    first, second = schedule(total_steps=20), schedule(total_steps=20)
    rates(first, 7)
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert rates(second, 13) == rates(schedule(total_steps=20), 20)[7:]


def test_norms_biases_and_tokens_do_not_decay():
    model = Net()
    decay = setting(model, grouped(model, lr=1, weight_decay=0.1), "weight_decay")
    assert len(decay) == len(list(model.parameters()))
    assert {name for name in decay if decay[name]} == {
        f"{name}.weight" for name, module in model.named_modules() if type(module) is nn.Linear
    }


def test_each_layer_learns_slower_than_the_next_under_a_schedule():
    model = Net()
    optimizer = grouped(model, lr=2, layer_decay=0.5)
    WarmupCosine(optimizer, total_steps=10, warmup=2)
    lr = setting(model, optimizer, "lr")
    assert lr["head.weight"] == lr["norm.bias"] == optimizer.param_groups[0]["lr"] == 1
    assert [lr[f"blocks.{n}.0.weight"] for n in range(11)] == [0.5 ** (11 - n) for n in range(11)]
    assert lr["stem.weight"] == lr["cls_token"] == 0.5**12


@pytest.mark.parametrize("names", [["0", "1", "2"], ["conv1", "Mixed_5b", "fc"]])
def test_last_module_is_the_head_however_the_layers_are_numbered(names):
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in names})
    lr = setting(model, grouped(model, lr=1, layer_decay=0.5), "lr")
    assert [lr[f"{name}.weight"] for name in names] == [0.25, 0.5, 1]


def test_layers_can_be_named_and_frozen_parameters_are_left_out():
    model = Net()
    model.stem.requires_grad_(False)
    optimizer = grouped(
        model, 1, layer_decay=0.5, layers=["stem", "blocks"], optimizer=torch.optim.SGD, momentum=1
    )
    lr = setting(model, optimizer, "lr")
    assert "stem.weight" not in lr
    assert (lr["blocks.0.0.bias"], lr["blocks.9.0.bias"], lr["head.bias"]) == (0.5, 0.5, 1)
    assert optimizer.defaults["momentum"] == 1


def test_layer_decay_that_would_do_nothing_is_refused():
    with pytest.raises(RecipeError, match="no numbered modules"):
        grouped(nn.Linear(2, 2), lr=1, layer_decay=0.5)
    with pytest.raises(RecipeError, match="did you mean stem"):
        grouped(Net(), lr=1, layer_decay=0.5, layers=["stems"])
