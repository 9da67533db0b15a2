"""What the built-in loop adds to each save: the model's answers on two rows."""

import torch

from benchmarks.bench.results import OURS, Result, Target, interleaved, timed
from benchmarks.bench.states import resnet
from trainrelay.evaluation.evidence import run_in_eval_mode, summarize_outputs

STEP = "a training step of 16 rows"


def measure(scratch, quick):
    model, images = resnet(quick), torch.rand(16, 3, 224, 224)
    optimizer = torch.optim.AdamW(model.parameters())

    def record():
        summarize_outputs(run_in_eval_mode(model, ((images[:2],), {}), seed=0)[0])

    def step():
        optimizer.zero_grad()
        model(images).square().mean().backward()
        optimizer.step()

    contestants = {OURS: lambda: timed(record), STEP: lambda: timed(step)}
    samples = interleaved(contestants, 1 if quick else 5)
    yield Result("The evidence of ResNet-50 at 224 pixels", "ms", samples, [Target(STEP, 0.1)])
