"""configs/embedding.yaml, from a table to a champion."""

import numpy as np
import pytest

from tests.harness.project import assert_same_state, state_of
from tests.model_zoo.embedding.saved import pairs, tiny_model, write_pairs
from tests.model_zoo.embedding.test_model import MEAN, MODELS, PROMPTS, TEXTS
from tests.model_zoo.test_recipes import KILL, predicted, preload_transformers
from tests.registry.conftest import export, register
from tests.scaling.support import assert_close
from trainrelay.artifact.model_artifact import ModelArtifact
from trainrelay.export import launch as exporting
from trainrelay.registry import launch
from trainrelay.registry.request import RunPromotion
from trainrelay.runs.report import describe

pytestmark = pytest.mark.xdist_group("zoo-recipes")

SHORT = (
    "train.steps=5",
    "data.batch_size=16",
    "data.prepare.args.val_fraction=0.3",
    "train.device=cpu",
    "export.provider=cpu",
)
FAST = "train.optimizer.args.lr=0.01"


@pytest.fixture(autouse=True)
def recipe(project, monkeypatch):
    preload_transformers("bert")
    project.recipe = "embedding"
    monkeypatch.setenv("DATA", str(write_pairs(project.root / "pairs.jsonl", pairs(150))))
    options = MODELS["dense"] | {"general": PROMPTS}
    options["pooling"] = options["pooling"] | {"include_prompt": False}
    monkeypatch.setenv("MODEL", tiny_model(project.root / "base", **options))


def test_an_untrained_version_gives_the_librarys_vectors(project):
    from sentence_transformers import SentenceTransformer

    context = project.train(*SHORT, "train.steps=1", "train.optimizer.args.lr=0")
    (best,) = exporting.chosen_checkpoints(context)
    exported, report = exporting.export(context, best, "onnx")
    assert exported.passed, report["refusals"]
    assert report["metrics"]["export"] == pytest.approx(best.metrics, abs=1e-3)
    artifact = ModelArtifact.open(context.run.files, exported.folder)
    library = SentenceTransformer(str(project.root / "base"), device="cpu")
    for kind, encode in {None: library.encode, "query": library.encode_query}.items():
        found = predicted(artifact, *({"text": text, "input_type": kind} for text in TEXTS))
        np.testing.assert_allclose([each["embedding"] for each in found], encode(TEXTS), atol=1e-4)


def test_a_kill_changes_nothing(project):
    overrides = *SHORT, FAST, "train.accumulate=3", "checkpoint.every={steps: 2}"
    killed = project.train(*overrides, KILL, id="killed").run
    assert describe(killed)["attempts"][1]["resumed_from"] in (2, 3, 4)
    assert_same_state(project.train(*overrides).run, killed)


@pytest.mark.slow
def test_cutting_changes_neither_the_update_nor_the_metric(project):
    overrides = *SHORT, FAST, "train.optimizer.args.eps=1e-3"
    overrides += "model.args.hidden_dropout_prob=0", "model.args.attention_probs_dropout_prob=0"
    cutting = "train.accumulate=2", "train.processes=2", "train.strategy=fsdp"
    whole = project.train(*overrides, id="whole").run
    cut = project.train(*overrides, *cutting, "data.val_batch_size=7").run
    assert_close(cut, whole, ["model"])
    assert state_of(cut)["loop"]["metrics"] == pytest.approx(state_of(whole)["loop"]["metrics"])


@pytest.mark.slow
def test_a_second_night_with_more_rows_and_another_base_model(project, monkeypatch):
    project.use_mlflow()

    def night(id, *overrides):
        context = project.train(*SHORT, "promote.confidence=0.95", *overrides, id=id)
        decision = launch.promote(RunPromotion(context, register(context, export(context))))
        return decision, describe(context.run)["metrics"]["mrr"]

    first, _ = night("first")
    write_pairs(project.root / "pairs.jsonl", pairs(300))
    monkeypatch.setenv("MODEL", tiny_model(project.root / "wider", width=32, pooling=MEAN))
    second, mrr = night("second", FAST, "train.steps=60", "promote.slices={by: [shop]}")
    assert first.promoted and second.promoted, second.reason
    assert second.figures["mrr"] == pytest.approx(mrr, abs=1e-3)
    low, high = second.comparison["gain_interval"]
    assert 0 < low < mrr - second.champion_figures["mrr"] < high
    assert {each["value"] for each in second.comparison["slices"]} == {"0", "1"}
    third, _ = night("third", "train.steps=1")
    assert (third.promoted, third.champion_figures["mrr"]) == (False, second.figures["mrr"])
