"""The ways to save. Each saves once when called, and gives the seconds of each phase."""

import itertools
import logging
import os
import time
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from benchmarks.bench.results import timed
from benchmarks.bench.states import change, state_of
from trainrelay import Checkpointer, tree


def bare_copy(objects):
    """The least that any save must do. The tensors are found beforehand."""
    sources = tree.tensors(state_of(objects))
    buffers = [torch.empty_like(each, device="cpu", pin_memory=each.is_cuda) for each in sources]

    def copy():
        for buffer, source in zip(buffers, sources, strict=True):
            buffer.copy_(source)

    return _saver(objects, copy)


def checkpointer(objects, name="bench", **options):
    saving = Checkpointer(name, objects, **options)
    steps = itertools.count(saving.restore() + 1)
    return _saver(objects, lambda: saving.save(next(steps)), saving.wait)


def torch_save(objects, file, then=lambda: None):
    def save():
        torch.save(state_of(objects), file)
        then()

    return _saver(objects, save)


def async_save(objects, folder):
    warnings.filterwarnings("ignore", module="torch.distributed")
    writer, pending = dcp.FileSystemWriter(folder, cache_staged_state_dict=_on_gpu(objects)), []

    def save():
        pending.append(dcp.async_save(state_of(objects), storage_writer=writer, no_dist=True))

    return _saver(objects, save, lambda: pending.pop().result())


def lightning(objects, file):
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.plugins import AsyncCheckpointIO

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = objects["model"]

        def configure_optimizers(self):
            return objects["optimizer"]

    plugin = AsyncCheckpointIO()
    trainer = Trainer(plugins=[plugin], logger=False, **quiet_lightning())
    trainer.strategy.connect(module := Module())
    module.trainer = trainer
    trainer.strategy.setup_optimizers(trainer)
    return _saver(objects, lambda: trainer.save_checkpoint(file), plugin.teardown)


def quiet_lightning():
    """Returns the Trainer's arguments."""
    warnings.filterwarnings("ignore", module="lightning")
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    off = "enable_checkpointing", "enable_progress_bar", "enable_model_summary"
    return {"accelerator": "cpu", **dict.fromkeys(off, False)}


def sync(file):
    for path in (file, Path(file).parent):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def _on_gpu(objects):
    return next(objects["model"].parameters()).is_cuda


def _saver(objects, save, wait=lambda: None):
    def once():
        change(objects)
        os.sync()  # what the last contestant left unwritten is not this one's to wait for
        if _on_gpu(objects):
            torch.cuda.synchronize()
        started = time.perf_counter()
        save()
        if _on_gpu(objects):  # the next step would queue behind it
            torch.cuda.current_stream().synchronize()
        blocked = time.perf_counter() - started
        return {"blocked": blocked, "stored": blocked + timed(wait)}

    return once
