"""`predict` beside a hand-written loop, and `endpoint` beside `mlflow models serve`.

The versions are made by the ready recipes from random weights, so nothing is downloaded.
"""

import base64
import json
import multiprocessing
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from benchmarks.bench import serving_peers as peers
from benchmarks.bench.results import OURS, Result, Target, interleaved, part

LOOP, MLFLOW = "hand-written loop", "mlflow models serve"
IMAGES, TEXTS = "image_classifier", "text_classifier"
TITLES = {IMAGES: "ResNet-18", TEXTS: "a DistilBERT of 2 layers, 128 wide"}
WORDS = [f"word{number}" for number in range(5000)]


def measure(scratch, quick):
    register_versions(scratch, quick)
    yield from measure_predict(scratch, quick)
    yield from measure_growth(scratch, quick)
    yield from measure_endpoint(scratch, quick)


def measure_predict(scratch, quick):
    """Both load the model in each round. Neither pays for its imports, which are timed apart."""
    photos = write_photos(scratch / "many", 4 if quick else 96)
    texts = write_texts(scratch / "many.csv", 64 if quick else 4000)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:

        def rate(*call):
            return child.submit(peers.rows_a_second, *call).result()

        for name, given in [(IMAGES, photos), (TEXTS, texts)]:
            by_hand, ours = scratch / "by_hand.jsonl", scratch / "ours.jsonl"
            contestants = {
                LOOP: partial(rate, peers.predict_by_hand, version_folder(name), given, by_hand),
                OURS: partial(rate, peers.predict_with_trainrelay, name, given, ours),
            }
            samples = interleaved(contestants, 1 if quick else 3)
            scores = (
                [json.loads(line)["score"] for line in file.read_text().splitlines()]
                for file in (by_hand, ours)
            )
            np.testing.assert_allclose(*scores, atol=1e-4)
            target = Target(LOOP, 0.9, at_least=True)
            yield Result(f"predict with {TITLES[name]}", "rows a second", samples, [target])


def measure_growth(scratch, quick):
    """The whole command, from its start to its end."""

    def run(table):
        command = [sys.executable, "-m", "trainrelay", "predict", TEXTS, table, "-o", "out.csv"]
        started, peak = time.perf_counter(), 0
        process = psutil.Popen(command, cwd=scratch, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
        assert process.wait() == 0
        return {"seconds": time.perf_counter() - started, "memory": peak}

    counts = (1, 10, 100) if quick else (1, 2000, 20_000)
    one, few, many = names = [f"{count:,} rows".replace("1 rows", "1 row") for count in counts]
    tables = [write_texts(scratch / f"{count}.csv", count) for count in counts]
    contestants = {name: partial(run, table) for name, table in zip(names, tables, strict=True)}
    samples = interleaved(contestants, 1 if quick else 2, warm_up=0)
    seconds = part(samples, "seconds")
    seconds["the limit for 1 row"] = [3] * len(seconds[one])
    targets = [Target("the limit for 1 row", 1, one), Target(few, 10, many)]
    yield Result("The predict command on texts", "s", seconds, targets)
    yield Result("Its peak memory", "MB", part(samples, "memory"), [Target(few, 1.1, many)])


def measure_endpoint(scratch, quick):
    """The target is for the small model. With ResNet-18, both spend their time in the model."""
    photos = sorted((scratch / "photos").rglob("*.jpg"))
    rows = {
        IMAGES: [{"image": base64.b64encode(each.read_bytes()).decode()} for each in photos],
        TEXTS: [{"text": text} for text in random_texts(200)],
    }
    for name, targets in [(IMAGES, []), (TEXTS, [Target(MLFLOW, 1.5, at_least=True)])]:
        ours = ["trainrelay", "endpoint", name]
        theirs = ["mlflow", "models", "serve", "-m", version_folder(name), "--env-manager", "local"]
        with peers.serving(scratch, theirs, ours) as ports:
            load = partial(peers.requests_a_second, rows[name], 16, 0.3 if quick else 1.5)
            contestants = {MLFLOW: partial(load, ports[0]), OURS: partial(load, ports[1])}
            samples = interleaved(contestants, 1 if quick else 3)
        title = f"16 clients that send a row at a time to {TITLES[name]}"
        yield Result(title, "requests a second", samples, targets)


def register_versions(scratch, quick):
    import transformers

    transformers.logging.disable_progress_bar()
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = transformers.DistilBertTokenizer(vocab={w: n for n, w in enumerate(vocabulary)})
    tokenizer.save_pretrained(bert := scratch / "bert")
    config = transformers.DistilBertConfig(
        vocab_size=len(vocabulary), dim=128, hidden_dim=512, n_heads=2, n_layers=2
    )
    config.save_pretrained(bert)
    small = ["data.train.args.size=32", "data.val.args.size=32"] if quick else []
    for name, data, model, overrides in [
        (IMAGES, write_photos(scratch / "photos", 20), "resnet18", ["data.workers=0", *small]),
        (TEXTS, write_texts(scratch / "texts.csv", 200), bert, []),
    ]:
        command = [sys.executable, "-m", "trainrelay", "run", name, *overrides]
        command += ["warm_start=null", "train.epochs=1"]
        environment = os.environ | {"DATA": str(data), "MODEL": str(model)}
        done = subprocess.run(command, cwd=scratch, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


def version_folder(name):
    from trainrelay.serving.reference import ModelReference

    reference = ModelReference.parse(name)
    return Path(reference.model.files(reference.resolve()).local("MLmodel")).parent


def write_photos(folder, count):
    """Smooth JPEGs of 500 by 375 pixels, the commonest size in ImageNet."""
    for number in range(count):
        pixels = np.random.default_rng(number).integers(0, 256, (12, 16, 3), dtype=np.uint8)
        (file := folder / "ab"[number % 2] / f"{number:04}.jpg").parent.mkdir(0o755, True, True)
        Image.fromarray(pixels).resize((500, 375), Image.Resampling.BICUBIC).save(file)
    return folder


def random_texts(count):
    rng = random.Random(0)
    return [" ".join(rng.choices(WORDS, k=rng.randint(5, 30))) for _ in range(count)]


def write_texts(file, count):
    rows = (f"{text},{'ab'[number % 2]}\n" for number, text in enumerate(random_texts(count)))
    file.write_text("text,label\n" + "".join(rows))
    return file
