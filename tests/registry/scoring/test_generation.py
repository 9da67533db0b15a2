"""Promotions of language models over several nights, with real files and other tokenizers."""

import json
import math

import pytest
import torch
import transformers

from tests.harness.language import CHATML, examples, tiny_model
from tests.registry.conftest import register
from trainrelay.artifact.versions import open_version
from trainrelay.errors import RecipeError
from trainrelay.export import launch as exporting
from trainrelay.export import report_text
from trainrelay.flows import pipeline
from trainrelay.flows.task_set import PLAIN_TASKS
from trainrelay.registry import launch
from trainrelay.registry.comparison.launch import compare
from trainrelay.registry.request import RunPromotion, VersionPromotion
from trainrelay.store.mlflow.client import Connection
from trainrelay.store.mlflow.registered_model import RegisteredModel
from trainrelay.tasks.decision_page import comparison_markdown

RECIPE = """\
extends: causal_lm
name: writer
model: {args: {lora: null}}
warm_start: {allow_missing: []}
train: {epochs: 1}
export: {provider: cpu}
"""
TEST = (
    "data.test={target: 'trainrelay.model_zoo.language.data:Examples', "
    "args: {path: '${DATA}', samples: $data.train, processor: $processor}}"
)
ROWS = [row | {"shift": ["day", "night"][n % 2]} for n, row in enumerate(examples("prompt", 90))]
TRAIN, VAL = ROWS[:48], ROWS[48:]


@pytest.fixture
def writer(project, monkeypatch):
    project.write("recipe.yaml", RECIPE)
    for name, rows in {"train": TRAIN, "val": VAL}.items():
        project.write(f"data/{name}.jsonl", "".join(f"{json.dumps(row)}\n" for row in rows))
    monkeypatch.setenv("DATA", str(project.folder / "data"))

    def use(name, **config):
        base = tiny_model(project.root / name, "llama", num_hidden_layers=1, **config)
        monkeypatch.setenv("MODEL", str(base))
        return base

    return use


def night(project, id, rate, *overrides):
    context = project.train(f"train.optimizer.args.lr={rate}", *overrides, id=id)
    [checkpoint] = exporting.chosen_checkpoints(context)
    made, report = exporting.export(context, checkpoint, "onnx")
    assert made.passed, report_text.summary(report)
    return launch.promote(RunPromotion(context, register(context, [made])))


@torch.no_grad()
def bits_per_byte(base):
    """By transformers alone."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    tokenizer, nats = transformers.AutoTokenizer.from_pretrained(base), 0.0
    for row in VAL:
        prompt = tokenizer.encode(row["prompt"])
        answer = [*tokenizer.encode(row["completion"]), tokenizer.eos_token_id]
        labels = torch.tensor([[-100] * len(prompt) + answer])
        nats += len(answer) * float(model(torch.tensor([prompt + answer]), labels=labels).loss)
    return nats / math.log(2) / sum(len(row["completion"]) for row in VAL)


@pytest.mark.slow
def test_the_better_writer_wins_whatever_its_tokenizer(project, writer):
    project.use_mlflow()
    writer("bytes", vocab=259)
    first = night(project, "first", 0.01)
    assert first.promoted and first.reason.startswith("bits_per_byte ")

    # It has learnt nothing, but it needs a third of the tokens.
    words = writer("words")
    rules = "promote={confidence: 0.95, slices: {by: shift, min_rows: 10}}"
    second = night(project, "second", 0, rules, "promote.require={bits_per_byte: {max: 9}}")
    assert second.promoted and "the gain is at least" in second.reason, second.reason
    assert second.figures["loss"] > second.champion_figures["loss"]
    assert second.figures["bits_per_byte"] == pytest.approx(bits_per_byte(words), rel=1e-5)
    assert second.champion_figures["bits_per_byte"] == first.figures["bits_per_byte"]
    assert second.summary["rows"] == len(VAL) and not second.compared_figures
    assert [each["rows"] for each in second.comparison["slices"]] == [21, 21]
    page = comparison_markdown(second)
    assert "The gain in bits_per_byte is " in page and "one token of each version's own" in page

    back = launch.promote(VersionPromotion("writer", 1))
    assert not back.promoted and "is worse than version 2's" in back.reason
    assert back.summary["gain"] == -second.summary["gain"]

    # A template leaves it room for only the start of each answer.
    writer("chat", template=CHATML, max_position_embeddings=18, hidden_size=128)
    optimize = "export.optimize={goal: size, max_drop: 0.05, max_changed: 0.5, max_seconds: 600}"
    third = night(project, "third", 0.01, TEST, optimize)
    assert third.promoted, third.reason
    notes = " ".join(third.comparison["notes"])
    assert "shrinks from 128 to 18 tokens" in notes and "the last word that fits both" in notes
    assert len(VAL) != third.summary["rows"] <= len(TRAIN)

    version = open_version(RegisteredModel(Connection.from_environment(), "writer"), 3)
    search = version.report["optimization"]
    [shipped] = [each for each in search["candidates"] if each["ships"]]
    assert search["metric"] == "bits_per_byte" and shipped["method"] != "full_precision"
    assert third.figures["size_mb"] == shipped["bytes"] / 1e6
    assert search["drop_interval"][0] < shipped["metric_drop"] < search["drop_interval"][1]
    assert "of the generated tokens changed, in" in report_text.summary(version.report)
    scored = {each["method"] for each in search["candidates"] if each["metrics"]}
    assert scored >= {"fused", "dynamic_int8", "static_int8", "weight_only_int8", "block_int8"}

    # Version 2 takes whole answers. Its own figure is on those, and the comparison is not.
    found = compare("writer", "3", "2")
    assert not found["would_promote"] and found["reason"].startswith("on inputs that both take")
    assert found["figures"]["bits_per_byte"] != second.figures["bits_per_byte"]


@pytest.mark.parametrize(
    ("override", "problem"),
    [
        ("promote.require={perplexity: {max: 9}}", "is scored on bits_per_byte, loss, accuracy"),
        ("promote={min_gain: -0.1, require: {loss: {max: 9}}}", "{bits_per_byte: {max: ...}}"),
        ("promote.slices=shifts", "a field shifts; did you mean shift"),
        ("promote.slices=class", "no raw row has a field class"),
    ],
)
def test_a_mistake_is_refused_before_training(project, writer, override, problem):
    def train(*_):
        raise AssertionError("it trained")

    writer("words")
    tasks = PLAIN_TASKS._replace(train=train, try_export_settings=lambda _: None)
    with pytest.raises(RecipeError) as refusal:
        pipeline.train(project.open(override), tasks, print)
    assert problem in str(refusal.value)
