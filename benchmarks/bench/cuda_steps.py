"""The built-in loop on a GPU, beside a bare loop and Lightning, in turns.

All three train the same model under bf16 with AdamW, on pinned batches from four workers.
"""

import itertools
import uuid
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from benchmarks.bench import savers
from benchmarks.bench.memory import apart
from benchmarks.bench.results import OURS, Result, Target
from benchmarks.bench.states import resnet
from benchmarks.bench.turns import race, taking_turns
from benchmarks.bench.workloads import recipe
from trainrelay.recipe.load import load
from trainrelay.runs import lifecycle
from trainrelay.store.folder import FolderStore
from trainrelay.training import launch

RESNET, TRANSFORMER, BARE = "ResNet-50", "a small transformer", "bare loop"
_WORDS, _CLASSES, _DIFFERENT = 8192, 10, 256


class Workload(NamedTuple):
    model: str
    device: str
    quick: bool

    @property
    def sizes(self):
        """The samples of a step, the steps of a turn, and the turns."""
        return (4, 4, 3) if self.quick else (128, 40, 10)

    @property
    def steps(self):
        return self.sizes[1] * self.sizes[2]

    @property
    def workers(self):
        return 1 if self.quick else 4

    @property
    def in_bf16(self):
        return self.device == "cuda"


def measure(device, name, scratch, quick, has_lightning):
    for model in (RESNET, TRANSFORMER):
        workload = Workload(model, device, quick)
        batch, turn, turns = workload.sizes
        contestants = {BARE: partial(apart, bare, workload), OURS: partial(ours, workload, scratch)}
        targets = [Target(BARE, 0.97, at_least=True)]
        if has_lightning:
            contestants["Lightning"] = partial(apart, lightning, workload)
            targets.append(Target("Lightning", 1, at_least=True))
        samples = {
            who: [batch * turn / seconds for seconds in raced["turns"]]
            for who, raced in race(contestants, turns).items()
        }
        title = f"Training {model} in batches of {batch} on {name}"
        yield Result(title, "samples a second", samples, targets, True)


def ours(workload, scratch, pipe):
    settings = workload._asdict()
    train = {"steps": workload.steps, "device": workload.device, "retries": 0}
    train["precision"] = "bf16" if workload.in_bf16 else "fp32"
    model, data = (model_in_turns, {"pipe": pipe, **settings}), (Samples, settings)
    never = {"every": {"steps": 10**9}}
    file = recipe(scratch, model, data, workload.sizes[0], train=train, checkpoint=never)
    source = load(file, [f"data.workers={workload.workers}"])
    context = lifecycle.open_run(FolderStore(scratch / "store"), source, uuid.uuid4().hex)
    launch.train_stage(context, context.loaded.stages[0], lambda saved: None)


def bare(workload, pipe):
    model = model_in_turns(pipe, *workload).to(workload.device)
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in _loader(workload):
        inputs, labels = (each.to(workload.device, non_blocking=True) for each in batch)
        optimizer.zero_grad()
        with torch.autocast(workload.device, torch.bfloat16, workload.in_bf16):
            loss = cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()


def lightning(workload, pipe):
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model_in_turns(pipe, *workload)

        def training_step(self, batch):
            return cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    options = savers.quiet_lightning() | {"accelerator": workload.device, "devices": 1}
    options |= {"precision": "bf16-mixed" if workload.in_bf16 else "32-true", "logger": False}
    # Left to look for a cluster, it would start MPI wherever mpi4py is installed.
    trainer = Trainer(max_epochs=1, plugins=[LightningEnvironment()], **options)
    trainer.fit(Module(), _loader(workload))


def _loader(workload):
    options = {"num_workers": workload.workers, "pin_memory": workload.device == "cuda"}
    return torch.utils.data.DataLoader(Samples(*workload), workload.sizes[0], True, **options)


class Samples(torch.utils.data.Dataset):
    """Random images or tokens, for one pass that lasts the whole race."""

    def __init__(self, model, device, quick):
        workload, side = Workload(model, device, quick), 32 if quick else 224
        self.count = workload.steps * workload.sizes[0]
        if model == RESNET:
            self.inputs = torch.randint(256, (_DIFFERENT, 3, side, side), dtype=torch.uint8)
        else:
            self.inputs = torch.randint(_WORDS, (_DIFFERENT, 8 if quick else 256))

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.inputs[index % _DIFFERENT], index % _CLASSES


def model_in_turns(pipe, model, device, quick):
    built = ImageModel(quick) if model == RESNET else Transformer(*((8, 1) if quick else (512, 6)))
    turn, calls = Workload(model, device, quick).sizes[1], itertools.count(1)

    def finish_turn(module, _):
        """Or the work that is queued would run in the next contestant's turn."""
        if module.training and next(calls) % turn == 0 and device == "cuda":
            torch.cuda.synchronize()

    built.register_forward_pre_hook(finish_turn)
    return taking_turns(built, turn, pipe)


class ImageModel(nn.Module):
    def __init__(self, quick):
        super().__init__()
        self.resnet = resnet(quick).to(memory_format=torch.channels_last)

    def forward(self, images):
        return self.resnet(images.to(torch.float32, memory_format=torch.channels_last) / 255)


class Transformer(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        self.tokens, self.places = nn.Embedding(_WORDS, width), nn.Embedding(256, width)
        layer = nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        self.head = nn.Linear(width, _CLASSES)

    def forward(self, tokens):
        hidden = self.tokens(tokens) + self.places.weight[: tokens.shape[1]]
        return self.head(self.encoder(hidden).mean(1))
