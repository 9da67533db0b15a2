"""The bytes that a save uploads, and the memory that saving and restoring take."""

from benchmarks.bench import memory, savers
from benchmarks.bench.results import OURS, Result, Target
from benchmarks.bench.states import resnet, with_adamw
from trainrelay.checkpoint.io_threads import THREADS
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.checkpoint.save.snapshot import SHARD_BYTES
from trainrelay.store.lookup import default_store


def measure(_, quick):
    model = resnet(quick, classes=10)
    model.backbone.requires_grad_(False)
    save = savers.checkpointer(with_adamw(model), "frozen", keep={"every": 1})
    for _ in range(6):
        save()
    history = read_history(default_store().open("frozen", "frozen"))
    first, _, *later = (each.uploaded_bytes for each in history.live)
    samples = {"first save": [first] * len(later), "third and later": later}
    target = Target("first save", 0.02, "third and later")
    yield Result("Uploaded, with a frozen ResNet-50 and 10 classes", "MB", samples, [target])

    rounds = range(1 if quick else 3)
    saved = [memory.apart(memory.saving, f"memory-{n}", resnet, quick) for n in rounds]
    allowed = f"the state and {THREADS} shards"
    samples = {
        OURS: [each["memory"] for each in saved],
        allowed: [each["state"] + THREADS * SHARD_BYTES for each in saved],
    }
    yield Result("Extra memory for saving", "MB", samples, [Target(allowed, 1)])

    restored = [memory.apart(memory.restoring, f"memory-{n}", resnet, quick) for n in rounds]
    allowed = f"{THREADS + 1} shards"
    samples = {
        OURS: [each["memory"] for each in restored],
        allowed: [(THREADS + 1) * SHARD_BYTES for _ in rounds],
    }
    yield Result("Extra memory for restoring", "MB", samples, [Target(allowed, 1)])
