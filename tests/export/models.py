"""Small models, most of them with one habit that some exporter gets wrong."""

import dataclasses

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence


class Linear(nn.Module):
    def __init__(self, features=6):
        super().__init__()
        self.head = nn.Linear(features, 3)

    def forward(self, x):
        return self.head(x)


def summed_pairs(x):
    """Neither ONNX exporter honours the divisor, so their files give a quarter of this."""
    return functional.avg_pool2d(x, 2, divisor_override=1)


class SumPool(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(1, 2, 1), nn.Linear(8, 3)

    def forward(self, image):
        features = self.conv(image).relu()
        pooled = functional.avg_pool2d(features, 2, divisor_override=1)
        return self.head(pooled.flatten(1))


class AlwaysDropout(Linear):
    def forward(self, x):
        x = x.tanh()
        x = functional.dropout(x, 0.3)
        return self.head(x)


class WritesThroughView(Linear):
    def forward(self, x):
        hidden = x * 2
        hidden.view(-1, 2, 3)[:, 0].add_(5)
        return self.head(hidden)


class LenAsBatch(Linear):
    def forward(self, x):
        return self.head(x.reshape(len(x), -1))


class Encoder(nn.Module):
    def __init__(self, scale=1.0):
        super().__init__()
        self.tokens, self.places = nn.Embedding(20, 16), nn.Embedding(32, 16)
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 1), nn.Linear(16, 3)

    def forward(self, tokens):
        padding = tokens == 0
        places = torch.arange(tokens.shape[1], device=tokens.device)
        hidden = self.tokens(tokens) + self.places(places)
        hidden = self.encoder(hidden, src_key_padding_mask=padding)
        kept = (~padding).unsqueeze(-1)
        return self.head((hidden * kept).sum(1) / kept.sum(1))


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(20, 8), nn.Linear(16, 3)
        self.lstm = nn.LSTM(8, 8, 2, batch_first=True, bidirectional=True)

    def forward(self, tokens):
        return self.head(self.lstm(self.tokens(tokens))[0][:, -1])


class PackedLstm(Lstm):
    def forward(self, tokens, lengths):
        packed = pack_padded_sequence(self.tokens(tokens), lengths, True, enforce_sorted=False)
        _, (last, _) = self.lstm(packed)
        return self.head(torch.cat([last[-2], last[-1]], 1))


class AsksForTf32(nn.Module):
    """As transformers does under `tf32=True`."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(64, 64, 3), nn.Linear(64 * 6 * 6, 3)
        self.ask()

    def ask(self):
        torch.backends.fp32_precision = "tf32"

    def forward(self, image):
        return self.head(self.conv(image).flatten(1))


def resnet18():
    import torchvision

    return torchvision.models.resnet18(num_classes=3)


def vit():
    import torchvision

    model = torchvision.models.VisionTransformer(16, 4, 2, 2, 16, 32, num_classes=3)
    nn.init.normal_(model.heads.head.weight)  # it starts at zero, which any file would match
    return model


class AtThreeScales(nn.Module):
    """One export for ordinary, very large and very small logits. Each is judged by itself."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        logits = self.inner(x)
        return {"logits": logits, "large": logits * 1e8, "small": logits * 1e-12}


class Scaled(nn.Module):
    def __init__(self, inner, scale):
        super().__init__()
        self.inner, self.scale = inner, scale

    def forward(self, x):
        return self.inner(x) * self.scale


def faster_rcnn():
    from torchvision.models import detection
    from torchvision.ops import MultiScaleRoIAlign

    backbone = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.Tanh())
    backbone.out_channels = 8
    return detection.FasterRCNN(
        backbone,
        min_size=32,
        max_size=64,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((16,),), ((1.0,),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 2, 2),
        box_head=detection.faster_rcnn.TwoMLPHead(32, 16),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(16, 3),
        _skip_resize=True,
    )


class Spots(nn.Module):
    """A detector in a few lines: the brightest places of each image, the best first."""

    def __init__(self, threshold=-100.0, ceiling=100.0):
        super().__init__()
        self.conv, self.threshold, self.ceiling = nn.Conv2d(3, 5, 8, 8), threshold, ceiling

    def forward(self, images):
        found = []
        for image in images:
            places = self.conv(image[None])[0].flatten(1).T
            places = places[places[:, 0] > self.threshold]
            scores, order = places[:, 0].sort(descending=True)
            scores = scores.clamp(max=self.ceiling)
            found.append({"boxes": places[order, 1:][:4], "scores": scores[:4]})
        return found


class RareBranch(Linear):
    def forward(self, x):
        if x.max() > 20:
            return self.head(x).flip(1)
        return self.head(x)


class RareBranchBeyondScripting(Linear):
    def forward(self, x, **_):
        if x.max() > 20:
            return self.head(x).flip(1)
        return self.head(x)


