"""Saves and training steps on a GPU. It needs neither Prefect nor MLflow."""

import importlib.util

import torch

from benchmarks.bench import cuda_steps, savers
from benchmarks.bench.results import OURS, Result, Target, interleaved, part
from benchmarks.bench.states import resnet, size_of, with_adamw

COPY, OVERLAP = "blocking copy", f"{OURS}, overlap"


def measure(scratch, quick):
    if torch.cuda.is_available():
        device, name = "cuda", torch.cuda.get_device_name()
    elif quick:
        device, name = "cpu", "the CPU, only to see that it runs"
    else:
        print("\nThe CUDA figures are not measured: torch sees no GPU.")
        return
    if not (has_lightning := bool(importlib.util.find_spec("lightning"))):
        print("\nLightning is not installed, so it is left out.")
    yield from measure_saves(device, name, scratch, quick, has_lightning)
    yield from cuda_steps.measure(device, name, scratch, quick, has_lightning)


def measure_saves(device, name, scratch, quick, has_lightning):
    objects = with_adamw(resnet(quick).to(device))
    peers = {
        "torch.save": savers.torch_save(objects, scratch / "state.pt"),
        "dcp.async_save": savers.async_save(objects, scratch / "dcp"),
    }
    if has_lightning:
        peers["Lightning, async"] = savers.lightning(objects, scratch / "state.ckpt")
    contestants = {
        COPY: savers.bare_copy(objects),
        OURS: savers.checkpointer(objects, "plain", folder=scratch),
        OVERLAP: savers.checkpointer(objects, "overlap", folder=scratch, overlap=True),
    }
    samples = part(interleaved(contestants | peers, 1 if quick else 11), "blocked")
    targets = [Target(COPY, 0.25, OVERLAP), *(Target(peer, 1, OVERLAP) for peer in peers)]
    title = (
        f"Blocked by one save of ResNet-50 and AdamW ({size_of(objects) / 1e6:.0f} MB) on {name}"
    )
    yield Result(title, "ms", samples, targets, True)
