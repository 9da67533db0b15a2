import json

import pytest

from tests.training.support import key, own, saved_steps
from trainrelay.checkpoint.protocol.history import read_history, verify_checkpoints
from trainrelay.export.launch import chosen_checkpoints
from trainrelay.recipe.load import load
from trainrelay.runs.cleanup import free_checkpoints
from trainrelay.runs.report import describe
from trainrelay.training.competition import competes

SCORED = """
import torchmetrics, torch, tiny
from trainrelay.model_zoo.objectives import Classification

class Net(tiny.Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        self.steps += self.training
        return super().forward(x)

class Scored(Classification):
    '''The weights after N updates score `scores[N - 1]`.'''

    def __init__(self, model, scores):
        super().__init__()
        self.score_now = lambda: float(scores[int(model.steps) - 1])

    def metrics(self):
        return {name: torchmetrics.SumMetric("disable") for name in ("score", "other")}

    def score(self, metrics, outputs, batch):
        for metric in metrics.values():
            metric.update(self.score_now())
"""


def scored(project, scores, *stages):
    """Each stage is one step, so step N is the checkpoint of stage N."""
    project.write("scored.py", SCORED)
    objective = {"target": "scored:Scored", "args": {"model": "$model", "scores": scores}}
    return (
        *("model.target=scored:Net", key("objective", objective), "monitor.mode=max"),
        *("train={epochs: null, steps: 1}", "checkpoint.keep.last=1", "data.val.args.count=1"),
        key("stages", [*stages, *[{}] * (len(scores) - len(stages))]),
    )


def test_the_best_of_all_stages_is_shown_and_exported_and_each_stages_best_is_kept(project):
    overrides = scored(project, [0.5, 0.99, 0.72, "nan"])
    context = project.train(*overrides)
    free_checkpoints(context)

    report, history = describe(context.run), read_history(context.run)
    assert report["metrics"]["score"] == pytest.approx(0.99)
    assert [each["step"] for each in report["checkpoints"] if each["best"]] == [2]
    assert [each.step for each in chosen_checkpoints(context)] == [2]
    assert saved_steps(context.run) == [1, 2, 3, 4]
    assert history.best_of([history.live[0], *history.live[2:]]).step == 3
    assert not any(each["damage"] for each in verify_checkpoints(context.run))

    # A resume may change `compete`, and trains nothing again.
    again = project.train(*overrides, "stages.2.compete=false").run
    assert (read_history(again).best, read_history(again).live) == (3, history.live)

    again.files.put(history.live[1].shard_paths[0], b"damage")
    assert read_history(project.train(*overrides).run).best == 3


@pytest.mark.parametrize(
    ("scores", "stages", "best"),
    [
        ([1, 1], [], 2),
        ([1, 0], [{}, {"monitor": {"metric": "score"}}], 1),
        ([1, 0], [{}, {"monitor": {"metric": "other"}}], 2),
        ([1, 0, 0], [{}, {"monitor": {"metric": "other"}}], 3),
    ],
    ids=["a tie", "the default metric by name", "another metric", "another metric between"],
)
def test_an_earlier_stage_must_be_better_by_the_same_metric(project, scores, stages, best):
    assert read_history(project.train(*scored(project, scores, *stages)).run).best == best


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"train": {"freeze": ["body"], "ema": 0.9}}, {"data": {"batch_size": 4}}, True),
        ({}, {"objective": {"target": "trainrelay.model_zoo.objectives:Classification"}}, True),
        ({}, {"data": {"train": {"args": {"noise": 1}}}, "monitor": {"patience": 1}}, True),
        ({}, {"compete": False}, False),
        ({"compete": False}, {}, False),
        ({"compete": False}, {"compete": True}, True),
        ({}, {"model": {"args": {"width": 16}}}, False),
        ({}, {"objective": own("Scripted", scores=[1])}, False),
        ({}, {"data": {"val": {"args": {"seed": 2}}}}, False),
        ({}, {"train": {"hooks": [own("Diary")]}}, False),
        ({"train": {"function": own("f"), "epochs": None, "optimizer": None}}, {}, False),
        ({}, {"train": {"function": own("f"), "epochs": None, "optimizer": None}}, False),
    ],
)
def test_which_stages_compete(project, first, second, expected):
    loaded = load(project.recipe, [f"stages={json.dumps([first, second])}"])
    assert competes(*loaded.stages) is expected
