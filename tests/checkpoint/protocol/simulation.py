"""Attempts of one run, interleaved at every call to a store that is kept in memory.

The attempts run the product's own code, each in a greenlet. One seed decides who goes next,
who crashes or freezes, which call fails, and which file is damaged.
"""

import json
import random
from collections import Counter
from contextlib import suppress

from greenlet import getcurrent, greenlet

from tests.checkpoint.protocol.oracle import Oracle
from trainrelay.checkpoint.format.manifest import CheckpointInfo
from trainrelay.checkpoint.protocol import records
from trainrelay.checkpoint.protocol.attempt import Attempt
from trainrelay.checkpoint.protocol.history import (
    read_history,
    read_manifest,
    read_shard,
    verify_checkpoints,
)
from trainrelay.errors import Damaged, Outage, Superseded, TrainrelayError
from trainrelay.recipe.schema import KeepConfig
from trainrelay.store.base import RunInfo
from trainrelay.store.status import record_own_outcome

MONITOR = {"metric": "score", "mode": "max"}


class Crash(BaseException):
    pass


class Process:
    """One process's view of the store: a `Run`, and its `Files`."""

    run_id = "simulated"

    def __init__(self, world, healthy=False):
        self.world, self.oracle, self.dice = world, world.oracle, world.dice
        self.files, self.number, self.dead = self, None, False
        self.flaky = 0 if healthy else self.dice.choice([0, 0, 0.03, 0.15])
        self.patient = self.dice.random() < 0.7
        self.mounted = healthy or self.dice.random() > 0.06
        self.garbled, self.sent, self.wrote_status = set(), [], False

    def call(self, effect):
        """Others may run first. The call may fail before it takes effect, or after."""
        while True:
            if self.dead:
                raise Crash
            if getcurrent().parent:
                getcurrent().parent.switch()
            if self.dice.random() >= self.flaky:
                return effect()
            if self.dice.random() < 0.5:
                effect()
            if not self.patient:
                raise Outage("503")

    def info(self):
        return self.call(lambda: RunInfo(self.run_id, "", 0, dict(self.world.records), {}))

    def record(self, key, value):
        def effect():
            kind, _, number = key.partition(".")
            if key not in self.world.records and kind == "claim":
                self.oracle.claimed(int(number))
            if key not in self.world.records and kind == "resume":
                self.oracle.resumed(int(number), json.loads(value), self.mounted)
            return self.world.records.setdefault(key, value)

        return self.call(effect)

    def set_tags(self, tags):
        self.wrote_status = True

    def set_status(self, status):
        self.wrote_status = True

    def put(self, path, content):
        content = b"".join(content) if isinstance(content, list) else content

        def effect():
            self.world.files[path] = content
            self.oracle.wrote(self.number, path, content)

        self.sent.append(path)
        self.check_mounted()
        self.call(effect)

    def get(self, path):
        self.check_mounted()
        content = self.call(lambda: self.world.files.get(path))
        if content and path not in self.garbled and self.dice.random() < self.flaky:
            self.garbled.add(path)  # one bad transfer
            return content[:-1]
        return content

    def list(self, folder):
        """One attempt's folder at a time. What is not mounted lists as empty."""
        files = self.world.files if self.mounted else {}
        folders = self.call(lambda: sorted({path.rpartition("/")[0] for path in files}))
        return [
            path
            for each in folders
            for path in self.call(lambda each=each: sorted(p for p in files if p.startswith(each)))
        ]

    def delete(self, path):
        def effect():
            if self.world.files.pop(path, None) is not None:
                self.oracle.deleted(path)

        self.check_mounted()
        self.call(effect)

    def check_mounted(self):
        if not self.mounted:
            raise Outage("not mounted")

    def attempt(self):
        """Claim, resume, train to the end, finish, and write how it ended."""
        world, result, error = self.world, None, None
        try:
            self.number = records.claim(self)
            assert self.number not in world.numbers, "two attempts have one number"
            world.numbers.add(self.number)
            attempt = Attempt(self, self.number, world.keep, lambda _: world.needed)
            self.train(attempt, self.resume(attempt))
            result = self.finish(attempt)
        except TrainrelayError as ending:
            error = ending
        world.seen[type(error).__name__ if error else "finished"] += 1
        if self.number:
            self.patient, late = True, self.oracle.newest > self.number
            with suppress(Superseded):
                record_own_outcome(self, error, lambda run: records.check_newest(run, self.number))
            assert not (late and self.wrote_status), "wrote a status after a later claim"
        return result, error

    def resume(self, attempt):
        def read(checkpoint):
            manifest = read_manifest(self, checkpoint.position)
            contents = [read_shard(self, checkpoint.attempt, each) for each in checkpoint.shards]
            assert all(each.endswith(b"intact") for each in contents), "restored damaged bytes"
            return manifest

        try:
            is_listed = attempt.has_checkpoint(0)
            restored = attempt.resume(read)
        except Damaged:
            if self.mounted and self.oracle.newest == self.number:
                assert not self.oracle.fallbacks(self.number), "gave up on an intact checkpoint"
                assert self.world.seen["damage"], "lost every checkpoint, with nothing damaged"
            raise
        assert is_listed == bool(restored), "misjudged whether there is a checkpoint"
        owed = self.oracle.owed(self.number)
        self.world.seen["fall-back"] += bool(restored and owed and restored["step"] < owed[-1].step)
        return restored or {"step": 0, "top": None}

    def train(self, attempt, state):
        """Scores differ between attempts, as they may on a GPU, so an abandoned one can be best."""
        step, top = state["step"], state["top"]
        while step < self.world.steps:
            step = min(self.world.steps, step + self.dice.choice([1, 1, 2]))
            score = self.dice.choice([None, 0, 1, 2, step // 2, step // 2])
            if score is not None and (top is None or score > top[0]):
                top = score, step
            metrics = {} if score is None else {"score": score}
            shards = [
                (
                    "model",
                    [f"{step} of {self.number}, copy {attempt.copy_for(step)}, intact".encode()],
                ),
                ("model:frozen", [f"copy {attempt.copy_for(step)}, intact".encode()]),
            ]
            lineage = self.oracle.lineages.get(self.number, [])
            held = {p for each in lineage if self.oracle.is_readable(each) for p in each.shards}
            self.sent = []
            attempt.commit(
                CheckpointInfo(step, 0, metrics, MONITOR, top and top[1]), shards, {"top": top}
            )
            assert not held & set(self.sent), "sent a shard that a kept manifest names"
            self.oracle.commits[self.number, step].noted = True

    def finish(self, attempt):
        oracle, lineage = self.oracle, self.oracle.lineages[self.number]
        late = oracle.newest > self.number
        broken = [each.step for each in lineage if not oracle.is_intact(each)]
        oracle.release(self.number)
        writes = oracle.writes.copy()
        result = attempt.finish()
        assert not late, "finished after a later claim"
        assert not set(result) & set(broken), "finished on a damaged checkpoint"
        if oracle.newest == self.number:
            oracle.check_swept(self.number, writes)
        scored = [c for c in lineage if c.score is not None and not c.hurt and not c.released]
        if scored and oracle.newest == self.number:
            best = next(each for each in lineage if each.step == result.best)
            rank = [(c.score if c.score is not None else -1, -c.step) for c in (best, *scored)]
            assert rank[0] == max(rank), "misjudged the best"
        return result

    def verify(self):
        """`trainrelay verify` beside the attempts, which delete what it is reading."""
        self.mounted = True
        with suppress(Outage):
            try:
                alarms = [each for each in verify_checkpoints(self) if each["damage"]]
            except Damaged as error:
                alarms = [error]
            assert self.world.seen["damage"] or not alarms, f"a false alarm: {alarms}"


class World:
    def __init__(self, seed):
        self.dice = dice = random.Random(seed)
        self.files, self.records, self.numbers, self.seen = {}, {}, set(), Counter()
        self.steps = dice.randint(3, 14)
        last, best, every = dice.randint(1, 3), dice.randint(0, 2), dice.choice([None, None, 4])
        self.keep, self.needed = (
            KeepConfig(last=last, best=best, every=every),
            {dice.randint(1, 20)},
        )
        self.oracle = Oracle(self.files, self.keep, self.needed)
        self.running = {}

    def play(self):
        dice = self.dice
        harm = dice.choice([0, 0.05, 0.25])
        for _ in range(dice.randint(10, 45)):
            if not self.running or (len(self.running) < 4 and dice.random() < 0.25):
                for _ in range(dice.choice([1, 1, 2])):
                    process = Process(self)
                    job = process.verify if dice.random() < 0.15 else process.attempt
                    self.running[greenlet(job)] = process
            # Long turns, so that one freezes at any call while another gets far.
            turn = dice.choice(list(self.running))
            for _ in range(dice.choice([1, 2, dice.randint(1, 12), dice.randint(1, 40)])):
                if not turn.dead:
                    turn.switch()
            if turn.dead or dice.random() < 0.07:
                self.crash(turn)
            if self.files and dice.random() < harm:
                self.damage()
            if dice.random() < 0.3:
                self.oracle.check_history(read_history(Process(self, healthy=True)))
        for turn in list(self.running):
            self.crash(turn)
        self.recover()
        return self.seen

    def crash(self, turn):
        self.running.pop(turn).dead = True
        if turn:
            self.seen["crash"] += 1
            with suppress(Crash):
                turn.throw(Crash)

    def damage(self):
        newest = [each for each in self.oracle.lineage[-1:] for each in [each.path, *each.shards]]
        path = self.dice.choice(self.dice.choice([newest, []]) or list(self.files))
        if path in self.files and path not in self.oracle.damaged:
            self.seen["damage"] += 1
            content = self.files[path]
            self.files[path] = self.dice.choice([content[:-1], content[:-3] + b"7" + content[-2:]])
            if self.files[path] == content or self.dice.random() < 0.3:
                del self.files[path]
            self.oracle.harmed(path)

    def recover(self):
        """Once the faults stop, the run finishes and is tidy, unless nothing intact is left."""
        for _ in range(2):
            result, error = Process(self, healthy=True).attempt()
            if result:
                self.oracle.check_tidy(result)
                self.seen["recovered"] += 1
                return
        assert isinstance(error, Damaged), error
