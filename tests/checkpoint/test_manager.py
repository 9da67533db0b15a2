import signal

import pytest

from trainrelay.checkpoint.format.manifest import CheckpointInfo
from trainrelay.checkpoint.manager import CheckpointManager
from trainrelay.checkpoint.protocol import records
from trainrelay.checkpoint.protocol.attempt import Attempt
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.errors import Interrupted
from trainrelay.recipe.schema import CheckpointConfig
from trainrelay.store.outage_retry import OutageRetry


def manager_for(run, stage=0, **settings):
    config = CheckpointConfig(**settings)
    attempt = Attempt(run, records.claim(run), config.keep)
    return CheckpointManager(attempt, stage, config, OutageRetry(config.outage))


def test_a_stage_resumes_only_from_its_own_intact_checkpoints(start, run, harm):
    start().save(1, model="first")
    manager = manager_for(run, stage=1)
    assert (manager.has_checkpoint(), manager.resume(), manager.newest_step) == (False, None, None)

    saved = start().save(2, stage=1)
    manager = manager_for(run, stage=1)
    assert manager.has_checkpoint() and manager.resume() and manager.newest_step == 2

    harm(saved.shard_paths[0])
    manager = manager_for(run, stage=1)
    assert (manager.has_checkpoint(), manager.resume(), manager.newest_step) == (True, None, None)


def test_saves_follow_the_cadence_and_the_steps_that_are_kept(run, holder):
    manager = manager_for(run, every={"steps": 3}, keep={"every": 4})
    manager.resume()
    manager.track({"model": holder(1)}, "model")

    assert [step for step in range(1, 9) if manager.is_due(step, None)] == [3, 6]
    assert [step for step in range(1, 9) if manager.must_save(step)] == [4, 8]


def test_a_deferred_stop_asks_for_a_save_and_waits_for_it_but_not_for_an_outage(run, holder):
    manager = manager_for(run)
    manager.resume()
    manager.track({"model": holder(1)}, "model")
    manager.defers_stop = True

    manager.request_stop(signal.SIGTERM)

    assert manager.must_save(7) and manager.outage_retry.seconds == 10
    manager.save(CheckpointInfo(7, 0, {}, None, None))
    with pytest.raises(Interrupted):
        manager.stop_if_requested()
    assert [each.step for each in read_history(run).live] == [7]
