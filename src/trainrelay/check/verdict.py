"""Whether a resume is exact, decided from how the runs of a rehearsal ended."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

FUNCTION_SECONDS = 60
"""How long `train.function` gets to reach the checkpoint that it is to stop at."""

_MOST_SHOWN = 8


class RunPart(Enum):
    """How much of a shortened stage one training process does."""

    WHOLE = auto()
    FIRST_HALF = auto()
    SECOND_HALF = auto()
    SKIP = auto()
    """`train.function` is taken to have returned its model as it got it."""


class Attribute(NamedTuple):
    is_generator: bool
    value: str
    """The value as text, or a digest of it."""


class StageEndState(NamedTuple):
    finished: bool
    step: int | None = None
    """That of the stage's newest checkpoint."""
    state: dict[str, str] = {}
    """A digest of each value in that checkpoint."""
    attributes: Mapping[str, Attribute] = {}
    """Those of the user's objects, by path."""
    has_files: bool = False
    on_cpu: bool = True


class ResumeVerdict(NamedTuple):
    exact: bool | None
    """None where that cannot be told."""
    text: str
    lost: tuple[str, ...] = ()


def differ(one: StageEndState, other: StageEndState) -> bool:
    shared = one.attributes.keys() & other.attributes.keys()
    return one.state != other.state or any(one.attributes[k] != other.attributes[k] for k in shared)


def judge_resume(
    whole: StageEndState, resumed: StageEndState, control: StageEndState, repeatable: bool = True
) -> ResumeVerdict:
    """`control` is a second uninterrupted run. What differs there too, such as a timer, is noise.

    `repeatable` is false where two runs need not agree: on CUDA without `deterministic`.
    """
    lost = _lost_attributes(whole, resumed, control)
    changed = [key for key, value in whole.state.items() if resumed.state.get(key) != value]
    is_random = whole.state != control.state
    if is_random and not repeatable and not lost:
        text = "it resumes, but on CUDA even two whole runs differ; set train.deterministic: true"
        return ResumeVerdict(None, text)
    if not changed and not lost:
        if whole.has_files and not whole.state:
            text = "it resumes from its folder, as exactly as its own trainer does"
            return ResumeVerdict(None, text)
        text = f"stopped and resumed, it reaches the same state at step {whole.step}"
        return ResumeVerdict(True, text)
    if is_random:
        lines = ["two uninterrupted runs differ, so something random is not seeded"]
    elif changed:
        lines = [f"after a resume {len(changed)} saved values differ, first {changed[0]}"]
    else:
        lines = ["the weights agree so far, but a resume loses state"]
    lines += [f"  {path}: {how}" for path, how in list(lost.items())[:_MOST_SHOWN]]
    lines.append(
        "Keep state in a buffer or a state_dict. Draw from the global generators of torch, NumPy "
        "or random. A value that does not matter is ignored if its name has `cache` in it."
    )
    return ResumeVerdict(False, "\n".join(lines), tuple(lost))


def _lost_attributes(
    whole: StageEndState, resumed: StageEndState, control: StageEndState
) -> dict[str, str]:
    """How each attribute differs after the resume, by its path."""
    lost = {}
    for path, attribute in whole.attributes.items():
        after = resumed.attributes.get(path, attribute).value
        is_noise = control.attributes.get(path) != attribute
        if after != attribute.value and attribute.is_generator:
            lost[path] = "a generator " + ("with no seed" if is_noise else "that starts again")
        elif after != attribute.value and not is_noise:
            lost[path] = f"{attribute.value} without a stop, {after} after the resume"
    return lost
