"""One save and one restore of ResNet-50 and AdamW, in the embedded MLflow store."""

import shutil
from pathlib import Path

import torch

from benchmarks.bench import savers
from benchmarks.bench.results import OURS, Result, Target, interleaved, part, timed
from benchmarks.bench.states import resnet, size_of, with_adamw
from trainrelay import Checkpointer
from trainrelay.store.lookup import default_store

TORCH_SAVE, TORCH_LOAD = "torch.save, log_artifact", "download, torch.load"


def measure(scratch, quick):
    objects, rounds = with_adamw(resnet(quick)), 1 if quick else 21
    what = f"ResNet-50 and AdamW ({size_of(objects) / 1e6:.0f} MB)"
    run = default_store().open("peer", "peer")
    with run.connection.to("get the client") as client:
        file = scratch / "state.pt"

    def upload(sync):
        client.log_artifact(run.run_id, file)
        if sync:
            savers.sync(run.files.local(file.name))

    ours, durable = savers.checkpointer(objects), f"{TORCH_SAVE}, fsync"
    peers = {
        TORCH_SAVE: savers.torch_save(objects, file, lambda: upload(sync=False)),
        "dcp.async_save": savers.async_save(objects, scratch / "dcp"),
        "Lightning, async": savers.lightning(objects, scratch / "state.ckpt"),
    }
    samples = interleaved({"bare copy": savers.bare_copy(objects), OURS: ours, **peers}, rounds)
    targets = [Target("bare copy", 1.5), *(Target(name, 1) for name in peers)]
    yield Result(f"Blocked by one save of {what}", "ms", part(samples, "blocked"), targets, True)

    peer = savers.torch_save(objects, file, lambda: upload(sync=True))
    samples = part(interleaved({OURS: ours, durable: peer}, rounds), "stored")
    yield Result("A save until it is committed", "ms", samples, [Target(durable, 1)], True)

    def load():
        state = torch.load(client.download_artifacts(run.run_id, file.name, str(downloads)))
        for name, each in objects.items():
            each.load_state_dict(state[name])

    def peer_restore():
        downloads.mkdir()
        seconds = timed(load)
        shutil.rmtree(downloads)
        return seconds

    downloads, restoring = Path(scratch, "downloads"), Checkpointer("bench", objects)
    samples = interleaved(
        {OURS: lambda: timed(restoring.restore), TORCH_LOAD: peer_restore}, rounds
    )
    yield Result(
        "A restore, which only ours verifies", "ms", samples, [Target(TORCH_LOAD, 1)], True
    )
