"""Registering and promoting: the jobs of child processes."""

import json
import tempfile
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from trainrelay.checkpoint.manifest import Checkpoint
from trainrelay.recipe.schema import Promote
from trainrelay.registry import package
from trainrelay.registry.alias import Alias, Move
from trainrelay.registry.decision import Contender, Decision, changes, decide
from trainrelay.registry.scoring import Scorer
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import Export
from trainrelay.store.mlflow_model import Model


def store_version(
    context: RunContext, checkpoint: Checkpoint, exports: Sequence[Export], target: str
) -> None:
    files = context.run.files
    with tempfile.TemporaryDirectory(prefix="trainrelay-version-") as scratch:
        package.assemble(files, checkpoint, exports, Path(scratch))
        for file in filter(Path.is_file, Path(scratch).rglob("*")):
            files.put(f"{target}/{file.relative_to(scratch).as_posix()}", file)


def promote(
    context: RunContext, model: Model, version: int, settings: Promote, force: bool
) -> Decision:
    patience, scorer = context.patience, Scorer(context, model)
    alias, monitor = Alias(model, settings.alias), scorer.monitor()
    challenger = scorer.contender(version) if monitor else Contender(version)
    while (seen := patience(alias.standing)).holder != version:
        champion = None
        if seen.holder is not None and challenger.figures:
            champion = scorer.contender(
                seen.holder, lambda old: not changes(challenger.metadata, old)
            )
        decision = decide(challenger, champion, monitor, settings)
        forced = force and not decision.promoted
        if forced:
            decision = Decision(True, f"forced, although {decision.reason}")
        context.check_newest()
        # Before the move, so that a champion never lacks its figures. A lost race rewrites them.
        patience(
            model.set_tags, version, _tags(settings.alias, decision, forced, challenger, champion)
        )
        move = Move("force" if forced else "promote", seen.holder, version, decision.reason[:800])
        if not decision.promoted or patience(alias.move, seen, move):
            return decision
    return Decision(True, f"it is the {settings.alias} already")


def _tags(
    alias: str, decision: Decision, forced: bool, challenger: Contender, champion: Contender | None
) -> dict[str, str]:
    def figures(contender: Contender) -> dict[str, Any]:
        return {"version": contender.version, **dict(list(contender.figures.items())[-40:])}

    details = {
        "alias": alias,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "challenger": figures(challenger),
        "champion": champion and figures(champion),
    }
    return {
        "trainrelay.promoted": json.dumps(decision.promoted),
        "trainrelay.forced": json.dumps(forced),
        "trainrelay.reason": decision.reason[:4000],
        "trainrelay.figures": json.dumps(details),
    }
