"""Every rewrite and its reason. To add one, list it here and in docs/export.md.

A rewrite holds only while an exporter runs the model. The gate then compares the file with the
unchanged model, so a rewrite that is wrong for some model leads to a refusal and nothing worse.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from trainrelay.export.gate.op_watcher import CallSite, OpWatcher
from trainrelay.export.reference_model import Watcher
from trainrelay.export.rewrites import (
    double_precision,
    experts,
    operations,
    packed_sequences,
    selective_scan,
    tensor_len,
)
from trainrelay.export.rewrites.base import ReplacedOperations, Rewrite, replacing
from trainrelay.export.signature.signature import Signature

REWRITES = (
    Rewrite(
        "experts",
        "ONNX has no grouped product, and torch's own formats would need transformers to load",
        experts.fits,
        experts.applied,
        first=True,
    ),
    Rewrite(
        "selective_scan",
        "the exporters unroll Mamba's loop over time, which fixes the length",
        selective_scan.fits,
        selective_scan.applied,
        formats=("onnx", "torchscript"),
        first=True,
    ),
    Rewrite(
        "packed_sequences",
        "the exporters lose the lengths, or fix them at those of their example",
        packed_sequences.fits,
        packed_sequences.applied,
    ),
    Rewrite(
        "len",
        "len() of a tensor fixes its size at that of the exporter's example",
        tensor_len.fits,
        tensor_len.applied,
        formats=("onnx", "pt2"),
    ),
    replacing(
        "sigmoid",
        "ONNX Runtime's sigmoid is off by up to 2e-7, which is much for a result near zero",
        {
            "sigmoid": operations.sigmoid,
            "special_expit": operations.sigmoid,
            "sigmoid_": operations.sigmoid_,
            "log_sigmoid": operations.log_sigmoid,
        },
    ),
    replacing(
        "near_zero",
        "the exporters write log1p and expm1 as their formulas, which lose small values",
        {"log1p": operations.log1p, "expm1": operations.expm1},
    ),
    replacing(
        "adaptive_max_pool",
        "ONNX has no pooling into bins of unequal sizes",
        {f"adaptive_max_pool{n}d": partial(operations.adaptive_max_pool, n) for n in (1, 2, 3)},
    ),
    replacing(
        "order_statistics",
        "ONNX has no median, kthvalue or searchsorted",
        {
            "median": operations.median,
            "kthvalue": operations.kthvalue,
            "searchsorted": operations.searchsorted,
        },
    ),
    replacing(
        "cumulative",
        "the exporters have no cummax, cummin or cumprod, and their logcumsumexp underflows",
        {
            "cummax": operations.cummax,
            "cummin": operations.cummin,
            "cumprod": operations.cumprod,
            "logcumsumexp": operations.logcumsumexp,
        },
    ),
    replacing(
        "cdist", "the exporters know only the Euclidean distance", {"cdist": operations.cdist}
    ),
    replacing(
        "scatter_mean",
        "ONNX cannot scatter with a mean, and the exporter writes another reduction in its place",
        {"scatter_reduce": operations.scatter_reduce},
        # The unchanged file would pass on rows that happen to have no index twice.
        first=True,
    ),
    replacing(
        "index_add",
        "the tracing exporter loses all but one of the values for an index that comes twice",
        {"index_add": operations.index_add, "index_add_": operations.index_add_},
        first=True,
    ),
    replacing(
        "atan2",
        "the exporters' atan2 is wrong where an argument is zero",
        {"atan2": operations.atan2, "arctan2": operations.atan2},
        # Validation may have no such value, and a client may send one.
        first=True,
    ),
    replacing(
        "special_functions",
        "ONNX has no lgamma or hypot",
        {
            "lgamma": double_precision.lgamma,
            "special_gammaln": double_precision.lgamma,
            "hypot": double_precision.hypot,
        },
    ),
    replacing(
        "inverse",
        "ONNX cannot invert a matrix or solve a linear system",
        {
            "linalg_inv": double_precision.inverse,
            "inverse": double_precision.inverse,
            "linalg_solve": double_precision.solve,
        },
    ),
)


class _CalledOperations(OpWatcher):
    def __init__(self) -> None:
        self.names: set[str] = set()

    def observe(self, site: CallSite, arguments: Any, result: Any) -> Any:
        self.names.add(site.operation)
        return result


def sets_to_try(signature: Signature, format: str) -> list[tuple[Rewrite, ...]]:
    """The rewrites of each attempt, in order. An empty set is the unchanged model."""
    reference = signature.reference
    reference.outputs(signature.example(), called := _CalledOperations())
    named = (r for r in REWRITES if format in r.formats and r.fits(reference.model, called.names))
    fitting = tuple(each for each in named if _takes_effect(each, signature))
    sets = [tuple(each for each in fitting if each.first), fitting, ()]
    return [each for index, each in enumerate(sets) if each not in sets[:index]]


def _takes_effect(rewrite: Rewrite, signature: Signature) -> bool:
    """A replacement may leave every call to torch, as that of `cdist` does a Euclidean one."""
    reference = signature.reference
    if not isinstance(mode := rewrite.applied(reference.model), ReplacedOperations):
        return True
    try:
        reference.outputs(signature.example(), lambda _: mode)
    except Exception:  # it would fail in an exporter too, and take the other rewrites with it
        return False
    return mode.has_replaced


def rewriting(model: nn.Module, rewrites: Sequence[Rewrite], watcher: Watcher) -> Watcher:
    """`watcher` still sees the operations that the model asks for, and not their replacements."""

    @contextmanager
    def rewritten(inputs: Sequence[Tensor]) -> Iterator[None]:
        with ExitStack() as stack:
            for each in rewrites:
                stack.enter_context(each.applied(model))
            stack.enter_context(watcher(inputs))
            yield

    return rewritten if rewrites else watcher


def note(rewrite: Rewrite) -> str:
    return f"exported with rewrite {rewrite.name}: {rewrite.reason}"
