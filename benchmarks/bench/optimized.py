"""`export.optimize` beside the full-precision file, PyTorch and ONNX Runtime's own quantizers.

Each model is fine-tuned from its Hub weights. OPTIMIZED=resnet,vit,distilbert chooses among them.
It needs Fashion-MNIST, as the ready recipe does, and the files of Debian's package fortunes.
Latency is CPU time for one row on one thread, so that other work on the machine adds little.
"""

import json
import os
import shutil
import time
from collections import namedtuple
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from unittest import mock

import torch

from benchmarks.bench.optimized_code import FORTUNES
from benchmarks.bench.results import OURS, Result, Target, interleaved
from trainrelay import tree
from trainrelay.artifact.runner import CPU, OnnxRunner
from trainrelay.checkpoint.restore import read_weights
from trainrelay.export import launch, report_text
from trainrelay.export.optimize.calibration import CalibrationRows
from trainrelay.export.optimize.methods import without_library_logs
from trainrelay.export.reference_model import ReferenceModel
from trainrelay.export.signature.signature import Signature
from trainrelay.flows import pipeline
from trainrelay.flows.task_set import PLAIN_TASKS
from trainrelay.process import fork_server
from trainrelay.recipe.load import load
from trainrelay.runs import exports, lifecycle
from trainrelay.store.folder import FolderStore

FULL, MAX_DROP = "full precision", 0.01
ZOO, DISTILBERT = "trainrelay.model_zoo", "distilbert/distilbert-base-uncased"

Exported = namedtuple("Exported", "context checkpoint report path seconds")


def measure(scratch, quick):
    with one_thread():
        yield from measure_models(scratch, quick)


@contextmanager
def one_thread():
    fork_server.stop()  # an earlier group's has all the threads
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
        yield
    torch.set_num_threads(threads)
    fork_server.stop()  # or the next group's children would have one thread too


def measure_models(scratch, quick):
    shutil.copy(Path(__file__).with_name("optimized_code.py"), scratch)
    recipes = {"resnet": resnet, "vit": vit, "distilbert": distilbert}
    for name in os.environ.get("OPTIMIZED", ",".join(recipes)).split(","):
        if name == "distilbert" and not FORTUNES.is_dir():
            print("\nDistilBERT is left out: install the package fortunes, or set FORTUNES")
            continue
        title, recipe = recipes[name](quick)
        recipe |= {"name": name, "export": {"provider": "cpu"}}
        (file := scratch / f"{name}.yaml").write_text(json.dumps(recipe))
        yield from compare(title, file, 5 if quick else 15)


def resnet(quick):
    return image_model("ResNet-18", "resnet18.a1_in1k", 64 if quick else 224, val=300, lr=1e-3)


def vit(quick):
    name, size = "vit_tiny_patch16_224.augreg_in21k_ft_in1k", 224
    return image_model("ViT-Ti/16", name, size, val=32 if quick else 200, lr=1e-4)


def image_model(title, name, size, val, lr):
    data = {
        split: code("optimized_code:Clothes", split=split, count=count, size=size)
        for split, count in {"train": 480, "val": val}.items()
    }
    return f"{title} at {size} pixels", {
        "model": code(f"{ZOO}.timm_models:Classifier", name=name, classes=10),
        "warm_start": {"from": {"model": name, "owner": "timm"}, "into": "backbone"},
        "data": data | {"batch_size": 8},
        "train": {"epochs": 1, "optimizer": {"args": {"lr": lr}}},
    }


def distilbert(quick):
    length, counts = 32 if quick else 128, {"train": 320, "val": 200}
    data = {key: code("optimized_code:fortunes", split=key, count=n) for key, n in counts.items()}
    collate = code(f"{ZOO}.hub_models:Tokenize", name=DISTILBERT, max_length=length)
    return f"DistilBERT on up to {length} tokens", {
        "model": code(f"{ZOO}.hub_models:text_classifier", name=DISTILBERT, classes=4),
        "warm_start": {
            "from": {"model": DISTILBERT},
            "allow_missing": ["pre_classifier", "classifier"],
        },
        # Larger batches of these texts would be mostly padding.
        "data": data | {"collate": collate, "batch_size": 16, "val_batch_size": 2},
        "train": {"epochs": 1, "optimizer": {"args": {"lr": 1e-4}}},
    }


