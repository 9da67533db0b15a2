"""Which key of the file fills which key of the model. Names only: no tensor is looked at."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass

from trainrelay.errors import RecipeError, suggestion
from trainrelay.recipe.sections.warm_start import WarmStartConfig
from trainrelay.warm_start import keys
from trainrelay.warm_start.keys import join, relative, within

Pair = tuple[str, str]
"""A name in the file, and a name in the model."""


@dataclass(frozen=True)
class KeyMatch:
    sources: dict[str, str]
    """For each key of the model that was matched, the file's key."""
    wanted: list[str]  # the model's keys under warm_start.into
    ambiguous: list[Pair]
    """The file's and the model's keys of every match that has a rival."""
    renamed: dict[str, str]
    """Each key of the file as `modules` sees it: without wrappers, and after `rename`."""
    idle_rules: list[str]


def match_keys(
    file: Iterable[str], model: Mapping[str, Hashable], settings: WarmStartConfig
) -> KeyMatch:
    """`model` gives each key an identity, which tied keys share."""
    model_keys = keys.unwrapped(model)
    into = _checked_module(settings.into, model_keys, "into", "the model")
    wanted = {name: key for name, key in model_keys.items() if within(name, into)}
    file_keys, idle_rules = _rename(keys.unwrapped(file), settings.rename)
    owner = f"the model's {settings.into}" if settings.into else "the model"
    modules = {
        _checked_module(source, file_keys, "modules", "the file"): [
            _checked_module(target, wanted, "modules", owner)
            for target in ([targets] if isinstance(targets, str) else targets)
        ]
        for source, targets in settings.modules.items()
    }

    found, free = _by_module(file_keys, modules, wanted)
    for scope in (into, ""):
        for name in wanted:
            if name not in found and (source := relative(name, scope)) in free:
                found[name] = source
                free.remove(source)

    mapped = [target for targets in modules.values() for target in targets]
    filled = {model[wanted[name]] for name in found}
    remaining = {
        relative(name, into): model[key]
        for name, key in wanted.items()
        if model[key] not in filled and not any(within(name, target) for target in mapped)
    }
    matched = [(source, relative(name, into)) for name, source in found.items()]
    unique, ambiguous = _by_suffix(free, remaining, matched)
    found |= {join(into, name): source for source, name in unique}
    return KeyMatch(
        sources={key: file_keys[found[name]] for name, key in wanted.items() if name in found},
        wanted=list(wanted.values()),
        ambiguous=[(file_keys[source], wanted[join(into, name)]) for source, name in ambiguous],
        renamed={key: name for name, key in file_keys.items()},
        idle_rules=idle_rules,
    )


def _checked_module(module: str, names: Collection[str], setting: str, owner: str) -> str:
    name = keys.without_wrappers(f"{module.strip('.')}.").removesuffix(".")
    if not any(within(key, name) for key in names):
        depth = name.count(".") + 1
        known = dict.fromkeys(p for key in names for p in keys.prefixes(key)[:-1][:depth])
        raise RecipeError(
            f"warm_start.{setting}: {owner} has no tensors under {module}{suggestion(name, known)}"
        )
    return name


def _rename(file: dict[str, str], rules: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    # With a dot at both ends, a rule such as ".fc." also finds the first and the last part.
    names = {key: f".{name}." for name, key in file.items()}
    idle = []
    for rule, new in rules.items():
        old, new = keys.without_wrappers(rule), keys.without_wrappers(new)
        if old and any(old in name for name in names.values()):
            names = {key: name.replace(old, new) for key, name in names.items()}
        else:
            idle.append(rule)
    renamed: dict[str, str] = {}
    for key, name in names.items():
        if (other := renamed.setdefault(name.strip("."), key)) != key:
            raise RecipeError(
                f"warm_start.rename turns both {other} and {key} into {name.strip('.')}; "
                "make the rule more specific"
            )
    return renamed, idle


def _by_module(
    file: Iterable[str], modules: Mapping[str, list[str]], model: Collection[str]
) -> tuple[dict[str, str], set[str]]:
    """The matches that `modules` gives, and the file's names that it says nothing about."""
    found: dict[str, str] = {}
    free = set()
    for source in file:
        module = max((m for m in modules if within(source, m)), key=len, default=None)
        if module is None:
            free.add(source)
            continue
        for target in modules[module]:
            name = join(target, relative(source, module))
            if name in model and found.setdefault(name, source) != source:
                raise RecipeError(
                    f"warm_start.modules sends both {found[name]} and {source} to {name}; "
                    "remove one of the two"
                )
    return found, free


def _by_suffix(
    file: Collection[str], model: Mapping[str, Hashable], matched: list[Pair]
) -> tuple[list[Pair], list[Pair]]:
    """Pairs in which one name is the ending of the other: those with no rival, and the rest."""
    by_length: dict[int, list[Pair]] = defaultdict(list)
    candidates = [(end, name) for name in model for end in keys.suffixes(name) if end in file]
    candidates += [(old, end) for old in sorted(file) for end in keys.suffixes(old) if end in model]
    for source, name in candidates:
        by_length[min(source.count("."), name.count("."))].append((source, name))

    unique: list[Pair] = []
    ambiguous: list[Pair] = []
    # Longest first: `layer1.0.conv1.weight` must be taken before `conv1.weight` looks for a match.
    for length in sorted(by_length, reverse=True):
        taken = unique + ambiguous
        used, filled = {source for source, _ in taken}, {model[name] for _, name in taken}
        paired = _matched_modules(matched + taken)
        pairs = [
            (source, name)
            for source, name in by_length[length]
            if source not in used and model[name] not in filled
            if not _is_inside(paired, source, name)
        ]
        tensors_of, sources_of = defaultdict(set), defaultdict(set)
        for source, name in pairs:
            tensors_of[source].add(model[name])
            sources_of[name].add(source)
        for source, name in pairs:
            alone = len(tensors_of[source]) == len(sources_of[name]) == 1
            (unique if alone else ambiguous).append((source, name))
    return unique, ambiguous


def _matched_modules(pairs: list[Pair]) -> tuple[set[str], set[str]]:
    """In the file and in the model: the sub-modules that have their counterpart already."""
    paired: tuple[set[str], set[str]] = set(), set()
    for pair in pairs:
        for side, name, prefix in zip(paired, pair, keys.differing_prefixes(*pair), strict=True):
            side.add(join(prefix, relative(name, prefix).partition(".")[0]))
    return paired


def _is_inside(paired: tuple[set[str], set[str]], source: str, name: str) -> bool:
    """Once `blocks` has met `blocks`, a spare `blocks.9.fc.weight` is no match for `fc.weight`."""
    return any(
        module in side
        for side, prefix in zip(paired, keys.differing_prefixes(source, name), strict=True)
        for module in keys.prefixes(prefix)
    )
