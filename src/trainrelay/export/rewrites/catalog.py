"""Every rewrite and its reason. To add one, list it here and in docs/export.md.

A rewrite holds only while an exporter runs the model. The gate then compares the file with the
unchanged model, so a rewrite that is wrong for some model leads to a refusal and nothing worse.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn

from trainrelay.export.gate.frozen_branches import ValueReads
from trainrelay.export.reference_model import Watcher
from trainrelay.export.rewrites import experts, operations, packed_sequences
from trainrelay.export.rewrites.base import Rewrite, replacing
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
        "packed_sequences",
        "the exporters lose the lengths, or fix them at those of their example",
        packed_sequences.fits,
        packed_sequences.applied,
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
        "the exporters have no cummax, cummin or cumprod",
        {"cummax": operations.cummax, "cummin": operations.cummin, "cumprod": operations.cumprod},
    ),
    replacing(
        "cdist", "the exporters know only the Euclidean distance", {"cdist": operations.cdist}
    ),
    replacing(
        "scatter_mean",
        "ONNX cannot scatter with a mean, and the exporter writes another reduction in its place",
        {"scatter_reduce": operations.scatter_reduce},
    ),
)


def sets_to_try(signature: Signature, format: str) -> list[tuple[Rewrite, ...]]:
    """The rewrites of each attempt, in order. An empty set is the unchanged model."""
    reference = signature.reference
    reference.outputs(signature.example(), seen := ValueReads())
    called = {site.operation for site in seen.operations}
    fitting = tuple(r for r in REWRITES if format in r.formats and r.fits(reference.model, called))
    sets = [tuple(each for each in fitting if each.first), fitting, ()]
    return [each for index, each in enumerate(sets) if each not in sets[:index]]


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
