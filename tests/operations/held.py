"""A user's hook that keeps a run alive for as long as a test needs it, and changes no weight."""

import os
import time
from pathlib import Path


class Hold:
    """From `step` on, slows the run down while the file `hold` is in the folder $HOLD."""

    def __init__(self, step):
        self.step, self.folder = step, Path(os.environ.get("HOLD", os.devnull))

    def after_step(self, training):
        if training.step >= self.step and (self.folder / "hold").exists():
            (self.folder / "draft").write_text(str(os.getpid()))
            (self.folder / "draft").replace(self.folder / "trainer")
            time.sleep(1)
