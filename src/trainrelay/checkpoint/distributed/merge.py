"""Joins what the ranks have stored into one manifest. docs/checkpoints.md has the format."""

from typing import Any

from trainrelay.checkpoint.format.manifest import Shard

Stored = tuple[list[Shard], dict[str, Any]]
"""Stored shards, and what the manifest is to say of the tensors and the state."""


def merge_ranks(by_rank: list[Stored]) -> Stored:
    (shards, content), *others = by_rank
    ranks = {}
    for rank, (their_shards, theirs) in enumerate(others, 1):
        own = theirs["own"]
        for entry in (*theirs["tensors"].values(), *own["tensors"].values()):
            for piece in entry["pieces"]:
                piece["shard"] += len(shards)
        for name, entry in theirs["tensors"].items():
            known = content["tensors"].setdefault(name, entry | {"pieces": []})
            known["pieces"] += entry["pieces"]
        if any(own.values()):
            ranks[str(rank)] = own
        shards = shards + their_shards
    return shards, content | ({"processes": len(by_rank), "ranks": ranks} if others else {})
