import logging
from collections import Counter

from tests.checkpoint.protocol.simulation import World

SCHEDULES = 1000


def test_any_interleaving_of_attempts_and_faults_keeps_the_invariants(caplog):
    caplog.set_level(logging.ERROR, "trainrelay")
    seen = Counter()
    for seed in range(SCHEDULES):
        try:
            seen += World(seed).play()
        except Exception as error:
            error.add_note(f"to see it again: World({seed}).play()")
            raise

    for event in ("crash", "damage", "fall-back", "Superseded", "Outage", "Damaged", "recovered"):
        assert seen[event] > SCHEDULES / 20, seen
