"""Models that need a rewrite, and models that are wrong in ways that look like one's cause."""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.export.models import Linear, summed_pairs


class Packed(nn.Module):
    def __init__(self, kind="LSTM", initial=False, total=False, **options):
        super().__init__()
        self.tokens, self.initial, self.total = nn.Embedding(20, 5), initial, total
        self.rnn = getattr(nn, kind)(5, 4, **options)

    def forward(self, tokens, lengths):
        x, first, start = self.tokens(tokens), self.rnn.batch_first, None
        if self.initial:
            start = x[:, 0, :4].expand(self.rnn.num_layers * (1 + self.rnn.bidirectional), -1, -1)
            start = (start, start + 1) if self.rnn.mode == "LSTM" else start
        packed = pack_padded_sequence(x if first else x.transpose(0, 1), lengths, first, False)
        output, states = self.rnn(packed, start)
        total = tokens.shape[1] if self.total else None
        return pad_packed_sequence(output, first, -1.0, total), states


class FinalState(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(20, 8), nn.Linear(16, 3)
        self.lstm = nn.LSTM(8, 8, batch_first=True, bidirectional=True)

    def forward(self, tokens, lengths):
        x = self.tokens(tokens)
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        _, (hidden, _) = self.lstm(packed)
        return self.head(torch.cat([hidden[-2], hidden[-1]], 1))


def mixtral():
    from transformers import MixtralConfig, MixtralForSequenceClassification

    sizes = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    # With the usual small weights, the experts would hardly count in the logits.
    config = MixtralConfig(**sizes, **heads, num_labels=3, pad_token_id=0, initializer_range=0.5)
    return MixtralForSequenceClassification(config)


def mamba():
    from transformers import MambaConfig, MambaForCausalLM

    sizes = {"vocab_size": 20, "hidden_size": 8, "state_size": 4, "num_hidden_layers": 1}
    # With the usual small steps, the state would hardly count in the logits.
    return MambaForCausalLM(MambaConfig(**sizes, initializer_range=1.0, time_step_min=0.09))


class LastOfEach(Linear):
    def forward(self, x):
        return self.head(x)[torch.arange(len(x)), x[:, :3].argmax(1)]


class MeanOfNeighbours(nn.Module):
    """An index comes twice only for values that the validation rows do not have."""

    def forward(self, x):
        index = torch.arange(6) * (x.abs() < 100)
        return x.scatter_reduce(1, index, x * 2, "mean", include_self=False)


class SumOfNeighbours(nn.Module):
    def forward(self, x):
        total = torch.zeros_like(x)
        total.index_add_(1, torch.arange(6) * (x.abs().amax(0) < 100), x)
        return total


class Rare(Linear):
    def __init__(self, logit=-10.8):
        super().__init__()
        self.logit = logit

    def forward(self, x):
        return torch.sigmoid(self.head(x) / 10 + self.logit)


class RareWithWrongPool(Rare):
    def __init__(self, logit, weight):
        super().__init__(logit)
        self.weight = weight

    def forward(self, x):
        extra = summed_pairs(x.reshape(-1, 1, 2, 3)).flatten(1)
        return torch.sigmoid(self.head(x) / 10 + self.logit + self.weight * extra)


EDGES = torch.linspace(-2, 2, 9)


def _means(x, include_self):
    index = (x.abs() * 2).long().clamp(max=3)
    return x.scatter_reduce(1, index, x * 2, "mean", include_self=include_self)


def _needs_pivots(x):
    """Its diagonal is zero."""
    return (x[:, :5] + 9 * torch.eye(5).roll(1, 0)) * (1 - torch.eye(5))


# Each takes a batch of shape (rows, 6, 5).
OPERATIONS = {
    "sigmoid": lambda x: [
        (x - 20).sigmoid(),
        (x - 20).sigmoid_(),
        torch.special.expit(x * 100),
        functional.logsigmoid(x * 30),
    ],
    "near_zero": lambda x: [f(x.abs() * s) for f in (torch.log1p, torch.expm1) for s in (1e-7, 1)],
    "adaptive_max_pool": lambda x: [
        functional.adaptive_max_pool1d(x, 3),
        nn.AdaptiveMaxPool2d((4, None))(x[:, None]),
        functional.adaptive_max_pool3d(x[:, None, None], (1, 4, 2)),
    ],
    "order_statistics": lambda x: [
        *x.median(1),
        x.median(dim=-1, keepdim=True).values,
        x.median(),
        x.median(axis=1, keepdims=True).values,
        *x.kthvalue(2, 1),
        torch.searchsorted(EDGES, x.round()),
        torch.searchsorted(EDGES, x.round(), right=True),
        torch.searchsorted(x.sort().values, x.flip(1), side="right", out_int32=True),
    ],
    "cumulative": lambda x: [
        *x.round().cummax(1),
        *torch.cummin(x, dim=-1),
        x.cumprod(-2),
        (x * 90).logcumsumexp(1),
    ],
    "cdist": lambda x: [torch.cdist(x, x[:, :2] + 1, p=p) for p in (1, 3, torch.inf)],
    "scatter_mean": lambda x: [_means(x, True), _means(x, False)],
    "index_add": lambda x: [
        x.index_add(1, torch.tensor([0, 0, 1, 1, 2, 2]), x, alpha=2),
        torch.zeros_like(x).index_add_(-1, torch.tensor([4, 4]), x[..., :2]),
    ],
    "atan2": lambda x: [torch.atan2(x.round(), x.flip(1).round()), x.arctan2(x.flip(2))],
    "special_functions": lambda x: [
        *(torch.lgamma(each) for each in (x - 10.01, x.abs() * 1e-9, x.abs() * 1e9 + 3)),
        torch.hypot(x * 1e30, x.flip(1) * 1e30),
    ],
    "inverse": lambda x: [
        torch.linalg.inv(_needs_pivots(x)),
        _needs_pivots(x).inverse(),
        torch.linalg.solve(_needs_pivots(x), x[:, 5]),
        torch.linalg.solve(_needs_pivots(x), x[0, :5, :2]),
    ],
}


class Operations(nn.Module):
    def forward(self, x):
        return [each for compute in OPERATIONS.values() for each in compute(x)]
