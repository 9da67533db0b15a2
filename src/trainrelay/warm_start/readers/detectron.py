"""Plain pickles, such as Detectron's. Caffe2 blobs get Detectron2's names and class order."""

import re
from dataclasses import replace
from pathlib import Path

import torch

from trainrelay.recipe.sections.warm_start import WarmStartConfig
from trainrelay.warm_start.readers import pytorch, unpickle
from trainrelay.warm_start.readers.base import FileHead, WeightsReader
from trainrelay.warm_start.weights import Weights

_BLOB = re.compile(
    r"(?P<layer>.+?)(?:_(?P<norm>bn|gn))?"
    r"_(?P<role>w|b|s|rm|riv|gamma|beta|running_mean|running_var)"
)
_ROLES = {
    **dict.fromkeys(("w", "s", "gamma"), "weight"),
    **dict.fromkeys(("b", "beta"), "bias"),
    "rm": "running_mean",
    "riv": "running_var",
}
# Each name is only as long as is certain. Matching by suffix finds the rest.
_LAYERS = {
    r"(?:res_)?conv1": "stem.conv1",
    r"res(\d)_(\d+)_branch1": r"res\1.\2.shortcut",
    r"res(\d)_(\d+)_branch2a": r"res\1.\2.conv1",
    r"res(\d)_(\d+)_branch2b": r"res\1.\2.conv2",
    r"res(\d)_(\d+)_branch2c": r"res\1.\2.conv3",
    r"pred|fc1000": "linear",
    r"fpn_inner_res(\d)_\d+_sum(?:_lateral)?": r"fpn_lateral\1",
    r"fpn_res(\d)_\d+_sum": r"fpn_output\1",
    r"conv_rpn(?:_fpn2)?": "rpn_head.conv",
    r"rpn_cls_logits(?:_fpn2)?": "rpn_head.objectness_logits",
    r"rpn_bbox_pred(?:_fpn2)?": "rpn_head.anchor_deltas",
    r"fc6": "box_head.fc1",
    r"fc7": "box_head.fc2",
    r"head_conv(\d+)": r"box_head.conv\1",
    r"_(?:\[mask\]|mask)_fcn(\d+)": r"mask_head.mask_fcn\1",
    r"conv5_mask": "mask_head.deconv",
    r"mask_fcn_logits": "mask_head.predictor",
    r"conv_fcn(\d+)": r"keypoint_head.conv_fcn\1",
    r"kps_(score(?:_lowres)?)": r"keypoint_head.\1",
}


class PickleReader(WeightsReader):
    endings = (".pkl",)
    loads_whole_file = has_entries = True

    def recognizes(self, head: FileHead) -> bool:
        return bool(re.match(rb"\x80[\x02-\x05]|\(d|\}|ccollections", head.first_bytes))

    def read(self, path: Path, settings: WarmStartConfig) -> Weights:
        weights = pytorch.unwrap(unpickle.load_plain(path), path, settings)
        names = weights.tensors
        is_caffe2 = any(name.endswith("_w") for name in names) and "." not in "".join(names)
        return _from_caffe2(weights) if is_caffe2 else weights


def _from_caffe2(weights: Weights) -> Weights:
    tensors = {}
    for blob, tensor in weights.tensors.items():
        if blob.endswith("_momentum"):
            continue
        if not (parts := _BLOB.fullmatch(blob)):
            tensors[blob] = tensor
            continue
        layer = _layer(parts["layer"])
        module = f"{layer}.norm" if parts["norm"] else layer
        tensors[f"{module}.{_ROLES.get(parts['role'], parts['role'])}"] = _reorder(layer, tensor)
        if parts["norm"] == "bn":
            # Detectron folds the statistics into the scale and the bias, and stores none.
            tensors.setdefault(f"{module}.running_mean", torch.zeros_like(tensor))
            tensors.setdefault(f"{module}.running_var", torch.ones_like(tensor))
    return replace(weights, tensors=tensors, ordered=False)


def _layer(name: str) -> str:
    matches = ((re.fullmatch(pattern, name), module) for pattern, module in _LAYERS.items())
    return next((found.expand(module) for found, module in matches if found), name)


def _reorder(layer: str, tensor: torch.Tensor) -> torch.Tensor:
    """Detectron has the background first. Detectron2 scores it last and gives it no box or mask."""
    if layer == "cls_score":
        return tensor.roll(-1, 0)
    if layer == "bbox_pred":
        return tensor[4:]
    return tensor[1:] if layer == "mask_head.predictor" else tensor
