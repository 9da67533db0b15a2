"""scikit-learn's 8 by 8 handwritten digits, and a small CNN for them."""

import hashlib
from typing import ClassVar, Literal

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import Dataset

from trainrelay.errors import RecipeError, suggestion


class Digits(Dataset[tuple[Tensor, int]]):
    """Of every ten images, one is for `val`, one for `test` and the rest for `train`."""

    classes: ClassVar = [str(digit) for digit in range(10)]
    preprocessing: ClassVar = {"shape": [1, 8, 8], "divide_by": 16}

    def __init__(self, split: Literal["train", "val", "test"], noise: float = 0.0) -> None:
        places = {"val": [0], "test": [5], "train": [1, 2, 3, 4, 6, 7, 8, 9]}
        if split not in places:
            raise RecipeError(f"Digits has no split {split!r}{suggestion(split, places)}")
        digits = load_digits()
        chosen = [index for index in range(len(digits.target)) if index % 10 in places[split]]
        self.images = torch.tensor(digits.images[chosen] / 16, dtype=torch.float32).unsqueeze(1)
        self.labels: list[int] = digits.target[chosen].tolist()
        self.noise = noise

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self.images[index]
        if self.noise:
            image = image + self.noise * torch.randn_like(image)
        return image, self.labels[index]

    def fingerprint(self) -> str:
        return hashlib.sha256(self.images.numpy().tobytes() + str(self.labels).encode()).hexdigest()


class SmallCnn(nn.Module):
    def __init__(self, classes: int = 10, width: int = 16, dropout: float = 0.2) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Conv2d(width, 2 * width, 3, padding=1, bias=False),
            nn.BatchNorm2d(2 * width),
            nn.ReLU(),
            nn.MaxPool2d(2),
        )
        self.head = nn.Sequential(nn.Flatten(), nn.Dropout(dropout), nn.Linear(32 * width, classes))

    def forward(self, image: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(image))
        return logits
