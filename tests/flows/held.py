"""A user's hook that keeps a run alive for as long as a test needs it, and changes no weight."""

import logging
import os
import time
from pathlib import Path

from trainrelay.process import events


class Hold(logging.Handler):
    """From `step` on, slows the run down while the file `hold` is in the folder $HOLD.

    It then names its process there, once the run has a checkpoint.
    """

    def __init__(self, step):
        super().__init__()
        self.step, self.folder = step, Path(os.environ.get("HOLD", os.devnull))
        self.has_checkpoint = False
        logging.getLogger("trainrelay").addHandler(self)
        events.subscribe(events.CheckpointSaved, self.on_save)

    def on_save(self, _):
        self.has_checkpoint = True

    def emit(self, record):
        self.has_checkpoint |= "resumes from" in record.getMessage()

    def after_step(self, training):
        if training.step >= self.step and (self.folder / "hold").exists():
            if self.has_checkpoint:
                (self.folder / "draft").write_text(str(os.getpid()))
                (self.folder / "draft").replace(self.folder / "trainer")
            time.sleep(1)
