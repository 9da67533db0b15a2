import json
from types import SimpleNamespace

import pytest
import torch

from trainrelay.cli.summary import format_run
from trainrelay.runs.report import describe
from trainrelay.training.callbacks.throughput import ThroughputLogger

SLOW = """
    import time, tiny

    class Points(tiny.Points):
        def __getitem__(self, index):
            time.sleep(0.01)
            return super().__getitem__(index)

    class Net(tiny.Net):
        def forward(self, x):
            time.sleep(0.06 * self.training)
            return super().forward(x)
"""


@pytest.mark.parametrize("slow", ["data.train.target=slow:Points", "model.target=slow:Net"])
def test_the_summary_says_whether_data_is_the_bottleneck(project, slow):
    project.write("slow.py", SLOW)
    run = project.train(slow).run
    report, is_data = describe(run), slow.startswith("data")

    assert report["throughput"]["data_bound"] == is_data
    assert ("data is the bottleneck" in format_run(report)) == is_data
    assert 0 < report["throughput"]["samples_per_second"] < (100 if is_data else 8 / 0.06)
    points = [json.loads(line) for line in (run.root / "metrics.jsonl").read_text().splitlines()]
    last = {each["name"]: each["value"] for each in points if each["step"] == 21}
    assert 0 < last["system/data_wait_share"] < 1 and last["system/samples_per_second"] > 0
    assert last["system/peak_memory_mb"] == report["throughput"]["peak_memory_bytes"] / 1e6 > 50
    assert sum(each["name"] == "system/data_wait_share" for each in points) > 1


def test_a_point_covers_its_own_steps_and_a_gpus_memory_is_the_allocators_count(monkeypatch):
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: 3e9)
    state = SimpleNamespace(step=0, stopping=False, device=torch.device("cuda", 0))
    loop, points = SimpleNamespace(state=state), {}
    logger = ThroughputLogger(loop, SimpleNamespace(add=points.__setitem__))
    for state.step, loop.step_seconds in [(1, 100.0), (5, 4.0), (9, 2.0)]:
        loop.samples, loop.wait_seconds = 32, 1.0
        logger.add_point()

    assert loop.samples == 0
    names = "samples_per_second", "data_wait_share", "peak_gpu_memory_mb"
    shown = {step: [values[f"system/{name}"] for name in names] for step, values in points.items()}
    assert shown == {5: [8, 0.25, 3000], 9: [16, 0.5, 3000]}