class AnswersInItsBuffer(Linear):
    """Both sides of its branch run the same lines, and differ only in what they leave there."""

    def __init__(self):
        super().__init__()
        self.register_buffer("answer", torch.zeros(64, 3), persistent=False)

    def forward(self, x):
        gain = 0.01 if x.max() > 10 else 1.0
        return self.answer[: x.shape[0]].copy_(super().forward(x * gain))


class ReadsItsBuffer(Linear):
    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.zeros(2), persistent=False)

    def forward(self, x):
        self.peak[:1].copy_(x.max())
        return super().forward(x * (0.01 if self.peak.sum() > 10 else 1.0))


class SentinelBranch(Linear):
    """The rare row is no extreme of any kind, and no batch but its own takes the branch."""

    def forward(self, x, **_):
        if (x[:, 0] == 0.25).all():
            return self.head(x).flip(1)
        return self.head(x)


class Asserts(Linear):
    def forward(self, x, **_):
        assert x.isfinite().all()
        return self.head(x)


class WrongOnRareRows(Linear):
    """No Python branch: the operation that is exported wrongly counts for one value only."""

    def forward(self, x):
        extra = summed_pairs(x.reshape(-1, 1, 2, 3)).flatten(1)
        return self.head(x) + extra * (x[:, :1] == 0.25)


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(20, 4), nn.Linear(4, 3)

    def logits(self, tokens):
        return self.head(self.tokens(tokens).mean(1))

    def forward(self, tokens):
        return self.logits(tokens)


class WrongOnPadding(Bag):
    def forward(self, tokens):
        logits = self.logits(tokens)
        extra = summed_pairs(self.tokens(tokens[:, :2])[:, None]).flatten(1)[:, :1]
        return logits + extra * (tokens == 0).any(1, keepdim=True)


class ByLength(Bag):
    def __init__(self, low=0, high=1000):
        super().__init__()
        self.low, self.high = low, high

    def forward(self, tokens):
        if tokens.shape[1] < self.low or tokens.shape[1] > self.high:
            return self.logits(tokens).flip(1)
        return self.logits(tokens)


class ByLengthBeyondScripting(ByLength):
    def forward(self, tokens, **_):
        return super().forward(tokens)


class ByBatchSize(Linear):
    def __init__(self, sizes):
        super().__init__()
        self.sizes = sizes

    def forward(self, x, **_):
        return self.head(x) * (2 if len(x) in self.sizes else 1)


class Convolves(Bag):
    """Fails on fewer than four tokens."""

    def forward(self, tokens):
        return self.head(functional.max_pool1d(self.tokens(tokens).transpose(1, 2), 4, 1).mean(2))


class DividesByNumber(Bag):
    def forward(self, tokens, length):
        return self.head(self.tokens(tokens).sum(1) / length)


class TimeFirst(Bag):
    def forward(self, tokens):
        return self.logits(tokens.T)


class Masked(Bag):
    def forward(self, input_ids, attention_mask):
        hidden = self.tokens(input_ids) * attention_mask[..., None]
        return {"logits": self.head(hidden.sum(1)), "hidden": hidden}


class OneAtATime(Linear):
    def forward(self, x):
        return self.head(x.view(1, 6))


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 3, 3, padding=1)

    def forward(self, image):
        features = self.conv(image)
        return features.mean((2, 3)), features


@dataclasses.dataclass
class Answer:
    logits: torch.Tensor
    parts: tuple
    absent: torch.Tensor | None = None
    version: int = 2


class Structured(Linear):
    def forward(self, sides, positive, ignored=None):
        x = torch.cat([sides["left"], sides["right"]], 1)
        logits = self.head(x)
        return Answer(logits, (logits.argmax(1), positive & (logits[:, 0] > 0)))


class AwkwardNames(nn.Module):
    """Its names are those of a weight, of operations, of an input and of a builtin."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6, 3))

    def forward(self, input, unused):
        logits = (input["left"] @ self.weight[:3]).relu() + input["right"].mean()
        same = logits * 2
        return {"relu": logits, "weight": same, "class": same, "input_left": input["left"]}


class Counts(Linear):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.head(x) * self.calls


class Unexportable(Linear):
    def forward(self, x):
        return self.head(torch.special.bessel_j0(x))


class Cancels(Linear):
    """Loses three digits to cancellation, in PyTorch as anywhere."""

    def forward(self, x):
        return (self.head(x + 3000) - self.head(torch.full_like(x, 3000))).float()


class Offset(Linear):
    def forward(self, x):
        return self.head(x) + 1e5


def double_the_head(model, factor=2):
    model.head.weight.data *= factor


def only_the_head(model):
    return nn.Sequential(model.head, nn.Flatten(0))


def write_vocabulary(folder, name="tokenizer/vocab.txt"):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text("ant\nbee\n")
