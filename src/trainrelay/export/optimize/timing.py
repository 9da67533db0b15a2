"""Times files in turns, and names the hardware that the times hold for."""

import itertools
import platform
import re
import time
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from trainrelay.artifact.runner import CPU, CUDA
from trainrelay.process import child

# The rounds end at the first of these pairs of rounds and seconds for each call that is reached.
_ENOUGH = (7, 2.0), (21, 0.2), (200, 0.0)
_INT8_INSTRUCTIONS = "avx_vnni", "avx512_vnni", "amx_int8", "asimddp", "i8mm"


def time_in_turns(calls: Sequence[Callable[[], object]], provider: str) -> list[list[float]]:
    """The seconds of each call in each round. A slow spell of the machine hits them all alike."""
    # Where this thread does all the work, its own clock leaves out the turns of other processes.
    is_alone = provider == CPU and torch.get_num_threads() == 1
    clock = time.thread_time if is_alone else time.perf_counter
    times: list[list[float]] = [[] for _ in calls]
    for number in itertools.count():
        child.heartbeat()
        spent = sum(map(sum, times)) / len(calls)
        if any(number >= rounds and spent >= seconds for rounds, seconds in _ENOUGH):
            break
        for place in range(len(calls)):
            # The better of two calls finds the weights in the processor's cache, as a server
            # does, and is less often one that another process has held up.
            index = (number + place) % len(calls)
            times[index].append(min(timeit.repeat(calls[index], timer=clock, repeat=2, number=1)))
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
