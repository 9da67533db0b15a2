"""What a GPU adds: no waiting in a step, and snapshots that training cannot tear.

Each test that can has a twin on the CPU, so that the test itself is known to work.
"""

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from tests.harness.devices import EACH_DEVICE, meta_as_gpu
from tests.training.support import assert_exact, curves, key, own, steps
from trainrelay import Checkpointer, tree
from trainrelay.errors import CodeError
from trainrelay.export import launch as export_launch
from trainrelay.training.device import DevicePrefetcher, Readback


@pytest.fixture(params=EACH_DEVICE)
def device(request):
    return torch.device(request.param)


def keep_busy(device):
    """Queues work, so that the host runs ahead of a GPU."""
    if device.type == "cuda":
        torch.cuda._sleep(200_000_000)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_snapshot_is_not_torn_by_what_runs_next(tmp_path, device, overlap):
    def make():
        size = 4096 if device.type == "cuda" else 8
        layers = torch.nn.Conv2d(size, size, 1), torch.nn.BatchNorm2d(size)
        return torch.nn.Sequential(*layers).to(device, memory_format=torch.channels_last)

    def fill(value):
        for tensor in model.state_dict().values():
            tensor.fill_(value)

    model, restored = make(), make()
    options = {"folder": tmp_path, "keep": {"every": 1}, "overlap": overlap}
    with Checkpointer("torn", {"model": model}, **options) as checkpointer:
        checkpointer.restore()
        for step in (1, 2, 3):
            keep_busy(device)
            fill(step)
            checkpointer.save(step)
            fill(-1)

    for step in (1, 2, 3):
        Checkpointer("torn", {"model": restored}, folder=tmp_path).load(step)
        assert all((each == step).all() for each in restored.state_dict().values())
    Checkpointer("torn", {"model": model}, folder=tmp_path).restore()
    assert all((each == 3).all() for each in model.state_dict().values())


def test_a_resume_is_exact_with_overlap(project, device):
    settings = f"train.device={device}", "train.deterministic=true", "train.ema=0.9"
    assert_exact(project, *settings, at=[10], then=["checkpoint.overlap=true"])


def test_what_was_trained_on_the_device_passes_the_gate_on_the_cpu(project, device):
    setting = "auto" if device.type == "cuda" else "cpu"
    context = project.train(f"train.device={setting}", "export.provider=cpu")
    [checkpoint] = export_launch.chosen_checkpoints(context)
    _, report = export_launch.export(context, checkpoint, "onnx")

    assert report["passed"] and report["matches_training"]
    logged = (context.run.root / "metrics.jsonl").read_text()
    assert ("system/peak_gpu_memory_mb" in logged) == (device.type == "cuda")


def test_batches_arrive_whole_while_the_host_runs_ahead(device):
    feed, sums = DevicePrefetcher(device), []
    for number in range(8):
        batch = feed({"x": torch.tensor(number).expand(1 << 18), "name": "text"})
        keep_busy(device)
        sums.append(batch["x"].sum())

    assert (batch["x"].device.type, batch["name"]) == (device.type, "text")
    assert Readback(sums, device).wait() == [number << 18 for number in range(8)]


def mixed_batch():
    from torchvision.tv_tensors import BoundingBoxes, Image

    return {
        "image": Image(torch.rand(1, 1, 8, 10).expand(1, 3, 8, 10)),
        "boxes": BoundingBoxes([[1, 2, 3, 4]], format="XYWH", canvas_size=(8, 10)),
        "text": pack_sequence([torch.ones(2, 1), torch.ones(3, 1)], enforce_sorted=False),
    }


def assert_still_itself(batch, device):
    assert [type(each).__name__ for each in batch.values()] == [
        "Image",
        "BoundingBoxes",
        "PackedSequence",
    ]
    assert (batch["boxes"].format.name, batch["boxes"].canvas_size) == ("XYWH", (8, 10))
    places = {path: each.device.type for path, each in tree.leaves(batch)}
    assert places.pop(("text", "batch_sizes")) == "cpu"
    assert set(places.values()) == {device.type}


def test_a_moved_batch_keeps_its_types_and_its_batch_sizes(monkeypatch):
    with meta_as_gpu(monkeypatch) as gpu:
        batch = DevicePrefetcher(gpu)(mixed_batch())
    assert_still_itself(batch, meta := torch.device("meta"))
    assert_still_itself(tree.to_device(mixed_batch(), meta), meta)


def test_a_flip_on_the_device_moves_the_boxes(device):
    from torchvision.transforms.v2 import RandomHorizontalFlip

    batch = DevicePrefetcher(device)(mixed_batch())

    assert_still_itself(batch, device)
    _, boxes = RandomHorizontalFlip(1)(batch["image"], batch["boxes"])
    assert boxes.tolist() == [[6, 2, 3, 4]]
    assert torch.nn.GRU(1, 2).to(device)(batch["text"])[1].shape == (1, 2, 2)


@pytest.mark.parametrize("workers", [0, 2])
def test_hooks_get_the_types_that_the_data_gave(project, device, workers):
    project.write("typed.py", TYPED)
    run = project.train(
        key("model", own("Convolutional")),
        key("data", {"train": own("images", count=16), "val": own("images", count=8)}),
        key("data", {"collate": {"ref": "typed:collate"}, "workers": workers}),
        key("train", {"device": str(device), "channels_last": True, "epochs": 1}),
        key("train.hooks", [{"target": "typed:Checks"}]),
    ).run
    assert steps(run, "train/loss") == [1, 2]


TYPED = """
from torch.utils.data import default_collate
from torchvision.tv_tensors import Image

def collate(samples):
    images, labels = default_collate(samples)
    return Image(images[:, :1].expand_as(images)), labels

class Checks:
    def before_step(self, training):
        [(images, _)] = training.batches
        assert type(images) is Image and images.device == training.device
"""


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "workers"), [("fp32", 0), ("bf16", 2), ("fp16", 0)])
def test_an_ordinary_step_never_waits_for_the_gpu(project, precision, workers):
    settings = {"device": "cuda", "precision": precision, "accumulate": 2, "clip_norm": 1}
    settings |= {"ema": 0.9, "retries": 0, "optimizer": {"args": {"fused": precision == "fp16"}}}

    def train(id, **hook):
        hooks = key("train.hooks", [own("NoWaiting", first=3, last=6, **hook)])
        overrides = key("train", settings), f"data.workers={workers}", "checkpoint.every.steps=99"
        return project.train(*overrides, hooks, id=id).run

    assert steps(train("free"), "train/loss")[-1] == 21
    with pytest.raises(CodeError, match="synchronizing"):
        train("waits", read=True)


def test_losses_that_arrive_late_give_the_same_curve(project):
    """As from a GPU, where a reading is not there yet when it is first looked at."""
    on_time = project.train(id="on time").run
    late = project.train(key("train.hooks", [own("LateReadings")]), id="late").run

    assert curves(late) == curves(on_time)
