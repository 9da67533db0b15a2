"""Takes over the non-persistent buffers that trainrelay saved because training had changed them."""

from collections.abc import Collection
from dataclasses import replace

from torch import nn

from trainrelay.checkpoint import non_persistent
from trainrelay.warm_start.report import LoadReport
from trainrelay.warm_start.weights import Weights


def load_buffers(model: nn.Module, weights: Weights, report: LoadReport) -> LoadReport:
    """Call it after `load_into`. Returns its report, with these buffers added."""
    others = weights.tensors.keys() - weights.buffers.keys()
    sources = {key: name for name in weights.buffers if (key := _key_for(name, others, report))}
    values = {key: weights.buffers[name] for key, name in sources.items()}
    loaded = {key: sources[key] for key in non_persistent.load_weights(model, values)}
    unused = [name for name in report.unused if name not in loaded.values()]
    return replace(report, loaded=report.loaded | loaded, unused=unused)


def _key_for(name: str, others: Collection[str], report: LoadReport) -> str | None:
    """A buffer goes where the nearest weights around it went, and is left out if they were."""
    parts = name.split(".")
    prefixes = ("".join(f"{part}." for part in parts[:end]) for end in reversed(range(len(parts))))
    prefix = next((each for each in prefixes if any(k.startswith(each) for k in others)), "")
    for key, source in report.loaded.items():
        if source.startswith(prefix) and key.endswith(rest := source.removeprefix(prefix)):
            return key.removesuffix(rest) + name.removeprefix(prefix)
    return None
