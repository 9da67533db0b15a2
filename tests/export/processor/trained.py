"""The data sets and models that the processors in served.py must agree with."""

import io
import json

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from trainrelay.model_zoo.objectives import MeanScore


class Customers:
    """Three rows of 500 have no age."""

    classes = ["ant", "bee", "wasp"]
    fitted = {"mean": torch.tensor(40.0)}

    def __init__(self, count=24, processor=None):
        self.count, self.processor = count, processor

    def __len__(self):
        return self.count

    def raw(self, index):
        age = float("nan") if index in (203, 377, 498) else 18.3 + (index * 37) % 50
        return {"age": age, "visits": np.int64(index % 11), "plan": f"00{index % 8}", "id": index}

    def __getitem__(self, index):
        row = self.raw(index)
        if self.processor:
            return torch.tensor(self.processor.preprocess([row])[0]).float(), index % 3
        values = torch.tensor([row["age"], float(row["visits"]), row["plan"] == "007"])
        scaled = (values.nan_to_num(40) - torch.tensor([40, 0, 0])) / torch.tensor([12.3, 7, 1])
        return scaled, index % 3


def some_customers():
    return Subset(
        Subset(ConcatDataset([Customers(30), Customers(30)]), torch.arange(59, 9, -1)),
        range(0, 40, 2),
    )


class CustomerStream(IterableDataset):
    classes = Customers.classes

    def __iter__(self):
        return map(Customers().__getitem__, range(20))

    def raw_rows(self):
        return map(Customers().raw, range(20))


def write_fitted(folder, dataset):
    (folder / "fitted.json").write_text(json.dumps({"mean": float(dataset.fitted["mean"])}))


class Photos(Customers):
    """Row 13 was taken with the camera on its side."""

    def __init__(self, size=8, masks=False):
        super().__init__()
        self.size, self.masks = size, masks

    def raw(self, index):
        pixels = np.random.default_rng(index).integers(0, 256, (11 + index % 3, 14, 3), np.uint8)
        exif, file = Image.Exif(), io.BytesIO()
        exif[0x0112] = 6 if index == 13 else 1
        Image.fromarray(pixels).save(file, "JPEG", exif=exif)
        return {"image": file.getvalue()}

    def __getitem__(self, index):
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(self.raw(index)["image"])))
        if self.size:
            image = image.resize((self.size, self.size), Image.Resampling.BILINEAR)
        pixels = torch.tensor(np.asarray(image)).permute(2, 0, 1) / 255
        return pixels, pixels.argmax(0) if self.masks else index % 3


class Sentences(Customers):
    """Only row 17 has more than 9 words."""

    def raw(self, index):
        count = 15 if index == 17 else 2 + index % 8
        return {"text": " ".join("x" * (1 + (index + n * n) % 9) for n in range(count))}

    def __getitem__(self, index):
        return torch.tensor([len(word) for word in self.raw(index)["text"].split()][:12]), index % 3


def pad(samples):
    ids = pad_sequence([each for each, _ in samples], batch_first=True)
    return ids, ids != 0, torch.tensor([label for _, label in samples])


def centre(samples):
    values = torch.stack([each for each, _ in samples])
    values[:, 0] -= values[:, 0].mean()
    return values, torch.tensor([label for _, label in samples])


def one_image(samples):
    return samples[0]


def linear(outputs=3):
    return nn.Linear(3, outputs)


def convnet():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 3))


def segmenter():
    return nn.Conv2d(3, 3, 1)


class Bag(nn.Module):
    def __init__(self, masks=True):
        super().__init__()
        self.embed, self.masks = nn.Embedding(10, 3), masks

    def forward(self, ids, mask):
        weights = mask[..., None] * 1.0 if self.masks else mask[..., None] * 0.0 + 1
        return (self.embed(ids) * weights).sum(1) / weights.sum(1)


class FirstWord(Bag):
    def forward(self, ids, mask):
        return super().forward(ids[:, :1], mask[:, :1])


class Detector(nn.Module):
    def forward(self, image):
        bright = image.mean(0) > 0.7
        return {"points": bright.nonzero(), "scores": image.mean(0)[bright]}


class Detection:
    def inputs(self, batch):
        return (batch[0],), {}

    def metrics(self):
        return {"found": MeanScore()}

    def score(self, metrics, outputs, batch):
        metrics["found"].update(torch.tensor([float(len(outputs["scores"]))]))
