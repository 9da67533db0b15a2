"""Exports as part of a run."""

import asyncio

import pytest

from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.errors import Refused
from trainrelay.runs import exports

TURNS = """\
import time
from pathlib import Path

import torch

from tiny import Net


def wait_for(name):
    deadline = time.monotonic() + 300
    while not Path(name).exists():
        assert time.monotonic() < deadline, f"{name} never came"
        time.sleep(0.05)


def hold_exports(model):
    Path("exporting").touch()
    wait_for("trained")


class WaitForAnExport:
    step = 0

    def after_step(self, *_):
        self.step += 1
        if self.step == 10:
            wait_for("exporting")

    def on_end(self, *_):
        Path("trained").touch()


class SumPool(Net):
    def forward(self, x):
        pairs = torch.nn.functional.avg_pool2d(x.view(-1, 1, 2, 3), 2, divisor_override=1)
        return super().forward(x + pairs.flatten(1))
"""


def pages(format):
    from prefect.client.orchestration import get_client

    async def read():
        async with get_client() as client:
            return await client.read_artifacts()

    return [each for each in asyncio.run(read()) if each.key == f"export-{format}"]


def test_every_checkpoint_is_exported_during_training_and_retention_waits(project):
    project.write("turns.py", TURNS)
    before = {page.id for page in project.flows and pages("torchscript")}
    result = project.flow(
        "export={checkpoints: every, formats: torchscript}",
        "export.prepare.target=turns:hold_exports",
        "train.hooks=[{target: 'turns:WaitForAnExport'}]",
        "checkpoint.keep={last: 1, best: 0}",
        "data.val=null",
    )
    steps = [5, 10, 15, 20, 21]
    assert [(each["step"], each["passed"]) for each in result["exports"]] == [
        (s, True) for s in steps
    ]
    assert [each.step for each in read_history(project.run()).live] == [21]
    new = [page for page in pages("torchscript") if page.id not in before]
    assert sorted(page.data.splitlines()[0] for page in new) == sorted(
        f"# torchscript export of step {step}: passed" for step in steps
    )
    assert all(page.flow_run_id for page in new)


def test_a_refused_run_keeps_its_training_and_exports_again_with_other_settings(project):
    project.write("turns.py", TURNS)
    with pytest.raises(Refused, match=r"first diverges at turns.py:\d+") as refusal:
        project.flow("model.target=turns:SumPool", "promote={alias: champion}")
    assert refusal.value.exit_code == 3
    run = project.run()
    [refused] = exports.recorded_exports(run.info())
    assert b"avg_pool2d" in run.files.get(f"{refused.folder}/report.md")
    assert any("avg_pool2d" in page.data for page in pages("onnx"))
    assert run.files.list("versions") == []
    trained = read_history(run).live

    result = project.flows.export("one", ["export.formats=[torchscript]"])
    assert [(each["format"], each["passed"]) for each in result["exports"]] == [
        ("torchscript", True)
    ]
    assert (len(result["attempts"]), result["version"]) == (1, None)
    assert read_history(run).live == trained
