"""torchvision's Mask R-CNN, and the objective for detectors with its interface."""

import json
from collections.abc import Sequence
from typing import Any, cast

import torch
import torchmetrics
from torch import Tensor, nn

from trainrelay.errors import RecipeError, suggestion
from trainrelay.extras import require
from trainrelay.model_zoo._readers.files import as_path, read_text

torchvision = require("torchvision", "vision")
require("pycocotools", "vision")

# torchmetrics defines this name only where torchvision is installed.
from torchmetrics.detection import MeanAveragePrecision  # noqa: E402

_models = torchvision.models.detection


def mask_rcnn(
    classes: int,
    masks: bool = True,
    backbone: str = "resnet50",
    frozen_norm: bool = True,
    **args: Any,
) -> nn.Module:
    """`classes` counts the background. Without `masks` this is Faster R-CNN."""
    resnets = torchvision.models.list_models(torchvision.models, include="*resne*")
    if backbone not in resnets and (backbone := _architecture(backbone)) not in resnets:
        raise RecipeError(f"torchvision has no ResNet {backbone!r}{suggestion(backbone, resnets)}")
    features = _models.backbone_utils.resnet_fpn_backbone(
        backbone_name=backbone,
        weights=None,
        norm_layer=torchvision.ops.FrozenBatchNorm2d if frozen_norm else nn.BatchNorm2d,
        trainable_layers=5,
    )
    detector = _models.MaskRCNN if masks else _models.FasterRCNN
    model: Any = detector(features, classes, **args)
    usual = model.transform
    model.transform = _NormalizeAndPad(0, 0, usual.image_mean, usual.image_std)
    return cast(nn.Module, model)


def _architecture(name: str) -> str:
    """timm's ResNets have torchvision's names, so timm/resnet50.a1_in1k is resnet50."""
    if (folder := as_path(name)).is_dir():
        try:
            return str(json.loads(read_text(folder / "config.json"))["architecture"])
        except (ValueError, KeyError, TypeError):
            raise RecipeError(f"{folder} is no timm model: see its config.json") from None
    return name.rpartition("/")[2].partition(".")[0]


class _NormalizeAndPad(_models.transform.GeneralizedRCNNTransform):  # type: ignore[misc,name-defined]
    """torchvision's transform, less the two steps that round to whole pixels.

    Its resizing computes the new size in float64, but in float32 when exported. Its pasting of
    masks truncates boxes. In both, a rounding error makes the export differ by a row of pixels.
    """

    def resize(
        self, image: Tensor, target: dict[str, Tensor] | None = None
    ) -> tuple[Tensor, dict[str, Tensor] | None]:
        return image, target

    def postprocess(
        self,
        result: list[dict[str, Tensor]],
        image_shapes: list[tuple[int, int]],
        original_image_sizes: list[tuple[int, int]],
    ) -> list[dict[str, Tensor]]:
        return result


class _AveragePrecision(MeanAveragePrecision):
    def __init__(self, masks: bool, max_detections: int) -> None:
        super().__init__(
            iou_type=("bbox", "segm") if masks else "bbox",
            max_detection_thresholds=[1, 1, max_detections],
            extended_summary=True,
        )
        self.warn_on_many_detections = False

    def compute(self) -> dict[str, Tensor]:
        found = super().compute()
        boxes = "bbox_" if "segm" in self.iou_type else ""
        # pycocotools gives -1 where there is nothing to find, which would pass for a score.
        at_50 = found[f"{boxes}map_50"].masked_fill(found[f"{boxes}map_50"] < 0, torch.nan)
        figures = {"map": _mean_precision(found, boxes), "map_50": at_50}
        return figures | {"mask_map": _mean_precision(found, "segm_")} if boxes else figures


def _mean_precision(found: dict[str, Tensor], prefix: str) -> Tensor:
    """pycocotools' own mean is -1 for any limit on detections but 100."""
    if f"{prefix}precision" not in found:
        return torch.tensor(torch.nan)
    of_any_size = found[f"{prefix}precision"][..., 0, -1]
    return of_any_size[of_any_size > -1].mean().float()


class Detection:
    """Batches are `(images, targets)`, two lists. In training the model returns its losses.

    Every detection is scored, or else the best `max_detections` of each class in an image.
    """

    def __init__(self, masks: bool = True, max_detections: int | None = None) -> None:
        if max_detections is not None and max_detections < 1:
            raise RecipeError(f"Detection's max_detections must be 1 or more, not {max_detections}")
        self.masks = masks
        self.max_detections = max_detections

    def inputs(self, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (list(batch[0]),), {}

    def loss(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        images, targets = batch
        losses: dict[str, Tensor] = model(list(images), [*map(_without_crowds, targets)])
        return losses

    def weight(self, batch: Any) -> int:
        """How many images there are: only the model knows the boxes that its losses average."""
        return len(batch[0])

    def metrics(self) -> dict[str, torchmetrics.Metric]:
        return {"map": _AveragePrecision(self.masks, self.max_detections or 2**31 - 1)}

    def score(self, metrics: dict[str, torchmetrics.Metric], outputs: Any, batch: Any) -> None:
        for found, image, target in zip(outputs, *batch, strict=True):
            found = {**found, "boxes": found["boxes"].float(), "scores": found["scores"].float()}
            if self.masks:
                masks, sides = found["masks"].float(), image.shape[-2:]
                if masks.shape[-2:] != sides:
                    masks = _models.roi_heads.paste_masks_in_image(masks, found["boxes"], sides)
                found["masks"] = masks[:, 0] > 0.5
                target = {**target, "masks": target["masks"].bool()}
            metrics["map"].update([found], [target])

    def align(
        self, outputs: Any, batch: Any, inputs: Sequence[Tensor], classes: Sequence[int]
    ) -> list[dict[str, Tensor]]:
        """The outputs of a version that saw `inputs`, in the pixels and the classes of `batch`.

        `classes` has the batch's index for each of that version's.
        """
        aligned = []
        for found, image, seen in zip(outputs, batch[0], inputs, strict=True):
            size, own = image.shape[-2:], seen.shape[-2:]
            scale = torch.tensor([size[1] / own[1], size[0] / own[0]] * 2, dtype=torch.float64)
            labels = torch.tensor(classes)[found["labels"]]
            aligned.append({**found, "boxes": found["boxes"] * scale, "labels": labels})
            if "masks" in found and found["masks"].shape[-2:] == own:
                aligned[-1]["masks"] = nn.functional.interpolate(
                    found["masks"], size, mode="bilinear"
                )
        return aligned


def _without_crowds(target: dict[str, Tensor]) -> dict[str, Tensor]:
    if "iscrowd" not in target:
        return target
    single = target["iscrowd"] == 0
    return {key: target[key][single] for key in ("boxes", "labels", "masks") if key in target}
