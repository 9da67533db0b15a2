"""Turns a client's rows into the model's input, and its output into named answers.

This file ships with each version and runs where the model is served, so it imports neither torch
nor your other files. trainrelay checks that it gives the very tensors that the data set gives.
"""

from typing import Any

import numpy as np


class Arms:
    fields = {"x": "number", "y": "number"}

    def __init__(self, classes: list[str]) -> None:
        self.classes = classes

    def preprocess(self, rows: list[dict[str, Any]]) -> Any:
        return np.array([[row["x"], row["y"]] for row in rows])

    def postprocess(self, outputs: dict[str, Any], rows: list[Any]) -> list[dict[str, Any]]:
        logits = outputs["output"]
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        chances = odds / odds.sum(axis=1, keepdims=True)
        return [{"label": self.classes[each.argmax()], "score": each.max()} for each in chances]
