"""The user's processors. Each makes the same six numbers, or a bag of words, from another field."""

import numpy as np


class Classifier:
    fields = {"x": "json"}

    def __init__(self, classes, mean=0.0):
        self.classes, self.mean = classes, mean

    def preprocess(self, rows):
        return np.array([row["x"] for row in rows], np.float32) - np.float32(self.mean)

    def postprocess(self, outputs, rows):
        [logits] = outputs.values()
        shares = np.exp(logits - logits.max(1, keepdims=True))
        return [{"label": self.classes[own.argmax()], "score": 1 / own.sum()} for own in shares]


class Words(Classifier):
    fields = {"text": "string"}

    def __init__(self, classes, vocabulary, strict=False):
        self.classes, self.vocabulary, self.strict = classes, vocabulary, strict

    def preprocess(self, rows):
        if self.strict and any(row["text"] not in self.vocabulary for row in rows):
            raise ValueError("an unknown word")
        return np.array([[row["text"] == w for w in self.vocabulary] for row in rows], np.float32)


class Stripes(Classifier):
    fields = {"image": "bytes"}

    def __init__(self, classes, size):
        self.classes, self.step = classes, 12 // size

    def preprocess(self, rows):
        images = np.array([np.frombuffer(row["image"], np.float32).reshape(12, 12) for row in rows])
        return np.ascontiguousarray(images[:, :: self.step, :: self.step])


class Regressor(Classifier):
    def __init__(self, scale):
        self.scale, self.mean = scale, 0.0

    def postprocess(self, outputs, rows):
        [scaled] = outputs.values()
        return [{"value": 100 + self.scale * float(own)} for own in scaled[:, 0]]


class DrivingRegressor(Regressor):
    """It calls the model once for each row."""

    postprocess = None

    def predict(self, run, rows):
        outputs = [run(self.preprocess([row])) for row in rows]
        return [Regressor.postprocess(self, each, rows)[0] for each in outputs]
