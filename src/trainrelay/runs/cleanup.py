"""Frees what only a resume needed, once a run is done."""

from trainrelay.checkpoint.protocol import policy, records, tags
from trainrelay.checkpoint.protocol.deletion import delete_unused
from trainrelay.checkpoint.protocol.history import read_history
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
    records.check_newest(run, context.attempt or records.newest_claim(history.records))
    if len(kept) < len(history.live):
        tags.set_kept(run, policy.as_kept_steps(kept, recipe.checkpoint.keep))
    delete_unused(run, history.unused(kept))
