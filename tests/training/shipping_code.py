"""A user's file whose models and optimizers keep state where `state_dict` does not look."""

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

GAIN = {"value": 1.0}


class Scaled(nn.Module):
    """Divides by a running scale, which it keeps in the place that `kept` names."""

    def __init__(self, kept="buffer"):
        super().__init__()
        self.kept, self.head = kept, nn.Linear(6, 3)
        if kept in ("buffer", "replaced"):
            self.register_buffer("scale", torch.ones(()), persistent=False)
        elif kept == "lazy":
            self.register_buffer("scale", None, persistent=False)
        else:
            self.scale = 1.0

    def forward(self, x):
        if self.training:
            seen = 5 * x.abs().mean()
            if self.kept == "buffer":
                self.scale.lerp_(seen, 0.2)
            elif self.kept == "global":
                GAIN["value"] = 0.5
            elif self.kept == "attribute":
                self.scale = 4.0
            else:
                self.scale = seen if self.scale is None else self.scale.lerp(seen, 0.2)
        return self.head(x / (1.0 if self.scale is None else self.scale)) * GAIN["value"]


def set_scale(model):
    model.scale = 4.0


def with_identity():
    return nn.Sequential(Scaled(), nn.Identity())


def with_softmax(model):
    return nn.Sequential(model, nn.Softmax(1))


class Cramped(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)

    def forward(self, x):
        if not torch.jit.is_scripting() and x.shape[0] > 8:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().forward(x)


class Cached(nn.Module):
    """A table that grows with the batch, and a length that is noted beside it."""

    def __init__(self):
        super().__init__()
        self.head, self.length = nn.Linear(6, 3), 0
        self.register_buffer("table", torch.zeros(0, 1), persistent=False)

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.table = len(x), torch.full((len(x), 1), torch.inf)
        return self.head(x) * self.table[: len(x)].clamp(max=1)


class Restless(nn.Module):
    """Every call changes it, in eval mode too, and so does a change of mode."""

    def __init__(self):
        super().__init__()
        self.head, self.norm = nn.Linear(6, 3), nn.BatchNorm1d(3)
        self.calls, self.seen = 0, []
        self.register_buffer("peak", torch.ones(()))

    def train(self, mode=True):
        self.head.weight.data += 0.01
        super().train(mode).norm.train()
        return self

    def forward(self, x):
        self.calls += 1
        self.seen.append(len(x))
        self.peak.mul_(1.01)
        self.head.bias.data = self.head.bias.data * 0.99
        return self.norm(self.head(x) + x[:, :3] / (self.calls + len(self.seen))) * self.peak.item()


class Rescale:
    def on_end(self, training):
        training.model.head.weight.data.neg_()


def normed(kind):
    torch.manual_seed(0)
    wrap = {
        "parametrized": parametrizations.spectral_norm,
        "hook": nn.utils.spectral_norm,
        "weight_norm": nn.utils.weight_norm,
        "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    }[kind]
    return nn.Sequential(*[wrap(nn.Linear(6, width, bias=False)) for width in (6, 6, 6, 3)])


class Half(nn.Module):
    def __init__(self, dtype="bfloat16"):
        super().__init__()
        self.head = nn.Linear(6, 3).to(getattr(torch, dtype))

    def forward(self, x):
        return self.head(x.to(self.head.weight.dtype)).float()


class MasterSGD(torch.optim.Optimizer):
    """Keeps a float32 copy of each weight, a whole number and a word."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            fresh = {"master": [p.float()], "count": torch.tensor(1001), "kind": "plain"}
            state = self.state[p] = self.state[p] or fresh
            state["count"] += 1
            p.copy_(state["master"][0].sub_(p.grad, alpha=self.param_groups[0]["lr"]))


class ScheduleFree(torch.optim.Optimizer):
    """The weights are a blend of `z` and its mean, and `eval()` works the mean out from the two."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "train_mode": False, "k": 0})

    def train(self):
        self._switch(True, 0.1)

    def eval(self):
        self._switch(False, 1 - 1 / 0.9)

    @torch.no_grad()
    def _switch(self, mode, weight):
        [group] = self.param_groups
        if group["train_mode"] != mode:
            group["train_mode"] = mode
            for p, state in self.state.items():
                p.lerp_(state["z"], weight)

    @torch.no_grad()
    def step(self):
        [group] = self.param_groups
        assert group["train_mode"], "train() was not called"
        group["k"] += 1
        for p in group["params"]:
            z = self.state[p].setdefault("z", p.detach().clone())
            mean = p.lerp(z, 1 - 1 / 0.9)
            z.sub_(p.grad, alpha=group["lr"])
            p.copy_(mean.lerp(z, 1 / group["k"]).lerp(z, 0.1))


def fit(run, returns):
    model, optimizer = run.model, torch.optim.SGD(run.model.parameters(), lr=0.5)
    for x, y in torch.utils.data.DataLoader(run.train_data, 8):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model if returns == "model" else model.state_dict()