def code(target, **args):
    return {"target": target, "args": args}


def export(recipe, *overrides):
    store = FolderStore(recipe.with_suffix(".store"))
    context = lifecycle.open_run(store, load(recipe, overrides), "bench")
    with context.tracked():
        pipeline.train(context, PLAIN_TASKS, on_save=lambda _: None)
        [checkpoint], started = launch.chosen_checkpoints(context), time.perf_counter()
        made, report = launch.export(context, checkpoint, "onnx")
        seconds = time.perf_counter() - started
    assert made.passed, report_text.summary(report)
    path = exports.locate(context.run, made, download=True)[0]
    return Exported(context, checkpoint, report, path, seconds)


def compare(title, recipe, rounds):
    # The first is only for its file. The second takes all the steps of a plain export too.
    plain = export(recipe, "export.max_rows=4")
    ours = export(recipe, f"export.optimize.max_drop={MAX_DROP}")
    print(f"\n{report_text.markdown(ours.report).partition('## Optimization')[2].strip()}")
    weights = read_weights(plain.context.run.files, plain.checkpoint)
    reference = ReferenceModel(plain.context.builder(), weights=weights, step=plain.checkpoint.step)
    signature = Signature(reference)
    files = {OURS: ours.path, FULL: plain.path, **quantize_by_hand(plain.path, signature, recipe)}
    runners = {n: OnnxRunner(f, signature.interface.inputs, CPU, 1) for n, f in files.items()}
    scores = {name: accuracy(reference, runner) for name, runner in runners.items()}
    yield Result(f"{title}: accuracy", "shares", {name: [each] for name, each in scores.items()})

    rows = [reference.inputs_of([row]) for row in signature.first_rows[:4]]
    calls = {name: partial(run, runner) for name, runner in runners.items()}
    calls["PyTorch"] = reference.outputs
    samples = interleaved({n: partial(cpu_time, call, rows) for n, call in calls.items()}, rounds)
    least = scores[FULL] - MAX_DROP - 1e-9
    keep = [name for name in files if name != OURS and scores[name] >= least]
    best = min(keep, key=lambda name: median(samples[name]))
    targets = [Target(best, 1 / 0.95)]
    if "optimized" in ours.report:  # otherwise the two are one file
        targets.append(Target(FULL, 1))
    yield Result(f"{title}: one row", "ms", samples, targets)

    search = ours.report["optimization"]["seconds"]
    samples = {"the search": [search], "the plain export": [ours.seconds - search]}
    yield Result(f"{title}: exporting", "s", samples, [Target("the plain export", 8, "the search")])


def quantize_by_hand(file, signature, recipe):
    from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static

    feeds = CalibrationRows(signature, 64).feeds

    def static(source, target, **options):
        reader = SimpleNamespace(get_next=partial(next, iter(feeds), None))
        quantize_static(source, target, reader, **options)

    settings = {
        "dynamic": quantize_dynamic,
        "static, with its defaults": static,
        "static, per channel, unsigned": partial(
            static, per_channel=True, activation_type=QuantType.QUInt8
        ),
    }
    source, files = shutil.copy(file, recipe.with_suffix(".onnx")), {}
    for number, (name, quantize) in enumerate(settings.items()):
        files[name] = recipe.with_suffix(f".{number}.onnx")
        with without_library_logs():
            quantize(source, files[name])
    return files


def run(runner, inputs):
    return runner([each.numpy() for each in tree.tensors(inputs)])


def accuracy(reference, runner):
    right = []
    for rows in reference.groups():
        answers = run(runner, reference.inputs_of(rows))[0].argmax(1)
        right += [answer == row.sample[1] for answer, row in zip(answers, rows, strict=True)]
    return float(sum(right) / len(right))


def cpu_time(call, rows):
    started = time.thread_time()
    for row in rows:
        call(row)
    return (time.thread_time() - started) / len(rows)
