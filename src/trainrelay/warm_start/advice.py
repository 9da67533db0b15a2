"""Errors about keys, each with the lines to add to the recipe."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from trainrelay.errors import RecipeError
from trainrelay.recipe.sections.warm_start import WarmStartConfig
from trainrelay.warm_start import keys
from trainrelay.warm_start.matching import KeyMatch, Pair
from trainrelay.warm_start.report import LoadReport, Shape, listed

Shapes = Mapping[str, Shape | None]


def ambiguous_keys(found: KeyMatch, settings: WarmStartConfig) -> RecipeError:
    def modules_of(source: str, key: str) -> Pair:
        return keys.differing_prefixes(found.renamed[source], keys.without_wrappers(key))

    options = Counter(modules_of(source, key) for source, key in found.ambiguous)
    support = options + Counter(modules_of(source, key) for key, source in found.sources.items())
    source, target = max(options, key=support.__getitem__)
    by_module = source or settings.modules
    fix = _yaml(modules={**settings.modules, source: target}) if by_module else _yaml(into=target)
    first = found.ambiguous[0]
    rivals = [pair for pair in found.ambiguous if pair[0] == first[0] or pair[1] == first[1]]
    return RecipeError(
        "warm_start: keys match in more than one way, such as "
        f"{listed(f'{old} -> {new}' for old, new in rivals)}.\n"
        f"Say which is meant. To load {target or 'the model'} from {source or 'the file'}, add:\n"
        f"{fix}"
    )


def unloaded_keys(
    refused: list[str],
    report: LoadReport,
    found: KeyMatch,
    file: Shapes,
    model: Shapes,
    settings: WarmStartConfig,
) -> RecipeError:
    problem = (
        f"{len(refused)} of the model's tensors would stay unloaded"
        if report.loaded
        else "no tensor of the file fits the model"
    )
    parts = [f"warm_start: {problem}.", str(report)]
    if report.layout is None and (layout := _likely_layout(report)):
        parts += ["If the file has its kernels in another layout, add:", _yaml(layout=layout)]
    spare = {found.renamed[key]: file[key] for key in report.unused}
    lacking = {keys.without_wrappers(key): model[key] for key in refused if key in report.missing}
    if modules := _likely_modules(spare, lacking):
        parts.append("If these sub-modules of the file are the model's under other names, add:")
        parts.append(_yaml(modules={**settings.modules, **modules}))
    elif spare and lacking:
        parts += [
            "If only the names differ, match them with warm_start.rename or warm_start.modules:",
            f"  the file has {listed(sorted(spare), 8)}",
            f"  the model has {listed(sorted(lacking), 8)}",
        ]
    if report.loaded:
        allowed = [*settings.allow_missing, *keys.group(refused, report.loaded)]
        parts += ["If the tensors are new, as a new head is, add:", _yaml(allow_missing=allowed)]
    return RecipeError("\n".join(parts))


def _likely_layout(report: LoadReport) -> str | None:
    for mismatch in report.other_shape.values():
        found, wanted = mismatch.in_file, mismatch.in_model
        if len(wanted) > 2 and found == (wanted[0], *wanted[2:], wanted[1]):
            return "nhwc"
        if len(wanted) > 1 and found == (*wanted[2:], wanted[1], wanted[0]):
            return "hwio"
    return None


def _likely_modules(spare: Shapes, lacking: Shapes) -> dict[str, str]:
    """Sub-modules that would pair spare tensors with lacking ones of the same role and shape."""
    alike = defaultdict(list)
    for source, shape in spare.items():
        alike[source.rpartition(".")[2], shape].append(source)
    pairs: dict[Pair, list[Pair]] = defaultdict(list)
    for key, shape in lacking.items():
        for source in alike[key.rpartition(".")[2], shape]:
            pairs[keys.differing_prefixes(source, key)].append((source, key))
    modules: dict[str, str] = {}
    used: set[str] = set()
    filled: set[str] = set()
    for size in sorted({len(paired) for paired in pairs.values()}, reverse=True):
        open_pairs = {
            both: paired
            for both, paired in pairs.items()
            if len(paired) == size
            if not any(old in used or new in filled for old, new in paired)
        }
        olds = Counter(old for paired in open_pairs.values() for old, _ in paired)
        news = Counter(new for paired in open_pairs.values() for _, new in paired)
        for (source, target), paired in open_pairs.items():
            # A guess between equals, such as a query and a key, would load and be wrong.
            if all(olds[old] == news[new] == 1 for old, new in paired):
                modules.setdefault(source, target)
        used.update(olds)
        filled.update(news)
    return modules


def _yaml(**settings: Any) -> str:
    # JSON is YAML, with every name quoted that needs it.
    return "\n".join(["warm_start:", *(f"  {k}: {json.dumps(v)}" for k, v in settings.items())])
