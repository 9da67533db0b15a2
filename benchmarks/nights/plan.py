"""What happens on each night. The seed decides all of it."""

import random
from dataclasses import dataclass

TASKS = ("prepare_data", "train", "export", "register", "promote")
VICTIMS = ("job", "flow", "all")
EARLY_NIGHT = 10
"""The last night's time is compared with this one's, so nothing befalls either."""

# The first nights have every event, in an order that gives the rollback a champion to go back to.
_OPENING = (
    "plain",
    "unchanged",
    "kill",
    "short outage",
    "corrupt labels",
    "long outage",
    "new class",
    "rollback",
    "broken file",
    "plain",
    "store down",
)
_RARE = {"kill": 0.1, "short outage": 0.04, "long outage": 0.015, "store down": 0.015}
FAILING = {"long outage", "store down", "broken file"}
KINDS = set(_OPENING)


@dataclass(frozen=True)
class Night:
    number: int
    kind: str
    task: str = ""
    """A kill or an outage strikes `share` of the way through this task."""
    share: float = 0
    victim: str = ""

    @property
    def has_new_rows(self):
        return self.kind not in ("unchanged", "rollback")

    def __str__(self):
        whom = f" of {'everything' if self.victim == 'all' else f'the {self.victim}'}"
        return self.kind + (whom if self.victim else "") + (f" in {self.task}" if self.task else "")


def plan(nights, seed):
    chance = random.Random(seed)
    kinds = [*_OPENING, *(_later_kind(chance, n) for n in range(len(_OPENING) + 1, nights))]
    if nights >= 100:  # These come again in mid-year, when retention has long been at work.
        middle = nights // 2
        kinds[middle : middle + 3] = "new class", "rollback", "corrupt labels"
    return [_night(chance, number, kind) for number, kind in enumerate([*kinds, "plain"], 1)]


def _later_kind(chance, number):
    if number % 7 in (0, 6):  # No rows arrive at the weekend.
        return "unchanged"
    return chance.choices([*_RARE, "plain"], [*_RARE.values(), 1 - sum(_RARE.values())])[0]


def _night(chance, number, kind):
    if kind not in ("kill", "short outage", "long outage"):
        return Night(number, kind)
    # An outage that begins after the decision might be too late to fail the night.
    task = chance.choice(TASKS[:-1] if kind == "long outage" else TASKS)
    victim = chance.choice(VICTIMS) if kind == "kill" else ""
    return Night(number, kind, task, chance.uniform(0, 0.8), victim)
