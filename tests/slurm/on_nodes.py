"""A user's file for runs under Slurm."""

import os
from pathlib import Path

import tiny


class Where:
    def on_start(self, training):
        node, gpus = os.environ["SLURMD_NODENAME"], os.environ.get("CUDA_VISIBLE_DEVICES")
        print(f"attempt {training.attempt} has rank {training.rank} on {node} with GPUs {gpus}")


class OnRank:
    def __init__(self, rank, hook):
        self.rank, self.hook = rank, hook

    def after_step(self, training):
        if training.rank == self.rank:
            self.hook.after_step(training)


class Guarded(tiny.Points):
    """Notes which job reads it, and whether that job's folder shows the token."""

    def __init__(self, token, **points):
        super().__init__(**points)
        if name := os.environ.get("SLURM_JOB_NAME"):
            files = list(Path(os.environ["SUBMITIT_FOLDER"]).iterdir())
            leaks = [each.name for each in files if token.encode() in each.read_bytes()]
            gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
            with Path("jobs").open("a") as notes:
                print(name.split(".")[1], gpus, len(files) > 4, leaks, file=notes)
