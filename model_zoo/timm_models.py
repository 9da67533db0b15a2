"""Any timm model as the `backbone` of a classifier or a segmenter. Images are RGB from 0 to 1."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from trainrelay.errors import RecipeError, suggestion
from trainrelay.extras import require
from trainrelay.model_zoo._normalize import Normalize
from trainrelay.model_zoo._readers.files import as_path
from trainrelay.runs.pinned import hub

timm = require("timm", "vision")


class Classifier(nn.Module):
    def __init__(self, name: str, classes: int, **args: Any) -> None:
        super().__init__()
        self.backbone = _create(name, num_classes=0, **args)
        self.normalize = _normalization(self.backbone)
        self.head = nn.Linear(self.backbone.head_hidden_size, classes)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.backbone(self.normalize(images)))
        return logits


class Segmenter(nn.Module):
    """A feature pyramid over the backbone's last `levels` stages, with logits for every pixel."""

    def __init__(
        self, name: str, classes: int, width: int = 128, levels: int = 4, **args: Any
    ) -> None:
        super().__init__()
        # timm's other feature wrappers rename the modules, so that published weights do not fit.
        features = _create(
            name, features_only=True, feature_cls="getter", out_indices=levels, **args
        )
        self.backbone, self.stages = features.model, list(features.out_indices)
        self.normalize = _normalization(self.backbone)
        self.head = _Pyramid(features.feature_info.channels(), width, classes)

    def forward(self, images: Tensor) -> Tensor:
        features = self.backbone.forward_intermediates(
            self.normalize(images), indices=self.stages, intermediates_only=True
        )
        return _resize(self.head(features), images)


class _Pyramid(nn.Module):
    def __init__(self, channels: list[int], width: int, classes: int) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(_block(count, width, 1) for count in reversed(channels))
        self.blends = nn.ModuleList(_block(width, width, 3) for _ in channels[1:])
        self.classify = nn.Conv2d(width, classes, 1)

    def forward(self, features: list[Tensor]) -> Tensor:
        merged, *finer = (
            lateral(level) for lateral, level in zip(self.laterals, features[::-1], strict=True)
        )
        for blend, level in zip(self.blends, finer, strict=True):
            merged = blend(level + _resize(merged, level))
        logits: Tensor = self.classify(merged)
        return logits


def _block(before: int, after: int, kernel: int) -> nn.Module:
    convolution = nn.Conv2d(before, after, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after), nn.ReLU())


def _resize(maps: Tensor, like: Tensor) -> Tensor:
    return functional.interpolate(maps, like.shape[-2:], mode="bilinear")


def _normalization(backbone: Any) -> nn.Module:
    return Normalize(backbone.pretrained_cfg["mean"], backbone.pretrained_cfg["std"])


def _create(name: str, **args: Any) -> Any:
    try:
        return timm.create_model(_timm_name(name), **args)
    except (RuntimeError, TypeError, ValueError, KeyError, OSError) as error:
        raise RecipeError(f"timm cannot build {name}: {error}") from None


def _timm_name(name: str) -> str:
    """`name` is one of timm's own, or a folder or a model on the Hub that timm has saved."""
    if "/" not in (short := name.removeprefix("timm/")) and timm.is_model(short):
        return short
    if (folder := as_path(name)).is_dir():
        hub.check_folder(folder, ["config.json"])
        return f"local-dir:{folder}"
    if name.startswith(("/", ".", "~")):
        raise RecipeError(f"there is no folder {name}")
    if "/" not in short:
        raise RecipeError(f"timm has no model {short!r}{suggestion(short, timm.list_models())}")
    return f"hf-hub:{name}"
