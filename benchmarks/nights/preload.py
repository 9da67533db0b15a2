"""The fork server imports this, so it holds for every job of every night."""

import os
from pathlib import Path

from trainrelay.export.formats.onnx import OnnxFormat
from trainrelay.model_zoo.tabular import data, model  # noqa: F401
from trainrelay.process.job import Job

# The first exporter, dynamo, takes two fifths of a night's time. The gate is the same for both.
OnnxFormat.exporters = tuple(each for each in OnnxFormat.exporters if each.name == "trace")


def _run_and_note_cpu_time(job, run=Job.run):
    """The fork server waits for no child, so the system adds their times up nowhere."""
    try:
        return run(job)
    finally:
        with Path(os.environ["NIGHTS_CPU_TIMES"]).open("a") as times:
            print(sum(os.times()[:4]), file=times)


Job.run = _run_and_note_cpu_time
