"""A real crash on demand, to watch a run recover."""

import os
import signal

from trainrelay.training.state import TrainState


class KillOnce:
    """A hook that sends SIGKILL to the training process after `step`, in its first attempt."""

    def __init__(self, step: int) -> None:
        self.step = step

    def after_step(self, training: TrainState) -> None:
        if training.attempt == 1 and training.step == self.step:
            os.kill(os.getpid(), signal.SIGKILL)
