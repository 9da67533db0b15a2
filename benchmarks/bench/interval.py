"""What the interval adds to the pass that scores a challenger and a champion.

The models are small, since the interval's cost does not depend on the model and the pass's does.
"""

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset
from torchmetrics.classification import BinaryAUROC

from benchmarks.bench.results import Result, Target, interleaved, timed
from trainrelay.artifact.runner import OnnxRunner, choose_provider
from trainrelay.evaluation.comparison.paired_pass import PairedPass
from trainrelay.evaluation.scores import Predictor, score_predictors
from trainrelay.export.reference_model import ReferenceModel
from trainrelay.model_zoo.objectives import Classification
from trainrelay.recipe.code.builder import Builder
from trainrelay.recipe.load import load
from trainrelay.recipe.sections.promote import PromoteConfig
from trainrelay.registry.scoring.batches import PromotionBatches
from trainrelay.reproducibility.seeding import reseed

PLAIN, INTERVAL, SLICES = "the figures alone", "with the interval", "and slices by class"
RECIPE = """\
name: interval
model: {{target: "{here}:{kind}_model"}}
objective: {{target: "{here}:{objective}"}}
data:
  train: &rows {{target: "{here}:{kind}_rows", args: {{count: {count}}}}}
  val: *rows
  collate: {collate}
train: {{epochs: 1}}
"""
# The title, the kind of model and data, the rows, the objective and the monitored metric.
CASES = [
    ("a two-layer MLP, accuracy", "table", 20_000, "Classification", "accuracy"),
    ("a two-layer MLP, the zoo's AUROC", "table", 20_000, "Classification", "auroc"),
    ("a two-layer MLP, torchmetrics' exact AUROC", "table", 20_000, "ExactAuroc", "auroc"),
    ("a small CNN at 32 pixels, accuracy", "image", 5000, "Classification", "accuracy"),
    ("a small text model at many lengths, accuracy", "text", 2000, "Classification", "accuracy"),
]


def table_model():
    return nn.Sequential(nn.Linear(30, 128), nn.ReLU(), nn.Linear(128, 2))


def table_rows(count):
    return TensorDataset(torch.randn(count, 30), torch.randint(2, (count,)))


def image_model():
    layers = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 64, 3), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def image_rows(count):
    return TensorDataset(torch.randn(count, 3, 32, 32), torch.randint(10, (count,)))


class TextModel(nn.Module):
    """Two of the feed-forward blocks of BERT-Tiny, without its attention."""

    def __init__(self):
        super().__init__()
        blocks = [[nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128)] for _ in range(2)]
        self.body = nn.Sequential(nn.Embedding(1000, 128), *blocks[0], *blocks[1])
        self.head = nn.Linear(128, 4)

    def forward(self, tokens):
        return self.head(self.body(tokens).mean(1))


def text_model():
    return TextModel()


def text_rows(count):
    lengths = torch.randn(count).mul(0.5).add(3).exp().int().add(2).tolist()
    return [(torch.randint(1000, (length,)), length % 4) for length in lengths]


def pad(samples):
    tokens, labels = zip(*samples, strict=True)
    return pad_sequence(tokens, batch_first=True), torch.tensor(labels)


class ExactAuroc(Classification):
    def metrics(self):
        return {"auroc": BinaryAUROC()}

    def score(self, metrics, outputs, batch):
        metrics["auroc"].update(outputs.softmax(1)[:, 1], batch[1])


class File(Predictor):
    def __init__(self, model, example, path):
        axes = {"x": {0: "batch", 1: "length"} if example.dtype == torch.long else {0: "batch"}}
        torch.onnx.export(model, example, path, input_names=["x"], dynamic_axes=axes, dynamo=False)
        self.run = OnnxRunner(path, ["x"], choose_provider("cpu", False), torch.get_num_threads())

    def predict(self, batch):
        reseed(0, "score", batch.number)
        return torch.from_numpy(self.run([batch.shared.tensors[0].numpy()])[0])


def measure(scratch, quick):
    for title, kind, count, objective, metric in CASES:
        count = 300 if quick else count
        collate = f'{{ref: "{__name__}:pad"}}' if kind == "text" else "null"
        values = {"kind": kind, "count": count, "objective": objective, "collate": collate}
        (recipe := scratch / "recipe.yaml").write_text(RECIPE.format(here=__name__, **values))
        samples = _measure_case(load(recipe, []), scratch, metric, 1 if quick else 5)
        title = f"Scoring two versions of {title}, on {count:,} rows"
        # An exact AUROC sorts every row again for each block. Beside so small a model that takes
        # more than a fifth, as docs/promotion.md says, so it is shown and held to no target.
        targets = [] if objective == "ExactAuroc" else [Target(PLAIN, 1.2, INTERVAL)]
        yield Result(title, "ms", samples, targets)


def _measure_case(loaded, scratch, metric, rounds):
    reference = ReferenceModel.untrained(Builder(loaded, loaded.stages[0]))
    batches, objective = PromotionBatches(reference, with_raw=False), reference.objective
    [example] = next(iter(batches)).shared.tensors
    models = reference.model, reference.builder.build("model").eval()
    files = [File(model, example, scratch / f"{n}.onnx") for n, model in enumerate(models)]

    def plain():
        for scores in score_predictors(files, batches, objective):
            scores.compute()

    def compared(**promote):
        settings = PromoteConfig(confidence=0.95, **promote)
        paired = PairedPass(objective, {"metric": metric, "mode": "max"}, settings, 0, None)
        for scores in paired.score(files, batches):
            scores.compute()
        assert (found := paired.result()).margin is not None, found.problem

    contestants = {
        PLAIN: lambda: timed(plain),
        INTERVAL: lambda: timed(compared),
        SLICES: lambda: timed(lambda: compared(slices="class")),
    }
    return interleaved(contestants, rounds)
