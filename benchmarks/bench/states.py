"""Models with their optimizers. They need only torch, as on a bare GPU box."""

import torch
from torch import nn

from trainrelay import tree


def _convolution(inputs, outputs, size, stride=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return layer, nn.BatchNorm2d(outputs)


class _Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.body = nn.Sequential(
            *_convolution(inputs, width, 1),
            nn.ReLU(),
            *_convolution(width, width, 3, stride),
            nn.ReLU(),
            *_convolution(width, 4 * width, 1),
        )
        self.skip = nn.Sequential(
            *(_convolution(inputs, 4 * width, 1, stride) if inputs != 4 * width else ())
        )

    def forward(self, x):
        return (self.body(x) + self.skip(x)).relu()


class ResNet50(nn.Module):
    def __init__(self, classes=1000, width=64):
        super().__init__()
        layers, inputs = [*_convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], width
        for level, blocks in enumerate((3, 4, 6, 3)):
            for block in range(blocks):
                layers.append(_Bottleneck(inputs, width << level, 2 if level and not block else 1))
                inputs = 4 * width << level
        self.backbone = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = nn.Linear(inputs, classes)

    def forward(self, images):
        return self.head(self.backbone(images))


def resnet(quick, classes=1000):
    return ResNet50(classes, 2 if quick else 64)


def blocks(count, numbers):
    return nn.ParameterList(torch.rand(numbers) for _ in range(count))


def with_adamw(model, stepped=True):
    """The objects to save. An optimizer has no state before its first step."""
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    if stepped:
        for each in optimizer.param_groups[0]["params"]:
            each.grad = torch.rand_like(each)
        optimizer.step()
        optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def state_of(objects):
    return {name: each.state_dict() for name, each in objects.items()}


def size_of(objects):
    return sum(each.nbytes for each in tree.tensors(state_of(objects)))


@torch.no_grad()
def change(objects):
    """As a step would, so that no save can skip a shard."""
    optimizer = objects["optimizer"]
    for parameter, state in optimizer.state.items():
        for tensor in (parameter, *state.values()):
            tensor += 1e-3
