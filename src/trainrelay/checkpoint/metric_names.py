"""What the name of a metric says about it."""

import difflib
import re
from collections.abc import Collection
from functools import lru_cache

_LOSSES = {
    *("loss", "losses", "logloss", "nll", "crossentropy", "bce", "perplexity", "ppl"),
    *("error", "errors", "err", "mse", "rmse", "mae", "mape", "smape", "msle", "wer", "cer"),
    *("distance", "dist", "fid"),
}
_VALIDATION = {"val", "valid", "validation", "eval", "dev"}
_QUALIFIERS = {*_VALIDATION, "train", "test", "rate", "mean", "avg", "total", "epoch", "step"}
# Each of these turns a loss around, or makes a score of it.
_OPPOSITES = {
    *("neg", "negative", "negated", "minus", "inv", "inverse", "reciprocal", "no", "non", "not"),
    *("without", "within", "below", "under", "acc", "accuracy", "score", "reward", "gain"),
}


def is_loss(name: str) -> bool:
    """Whether it plainly names a loss, an error or a distance: val/loss, and not loss_scale."""
    words = _words(name)
    if _OPPOSITES.intersection(words) or re.match(r"\s*(1\s*)?[-/]", name):
        return False
    # TensorBoard groups the parts of a loss as loss/generator and loss/critic.
    if name.lower().startswith(("loss/", "losses/")):
        return True
    telling = [w for w in words if w not in _QUALIFIERS and len(w) > 1 and not w.isdigit()]
    return bool(_LOSSES & {"".join(telling[-1:]), "".join(telling[-2:])})


@lru_cache(1024)
def is_validation(name: str) -> bool:
    return not _VALIDATION.isdisjoint(_words(name))


def find_misspelling(metric: str, names: Collection[str]) -> str | None:
    """The one of `names` that is nearly `metric`. top1 and top5 do not count as near."""
    numbers = re.findall(r"\d+", metric)
    spellings = {name.lower(): name for name in names if re.findall(r"\d+", name) == numbers}
    close = difflib.get_close_matches(metric.lower(), spellings, n=1, cutoff=0.85)
    return spellings[close[0]] if close else None


def find_reported(metric: str, names: Collection[str]) -> str | None:
    """The one of `names` under which a trainer reports `metric`, as val_acc is for accuracy."""
    if metric in names:
        return metric
    alike = (name for name in names if _core(name) == _core(metric))
    return next(alike, None) or find_misspelling(metric, names)


def _core(name: str) -> list[str]:
    words = [word for word in _words(name) if word not in {*_VALIDATION, "epoch"}]
    return ["accuracy" if word == "acc" else word for word in words]


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)]
