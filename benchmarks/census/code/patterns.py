"""Models as people write them by hand, with no thought of an exporter."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU())
        self.middle, self.head = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(16, 3, 1)

    def forward(self, x):
        skip = self.down(x)
        low = self.middle(F.max_pool2d(skip, 2))
        return self.head(torch.cat([skip, F.interpolate(low, x.shape[2:], mode="bilinear")], 1))


class PyramidPooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 3), nn.Linear(4 * 21, 3)

    def forward(self, x):
        x = self.conv(x).relu()
        return self.head(torch.cat([F.adaptive_max_pool2d(x, n).flatten(1) for n in (1, 2, 4)], 1))


class PackedBiLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(40, 8, padding_idx=0), nn.Linear(16, 3)
        self.lstm = nn.LSTM(8, 8, batch_first=True, bidirectional=True)

    def forward(self, tokens, lengths):
        x = self.embed(tokens)
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        _, (hidden, _) = self.lstm(packed)
        return self.head(torch.cat([hidden[-2], hidden[-1]], dim=1))


class PackedGruWithAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.score, self.head = nn.Embedding(40, 8), nn.Linear(16, 1), nn.Linear(16, 3)
        self.gru = nn.GRU(8, 8, 2, batch_first=True, bidirectional=True)

    def forward(self, tokens, lengths):
        packed = pack_padded_sequence(self.embed(tokens), lengths.cpu(), True, False)
        states, _ = pad_packed_sequence(self.gru(packed)[0], batch_first=True)
        weights = self.score(states).masked_fill(tokens[..., None] == 0, -torch.inf).softmax(1)
        return self.head((weights * states).sum(1))


class LstmTagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(40, 8), nn.Linear(8, 3)
        self.lstm = nn.LSTM(8, 8, batch_first=True)

    def forward(self, tokens):
        return self.head(self.lstm(self.embed(tokens))[0])


class CellDecoder(nn.Module):
    """Forecasts three steps, each from the one before."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.GRU(3, 8, batch_first=True)
        self.cell, self.head = nn.GRUCell(3, 8), nn.Linear(8, 3)

    def forward(self, x):
        hidden, steps = self.encoder(x)[1][0], [x[:, -1]]
        for _ in range(3):
            hidden = self.cell(steps[-1], hidden)
            steps.append(self.head(hidden))
        return torch.stack(steps[1:], 1)


class TextCnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(40, 8), nn.Linear(8, 3)
        self.convs = nn.ModuleList(nn.Conv1d(8, 4, width, padding=1) for width in (2, 3))

    def forward(self, tokens):
        maps = [conv(self.embed(tokens).transpose(1, 2)).relu() for conv in self.convs]
        return self.head(torch.cat([F.max_pool1d(x, x.size(2)).squeeze(2) for x in maps], 1))


class Spectrogram(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(32))
        self.conv, self.head = nn.Conv1d(17, 8, 3), nn.Linear(8, 3)

    def forward(self, x):
        power = torch.stft(x, 32, 16, window=self.window, return_complex=True).abs().square()
        return self.head(self.conv(power.log1p()).relu().mean(2))


class DeepFm(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(40, 4)
        self.deep = nn.Sequential(nn.Linear(22, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))

    def forward(self, ids, x):
        fields = self.embed(ids)
        pairs = (fields.sum(1).square() - fields.square().sum(1)).sum(1, keepdim=True) / 2
        return pairs + self.deep(torch.cat([fields.flatten(1), x], 1))


class Dlrm(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.bag = nn.Embedding(40, 4), nn.EmbeddingBag(40, 4, padding_idx=0)
        self.bottom, self.top = nn.Linear(6, 4), nn.Linear(15, 1)

    def forward(self, ids, history, x):
        fields = torch.cat(
            [self.embed(ids), self.bag(history)[:, None], self.bottom(x)[:, None]], 1
        )
        rows, columns = torch.triu_indices(6, 6, offset=1)
        return self.top((fields @ fields.transpose(1, 2))[:, rows, columns])


class SasRec(nn.Module):
    """Scores every item from the last real step of a padded history."""

    def __init__(self):
        super().__init__()
        self.items, self.places = nn.Embedding(40, 8, padding_idx=0), nn.Embedding(512, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, tokens):
        length = tokens.size(1)
        future = torch.ones(length, length, dtype=torch.bool).triu(1)
        x = self.layer(self.items(tokens) + self.places(torch.arange(length)), future, tokens == 0)
        return x[torch.arange(len(x)), (tokens != 0).sum(1) - 1] @ self.items.weight.T


class BinnedFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("edges", torch.linspace(-2, 2, 9))
        self.embed, self.head = nn.Embedding(10, 4), nn.Linear(24, 1)

    def forward(self, x):
        return self.head(self.embed(torch.searchsorted(self.edges, x)).flatten(1))


class RareEvents(nn.Module):
    def __init__(self, logit):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 1))
        nn.init.constant_(self.net[-1].bias, logit)

    def forward(self, x):
        return torch.sigmoid(self.net(x))


class Tcn(nn.Module):
    def __init__(self):
        super().__init__()
        norm = nn.utils.parametrizations.weight_norm
        self.convs = nn.ModuleList(norm(nn.Conv1d(3, 3, 2, dilation=2**n)) for n in range(3))

    def forward(self, x):
        x = x.transpose(1, 2)
        for conv in self.convs:
            x = x + conv(F.pad(x, (conv.dilation[0], 0))).relu()
        return x[..., -1]


class FourierFilter(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter, self.head = nn.Parameter(torch.randn(13, 3, 2)), nn.Linear(24, 4)

    def forward(self, x):
        spectrum = torch.fft.rfft(x, dim=1, norm="ortho") * torch.view_as_complex(self.filter)
        return self.head(torch.fft.irfft(spectrum, n=24, dim=1, norm="ortho").transpose(1, 2))


class RobustForecaster(nn.Module):
    """Scales each series by its median and quartiles, and sees its fall from the peak so far."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(48, 4)

    def forward(self, x):
        spread = x.quantile(0.75, dim=1, keepdim=True) - x.quantile(0.25, dim=1, keepdim=True)
        x = (x - x.median(dim=1, keepdim=True).values) / spread
        return self.head(torch.cat([x, x.cummax(1).values - x], 1).transpose(1, 2))
