"""What one night leaves in the store and sends to a server, in multiples of the model's size."""

import os
import shutil
from collections import Counter
from pathlib import Path
from unittest import mock

import torch

from benchmarks.bench import stored_code
from benchmarks.bench.results import Result, Target
from tests.harness.language import write_examples
from tests.harness.servers import FaultyProxy, mlflow_server
from trainrelay.flows.pipeline import run_pipeline
from trainrelay.flows.task_set import PLAIN_TASKS
from trainrelay.model_zoo.language.model import causal_lm
from trainrelay.recipe.load import load
from trainrelay.runs import lifecycle
from trainrelay.runs.report import describe
from trainrelay.store.lookup import default_store

_RECIPE = """\
name: stored
model: {target: stored_code:Tied, args: {words: WORDS}}
data:
  train: {target: stored_code:Tokens, args: {words: WORDS}}
  val: {target: stored_code:Tokens, args: {words: WORDS}}
  batch_size: 8
train: {epochs: 3, optimizer: {target: torch.optim:AdamW, args: {lr: 0.001}}}
monitor: {metric: loss, mode: min}
promote: {}
"""
_LEAN = "checkpoint={keep: {last: 1}, drop_optimizer: true}"
_BASE = "distilbert/distilgpt2"
_UNIT = "times the model's size"


def measure(scratch, quick):
    words = 1000 if quick else 10_000
    size = sum(each.nbytes for each in stored_code.Tied(words).parameters())
    shutil.copy(stored_code.__file__, scratch)
    (recipe := scratch / "recipe.yaml").write_text(_RECIPE.replace("WORDS", str(words)))

    def night(title, root, *overrides, id="one"):
        context = lifecycle.open_run(default_store(), load(recipe, overrides), id)
        run_pipeline(context, PLAIN_TASKS)
        describe(context.run)
        [folder], stored = root.rglob(f"{context.run.run_id}/artifacts"), Counter()
        for file in filter(Path.is_file, folder.rglob("*")):
            top = file.relative_to(folder).parts[0]
            stored[top if top in ("checkpoints", "exports", "versions") else "other"] += (
                file.stat().st_size / size
            )
            if file.name in ("model.onnx", "weights.safetensors"):
                stored[f"(each {file.name})"] = file.stat().st_size / size
        total = sum(share for name, share in stored.items() if name[0] != "(")
        samples = {name: [share] for name, share in sorted(stored.items())}
        samples |= {"in all": [total], "the model": [1]}
        target = Target("the model", 1.01, "(each weights.safetensors)")
        return Result(f"Stored by a night, {title}", _UNIT, samples, [] if quick else [target])

    home = Path(os.environ["TRAINRELAY_HOME"])
    yield night("in a home", home)
    yield night("in a home, with one checkpoint and no optimizer", home, _LEAN, id="lean")
    with mlflow_server(scratch / "server") as url, FaultyProxy(url) as proxy:
        environment = {"MLFLOW_TRACKING_URI": proxy.url, "XDG_CACHE_HOME": str(scratch / "cache")}
        with mock.patch.dict(os.environ, environment):
            yield night("on a server", scratch / "server")
    counts = Counter(method for method, path in proxy.requests if path.endswith("/model.onnx"))
    samples = {"up": [counts["PUT"]], "down": [counts["GET"]], "once": [1]}
    targets = [Target("once", 1, "up"), Target("once", 1, "down")]
    yield Result("Transfers of model.onnx on a first night", "requests", samples, targets)
    if not quick:
        yield lora_night(scratch)


def lora_night(scratch):
    """The model's size is that of its parameters, which is less than that of its published file."""
    table = write_examples(scratch / "chats.jsonl", "messages", rows=16)
    with mock.patch.dict(os.environ, DATA=str(table), MODEL=_BASE):
        context = lifecycle.open_run(default_store(), load("causal_lm"), "lora")
        run_pipeline(context, PLAIN_TASKS)
    with torch.device("meta"):
        size = sum(each.nbytes for each in causal_lm(_BASE).parameters())
    samples = {
        name: [sum(context.run.files.sizes(name).values()) / size]
        for name in ("checkpoints", "exports", "versions")
    }
    samples |= {"in all": [describe(context.run)["stored_bytes"] / size], "the model": [1]}
    targets = [Target("the model", 3.2, "in all")]
    return Result("Stored by a LoRA run of distilgpt2, in a home", _UNIT, samples, targets)
