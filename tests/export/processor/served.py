"""Processors as a user would write them. Each is right with its defaults."""

import io
import json
import os
from pathlib import Path

import numpy as np


class Classifier:
    def __init__(self, classes, softmax_axis=1, threshold=None):
        self.classes, self.softmax_axis, self.threshold = classes, softmax_axis, threshold

    def postprocess(self, outputs, rows):
        odds = np.exp(next(iter(outputs.values())))
        chances = odds / odds.sum(self.softmax_axis, keepdims=True)
        picks = chances.argmax(1)
        if self.threshold:
            picks = np.where(chances[:, -1] > self.threshold, len(self.classes) - 1, picks)
        return [
            {"label": self.classes[pick], "score": each[pick]}
            for pick, each in zip(picks, chances, strict=True)
        ]


class Table(Classifier):
    fields = {"age": "number?", "visits": "integer", "plan": "string?"}

    def __init__(self, mean=40.0, fill=40.0, by_batch=False, **args):
        super().__init__(**args)
        self.mean, self.fill, self.by_batch = mean, fill, by_batch

    def preprocess(self, rows):
        ages = np.array([self.fill if row["age"] is None else row["age"] for row in rows])
        ages = (ages - (ages.mean() if self.by_batch else self.mean)) / 12.3
        visits = np.array([row["visits"] for row in rows]) / 7
        return np.stack([ages, visits, [row["plan"] == "007" for row in rows]], 1)


class FromFile(Table):
    def __init__(self, file="fitted.json", **args):
        super().__init__(**json.loads((Path(__file__).parent / file).read_text()), **args)


class ReadsLogits(Table):
    def postprocess(self, outputs, rows):
        return super().postprocess({"output": outputs["logits"]}, rows)


class Needy(Table):
    def __init__(self, module=None, variable=None, exit=False, **args):
        super().__init__(**args)
        self.module, self.exit = module, exit
        self.home = variable and os.environ[variable]

    def preprocess(self, rows):
        if self.exit:
            os._exit(7)
        __import__(self.module or "math")
        return super().preprocess(rows)


class Pictures(Classifier):
    fields = {"image": "bytes"}

    def __init__(self, size=8, resample="BILINEAR", bgr=False, exif=True, **args):
        super().__init__(**args)
        self.size, self.resample, self.bgr, self.exif = size, resample, bgr, exif

    def pixels(self, row):
        from PIL import Image, ImageOps

        image = Image.open(io.BytesIO(row["image"]))
        image = ImageOps.exif_transpose(image) if self.exif else image
        if self.size:
            image = image.resize((self.size, self.size), Image.Resampling[self.resample])
        return np.asarray(image).transpose(2, 0, 1)[:: -1 if self.bgr else 1] / 255

    def preprocess(self, rows):
        return np.stack([self.pixels(row) for row in rows])


class Masks(Pictures):
    def postprocess(self, outputs, rows):
        return [{"mask": each.argmax(0), "classes": self.classes} for each in outputs["output"]]


class Boxes(Pictures):
    def preprocess(self, rows):
        [row] = rows
        return self.pixels(row)

    def postprocess(self, outputs, rows):
        return [{"points": outputs["points"], "scores": outputs["scores"]}]


class Words(Classifier):
    fields = {"text": "string"}

    def __init__(self, longest=12, pad_to=0, pad_id=0, attends=True, **args):
        super().__init__(**args)
        self.attends = attends
        self.longest, self.pad_to, self.pad_id = longest, pad_to, pad_id

    def preprocess(self, rows):
        tokens = [[len(word) for word in row["text"].split()][: self.longest] for row in rows]
        width = max(self.pad_to, *map(len, tokens))
        return {
            "ids": [each + [self.pad_id] * (width - len(each)) for each in tokens],
            "mask": [
                [self.attends and place < len(each) for place in range(width)] for each in tokens
            ],
        }


class Driving:
    """`calls` is how it batches: once, each row by itself, or each row beside a variant of it."""

    fields = Table.fields

    def __init__(self, calls="once", jitter=False, **args):
        self.table, self.calls, self.jitter = Table(**args), calls, jitter

    def predict(self, run, rows):
        inputs = self.table.preprocess(rows)
        if self.calls == "once":
            logits = run(inputs)["output"]
        elif self.calls == "by_row":
            logits = np.concatenate([run(row[None])["output"] for row in inputs])
        else:
            both = run(np.concatenate([inputs, inputs * 1.01]))["output"]
            logits = (both[: len(rows)] + both[len(rows) :]) / 2
        if self.jitter:
            logits = logits + np.random.default_rng().normal(size=logits.shape)
        return self.table.postprocess({"output": logits}, rows)
