"""What really happened in a simulated run, and the invariants that follow from it.

It sees every write at the moment that it lands, and uses none of the product's reasoning.
"""

import json
import re
from collections import Counter
from dataclasses import dataclass, field


@dataclass(eq=False)
class Commit:
    attempt: int
    step: int
    path: str
    shards: list[str]
    score: float | None
    best: int | None
    noted: bool = False
    """Its attempt has been told that it is stored."""
    hurt: bool = False
    released: bool = False
    """Retention has been free to delete it, at a time when no later attempt had resumed."""


@dataclass
class Claim:
    lineage: list[Commit]
    """What was live when it was made."""
    noted: set[Commit]
    heads: set[int] = field(default_factory=set)
    """The attempts that have led the run since."""


class Oracle:
    def __init__(self, files, keep, needed):
        self.files, self.keep, self.needed = files, keep, needed
        self.commits, self.claims = {}, {}
        self.lineages = {0: []}
        """For each attempt that has resumed, the checkpoints that led to its present state."""
        self.damaged, self.late_commits, self.writes = set(), Counter(), Counter()

    @property
    def newest(self):
        return max(self.claims, default=0)

    @property
    def head(self):
        return max(self.lineages)

    @property
    def lineage(self):
        return self.lineages[self.head]

    def is_readable(self, commit):
        return commit.path in self.files and commit.path not in self.damaged

    def is_intact(self, commit):
        return all(p in self.files and p not in self.damaged for p in [commit.path, *commit.shards])

    def claimed(self, attempt):
        noted = {each for each in self.lineage if each.noted}
        self.claims[attempt] = Claim(self.lineage[:], noted, {self.head})

    def owed(self, attempt):
        """What was live at the attempt's claim, and no other attempt has abandoned since."""
        claim = self.claims[attempt]
        return [c for c in claim.lineage if all(c in self.lineages[h] for h in claim.heads)]

    def fallbacks(self, attempt):
        return [each for each in self.owed(attempt) if not each.hurt and not each.released]

    def resumed(self, attempt, point, mounted):
        commit = point and self.commits[point["attempt"], point["step"]]
        if attempt > self.head:
            claim = self.claims[attempt]
            if commit:
                offered = [c for head in claim.heads for c in self.lineages[head]]
                assert commit in offered, f"resumed the abandoned {commit.path}"
            else:
                assert not claim.noted & set(self.owed(attempt)), "restarted from step 0"
            for each in self.fallbacks(attempt) if mounted else []:
                assert commit and commit.step >= each.step, f"passed over the intact {each.path}"
            for later, claim in self.claims.items():
                if later not in self.lineages and later != attempt:
                    claim.heads.add(attempt)
        before = self.lineages[commit.attempt] if commit else []
        self.lineages[attempt] = [each for each in before if each.step <= commit.step]

    def wrote(self, attempt, path, content):
        assert attempt in self.lineages, "wrote before it had recorded its resume point"
        assert path.startswith(f"checkpoints/attempt-{attempt:04d}/"), "wrote in another's folder"
        self.damaged.discard(path)
        self.writes[path] += 1
        step = re.search(r"step-(\d+)\.json", path)
        if not step or (attempt, int(step[1])) in self.commits:
            return
        manifest, lineage = json.loads(content), self.lineages[attempt]
        folder = path.rpartition("/")[0]
        shards = [f"{folder}/{shard['sha256']}.safetensors" for shard in manifest["shards"]]
        score = manifest["metrics"].get("score")
        commit = Commit(attempt, manifest["step"], path, shards, score, manifest["best"])
        commit.hurt = bool(self.damaged & set(shards))
        assert not (lineage and set(shards) & set(lineage[-1].shards)), "neighbours share a file"
        self.commits[attempt, commit.step] = commit
        lineage.append(commit)
        self.late_commits[attempt] += attempt < self.newest
        assert self.late_commits[attempt] <= 1, "went on after a later attempt had claimed"
        if attempt == self.head:
            self.check_whole(commit)
        self.release(attempt)

    def release(self, attempt):
        if attempt == self.head:
            required = self.required(self.lineages[attempt])
            for each in self.lineages[attempt]:
                each.released |= each not in required

    def required(self, lineage):
        scored = sorted((c for c in lineage if c.score is not None), key=lambda c: -c.score)
        chosen = {*lineage[-self.keep.last :], *scored[: self.keep.best]}
        chosen |= {c for c in lineage if self.keep.every and c.step % self.keep.every == 0}
        chosen |= {c for c in lineage if c.step in self.needed}
        named = {c.best for c in chosen if self.is_readable(c) and not c.released}
        return chosen | {c for c in lineage if c.step in named}

    def deleted(self, path):
        for each in self.lineage:
            if path == each.path and path not in self.damaged:
                assert each.released, f"deleted {path}, which retention must keep"
            elif path in each.shards and self.is_readable(each):
                self.check_whole(each)

    def check_whole(self, commit):
        lacking = [p for p in commit.shards if p not in self.files and p not in self.damaged]
        assert not lacking, f"{commit.path} is live, but lacks {lacking[0]}"

    def harmed(self, path):
        self.damaged.add(path)
        for each in self.commits.values():
            each.hurt |= path == each.path or path in each.shards
        self.release(self.head)  # What only a damaged manifest names is no longer needed.

    def check_history(self, history):
        found = [each.position.path for each in history.live]
        present = [each for each in self.lineage if self.is_readable(each)]
        live = [each.path for each in present if each.path in found or not each.released]
        assert found == live, "misjudged what is live"

    def check_swept(self, attempt, writes_before):
        """What another attempt has written since the sweep began may stay."""
        kept = [each for each in self.lineages[attempt] if each.path in self.files or each.hurt]
        used = {path for each in kept for path in [each.path, *each.shards]}
        stray = [p for p in self.files.keys() - used if self.writes[p] == writes_before[p]]
        assert not stray, "left files that nothing refers to"

    def check_tidy(self, result):
        kept = [each for each in self.lineage if each.path in self.files]
        assert kept[-1].step == result.step and result.best in [each.step for each in kept]
        for each in kept:
            each.released = False
        extra = [c.step for c in kept if c not in self.required(kept) and c.step != result.best]
        named = {each.best for each in kept}
        assert not set(extra) - named, f"kept the steps {extra} for no reason"
