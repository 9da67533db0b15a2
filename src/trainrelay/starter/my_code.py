"""The model and the data that recipe.yaml names. They are plain PyTorch: put yours here."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


class Net(nn.Sequential):
    def __init__(self, width: int = 32, classes: int = 3) -> None:
        super().__init__(
            nn.Linear(2, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, classes),
        )


class Spirals(TensorDataset):
    """Points on three spiral arms. A sample is (input, label)."""

    classes = ["red", "green", "blue"]  # shipped with each export

    def __init__(self, count: int, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        labels = torch.arange(count) % 3
        radius = 0.2 + torch.rand(count, generator=generator)
        angle = 2.1 * labels + 4 * radius + 0.3 * torch.randn(count, generator=generator)
        super().__init__(torch.stack([radius * angle.cos(), radius * angle.sin()], 1), labels)

    def raw(self, index: int) -> dict[str, float]:
        """The sample as a client would send it to the processor in my_processor.py."""
        x, y = self.tensors[0][index].tolist()
        return {"x": x, "y": y}
