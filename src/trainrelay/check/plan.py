"""How much is rehearsed, and what is concluded from it. Nothing here imports torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

HALF = 3
"""Steps before the stop, and again after it."""
VALIDATION_ROWS = 64
GATE_ROWS = 256
FUNCTION_SECONDS = 60
"""How long `train.function` gets to reach the checkpoint that it is to stop at."""

_SHOWN = 8


class Part(Enum):
    WHOLE = auto()
    FIRST_HALF = auto()
    SECOND_HALF = auto()
    SKIP = auto()
    """`train.function` is taken to have returned its model as it got it."""


@dataclass(frozen=True)
class StageEndState:
    finished: bool
    step: int | None
    """Of the stage's newest checkpoint."""
    state: dict[str, str]
    """A digest of each value in that checkpoint."""
    attributes: Mapping[str, tuple[bool, str]]
    """By path: whether it is a generator, and its value or a digest of it."""
    has_files: bool = False
    on_cpu: bool = True


@dataclass(frozen=True)
class ResumeVerdict:
    exact: bool | None
    """None where that cannot be told."""
    text: str
    lost: tuple[str, ...] = ()


def differ(one: StageEndState, other: StageEndState) -> bool:
    shared = one.attributes.keys() & other.attributes.keys()
    return one.state != other.state or any(one.attributes[k] != other.attributes[k] for k in shared)


def judge(
    whole: StageEndState, resumed: StageEndState, control: StageEndState, repeatable: bool = True
) -> ResumeVerdict:
    """`control` is a second uninterrupted run. What differs there too, such as a timer, is noise.

    `repeatable` is false where two runs need not agree: on CUDA without `deterministic`.
    """
    lost = {}
    for path, (is_generator, value) in whole.attributes.items():
        after = resumed.attributes.get(path, (is_generator, value))[1]
        is_noise = control.attributes.get(path) != whole.attributes[path]
        if after != value and is_generator:
            lost[path] = "a generator " + ("with no seed" if is_noise else "that starts again")
        elif after != value and not is_noise:
            lost[path] = f"{value} without a stop, {after} after the resume"
    changed = [key for key, value in whole.state.items() if resumed.state.get(key) != value]
    by_chance = whole.state != control.state
    if by_chance and not repeatable and not lost:
        text = "it resumes, but on CUDA even two whole runs differ; set train.deterministic: true"
        return ResumeVerdict(None, text)
    if not changed and not lost:
        if whole.has_files and not whole.state:
            return ResumeVerdict(
                None, "it resumes from its folder, as exactly as its own trainer does"
            )
        return ResumeVerdict(
            True, f"stopped and resumed, it reaches the same state at step {whole.step}"
        )
    if by_chance:
        lines = ["two uninterrupted runs differ, so something random is not seeded"]
    elif changed:
        lines = [f"after a resume {len(changed)} saved values differ, first {changed[0]}"]
    else:
        lines = ["the weights agree so far, but a resume loses state"]
    lines += [f"  {path}: {how}" for path, how in list(lost.items())[:_SHOWN]]
    lines.append(
        "Keep state in a buffer or a state_dict. Draw from the global generators of torch, NumPy "
        "or random. A value that does not matter is ignored if its name has `cache` in it."
    )
    return ResumeVerdict(False, "\n".join(lines), tuple(lost))
