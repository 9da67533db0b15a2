"""Which rank stores, reads and deletes what."""

import math
from collections import Counter

import pytest
import torch

from tests.faults.scene import hooks
from tests.harness.project import state_of
from tests.scaling.support import in_legs, notes, ranked
from trainrelay.checkpoint.protocol.history import read_history, read_manifest
from trainrelay.export import launch as exporting

WIDE = (
    *("model.target=ranked:Blocks", "model.args.width=192", "train.ema=true"),
    *("train.epochs=1", "checkpoint.every.steps=2"),
)


def test_each_rank_stores_its_part_once_and_rank_zero_does_the_rest(project, three):
    run = project.train(*WIDE, *three, hooks(ranked("Traffic"))).run
    alone = read_history(project.train(*WIDE, id="alone").run).choose("latest")
    latest, traffic = read_history(run).choose("latest"), notes(project, "traffic")
    assert alone.bytes <= latest.bytes < 1.01 * alone.bytes
    puts = [each for each in traffic if each["verb"] == "put"]
    sizes = dict(zip(latest.shard_paths, (each.bytes for each in latest.shards), strict=True))
    stored = Counter()
    for each in puts:
        stored[each["rank"]] += sizes.get(each["path"], 0)
    assert stored.total() == latest.bytes
    assert min(stored[rank] for rank in range(3)) > 0.1 * latest.bytes
    assert {each["rank"] for each in puts if each["path"].endswith(".json")} == {0}
    assert {each["rank"] for each in traffic if each["verb"] == "delete"} == {0}
    before = {
        each["path"] for each in puts[: [p["path"] for p in puts].index(latest.position.path)]
    }
    assert before >= sizes.keys()


def test_a_frozen_part_is_stored_twice_by_all_together(project, three):
    run = project.train(*WIDE, *three, "train.freeze=[blocks,rare]", hooks(ranked("Traffic"))).run
    latest = read_history(run).choose("latest")
    frozen = {s.path(1) for s in latest.shards if s.group == "model:frozen"}
    puts = Counter(each["path"] for each in notes(project, "traffic") if each["verb"] == "put")
    assert len(frozen) == 3 and {puts[path] for path in frozen} == {1}
    assert latest.uploaded_bytes < 0.1 * latest.bytes


def test_a_sharded_rank_reads_only_its_rows(project):
    sharded = "train.processes=3", "train.strategy=fsdp", "checkpoint.keep.last=9"
    run = in_legs(project, *WIDE, stops=[5], legs=[sharded] * 2, hooks=[ranked("Traffic")])
    checkpoint = read_history(run).choose(5)
    sizes = {shard.path(1): shard.bytes for shard in checkpoint.shards}
    read = Counter()
    for each in notes(project, "traffic"):
        if each["verb"] == "get" and each["restoring"]:
            read[each["rank"]] += sizes.get(each["path"], 0)
    assert [read[rank] / checkpoint.bytes for rank in range(3)] == pytest.approx([1 / 3] * 3, 0.03)


def test_of_a_hook_a_rank_stores_only_what_is_its_own(project):
    run = project.train("train.processes=3", "train.epochs=1", hooks(ranked("Memory"))).run
    manifest = read_manifest(run.files, read_history(run).choose("latest").position)
    assert manifest["processes"] == 3
    assert {rank: list(own["tensors"]) for rank, own in manifest["ranks"].items()} == {
        "1": ["hook.0/mean"],
        "2": ["hook.0/mean"],
    }
    assert math.prod(manifest["tensors"]["hook.0/constant"]["shape"]) == 1000


def test_a_sharded_checkpoint_is_exported_by_one_process(project):
    sharded = "train.processes=3", "train.strategy=fsdp"
    context = project.train(*sharded, "train.ema=true", "train.epochs=1")
    best = read_history(context.run).choose("best")
    _, report = exporting.export(context, best, "onnx")
    assert report["passed"]
    assert report["metrics"]["pytorch"] == pytest.approx(best.metrics, rel=1e-4)
    assert all(type(each) is torch.Tensor for each in state_of(context.run)["ema"].values())
