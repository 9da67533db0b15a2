"""Times files in turns, and names the hardware that the times hold for."""

import platform
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from trainrelay.artifact.runner import CUDA
from trainrelay.process import child

_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS_EACH = 7, 200, 0.2
_INT8_INSTRUCTIONS = "avx_vnni", "avx512_vnni", "amx_int8", "asimddp", "i8mm"


def time_in_turns(calls: Sequence[Callable[[], object]]) -> list[list[float]]:
    """The seconds of each call in each round. A slow spell of the machine hits them all alike."""
    times: list[list[float]] = [[] for _ in calls]
    for number in range(_MOST_ROUNDS):
        child.heartbeat()
        if number >= _FEWEST_ROUNDS and sum(map(sum, times)) > _SECONDS_EACH * len(calls):
            break
        for place in range(len(calls)):
            # A server runs one file again and again, so its weights are in the processor's cache.
            calls[index := (number + place) % len(calls)]()
            started = time.perf_counter()
            calls[index]()
            times[index].append(time.perf_counter() - started)
    return times


def describe_hardware(provider: str) -> str:
    if provider == CUDA:
        return torch.cuda.get_device_name() if torch.cuda.is_available() else "a CUDA GPU"
    if not (file := Path("/proc/cpuinfo")).exists():
        return platform.processor() or platform.machine()
    text = file.read_text()
    name = found[1] if (found := re.search(r"model name\s*: (.+)", text)) else platform.machine()
    instructions = ", ".join(each for each in _INT8_INSTRUCTIONS if each in text.split())
    return f"{name} with {instructions or 'no int8 instructions'}"
