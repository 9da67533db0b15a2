"""Callbacks that commit another trainer's checkpoints from inside `train.function`."""
