"""Frees what only a resume needed, once a run is done."""

from trainrelay.checkpoint.protocol import policy, records, tags
from trainrelay.checkpoint.protocol.deletion import delete_unused
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.checkpoint.protocol.sharing import share_frozen_shards
from trainrelay.runs import exports
from trainrelay.runs.context import RunContext


def free_checkpoints(context: RunContext) -> None:
    """Delete what was kept only for the run's exports or for a resume."""
    run, recipe = context.run, context.recipe
    if recipe.checkpoint.drop_optimizer:
        records.record_optimizer_dropped(run)
    history = read_history(run)
    if history.is_freed:
        return
    if history.unreadable or not history.live:
        return  # A damaged run is left as it is, for `verify` to show and the user to mend.
    needed = exports.awaited_steps(run, recipe.export, history.live) | {history.choose("best").step}
    needed |= {result.best for result in records.results(history.records).values()}
    kept = policy.kept(history.live, recipe.checkpoint.keep, needed)
    attempt = context.attempt or records.newest_claim(history.records)
    # The run's version holds the frozen weights too, so one copy among the checkpoints is enough.
    if recipe.promote and share_frozen_shards(run, attempt, history.choose("best"), kept):
        steps, history = {each.step for each in kept}, read_history(run, history.live)
        kept = [each for each in history.live if each.step in steps]
    records.check_newest(run, attempt)
    if len(kept) < len(history.live):
        tags.set_kept(run, policy.as_kept_steps(kept, recipe.checkpoint.keep))
    delete_unused(run, history.unused(kept))
