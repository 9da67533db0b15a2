"""Tokens a second of the causal_lm recipe's version, beside transformers' `generate`.

distilgpt2 is fine-tuned for a few steps on the files of Debian's package fortunes. Each contestant
turns a prompt into text greedily, and no end token stops it. The time is CPU time on one thread.
"""

import json
import os
import time
from functools import partial
from unittest import mock

import torch

from benchmarks.bench.optimized import export, one_thread
from benchmarks.bench.optimized_code import FORTUNES, fortunes
from benchmarks.bench.results import Result, Target, interleaved
from trainrelay.artifact.processor_runtime import PROCESSOR_FOLDER, Processor
from trainrelay.artifact.runner import CPU, OnnxRunner
from trainrelay.checkpoint.restore import read_weights
from trainrelay.export import report_text
from trainrelay.export.reference_model import ReferenceModel

MODEL = "distilbert/distilgpt2"
# Each trial with layers in full precision would add half a minute.
OPTIMIZE = "{max_drop: 0.01, trials: 0}"
PEER, FULL, OPTIMIZED = "transformers", "trainrelay", "trainrelay with optimize"
PROMPTS = (
    "The best way to keep a computer from losing a night of work is to",
    "A lawyer, a cook and the captain of a starship walk into a bar, and the",
)


def measure(scratch, quick):
    if not FORTUNES.is_dir():
        print("\ngeneration is left out: install the package fortunes, or set FORTUNES")
        return
    (recipe := scratch / "generation.yaml").write_text("extends: causal_lm\ntrain: {epochs: 1}\n")
    write_tables(data := scratch / "fortunes", quick)
    with one_thread(), mock.patch.dict(os.environ, DATA=str(data), MODEL=MODEL):
        yield from compare(recipe, *((8, 2) if quick else (64, 5)))


def write_tables(data, quick):
    data.mkdir()
    for split, count in {"train": 64, "val": 16 if quick else 128}.items():
        texts = [" ".join(text.split()[:40]) for text, _ in fortunes(split, count)]
        (data / f"{split}.jsonl").write_text("".join(f"{json.dumps({'text': t})}\n" for t in texts))


def compare(recipe, tokens, rounds):
    plain = export(recipe, "export.provider=cpu", "export.max_rows=4")
    ours = export(recipe, "export.provider=cpu", f"export.optimize={OPTIMIZE}")
    print(f"\n{report_text.markdown(ours.report).partition('## Optimization')[2].strip()}")
    generators = {PEER: transformers_generator(plain), FULL: shipped_generator(plain)}
    generators[OPTIMIZED] = shipped_generator(ours)
    for prompt in PROMPTS:
        assert generators[FULL](prompt, tokens) == generators[PEER](prompt, tokens)
    speeds = {name: partial(tokens_a_second, each, tokens) for name, each in generators.items()}
    targets = [Target(PEER, 1.3, FULL, at_least=True), Target(PEER, 2, OPTIMIZED, at_least=True)]
    title = f"distilgpt2 writes {tokens} tokens"
    yield Result(title, "tokens a second", interleaved(speeds, rounds, warm_up=0), targets)

    full, *others = ours.report["optimization"]["candidates"]
    shipped = next((each for each in others if each["ships"]), full)
    for name, unit in {"loss": "nats a token", "bits_per_byte": "bits a byte"}.items():
        before, after = full["metrics"][name], shipped["metrics"][name]
        figures = {FULL: [before], OPTIMIZED: [after], "the cost": [after - before]}
        yield Result(f"distilgpt2's {name} on held-out texts", unit, figures)


def shipped_generator(exported):
    """Through the version's processor, as `predict` and `endpoint` run it."""
    folder = exported.path.parent
    signature = json.loads((folder / "metadata.json").read_text())["signature"]
    run = OnnxRunner(exported.path, [each["name"] for each in signature["inputs"]], CPU, 1)
    processor = Processor.load(folder / PROCESSOR_FOLDER)
    processor.instance.end_ids = []

    def generate(prompt, tokens):
        row = processor.read({"prompt": prompt, "max_new_tokens": tokens})
        [prediction] = processor.predict(run, [row], signature)
        assert prediction["tokens"] == tokens
        return prediction["text"]

    return generate


def transformers_generator(exported):
    """With the adapter merged, and with a cache."""
    from transformers import AutoTokenizer

    weights = read_weights(exported.context.run.files, exported.checkpoint)
    trained = ReferenceModel(
        exported.context.builder(), weights=weights, step=exported.checkpoint.step
    )
    model, tokenizer = trained.model.merge_and_unload(), AutoTokenizer.from_pretrained(MODEL)
    model.generation_config.eos_token_id = None

    @torch.inference_mode()
    def generate(prompt, tokens):
        inputs = tokenizer(prompt, return_tensors="pt")
        written = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, use_cache=True)
        written = written[0, inputs.input_ids.shape[1] :]
        assert len(written) == tokens
        return tokenizer.decode(written, skip_special_tokens=True)

    return generate


def tokens_a_second(generate, tokens):
    started = time.thread_time()
    for prompt in PROMPTS:
        generate(prompt, tokens)
    return len(PROMPTS) * tokens / (time.thread_time() - started)
