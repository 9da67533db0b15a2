"""Carries out a decision: records it on the version, and moves the alias."""

import json
from collections.abc import Callable

from trainrelay.registry.alias import Alias, AliasState, Move, now
from trainrelay.registry.decision import Decision
from trainrelay.secrets import without_credentials
from trainrelay.store.outage_retry import OutageRetry

Judge = Callable[[AliasState], Decision]

_REASON_LENGTH = 2000


def settle(
    alias: Alias, version: int, judge: Judge, force: bool, outage_retry: OutageRetry
) -> Decision:
    """Judge `version`, again whenever the alias has moved in the meantime."""
    while (seen := outage_retry(alias.standing)).holder != version:
        decision = judge(seen)
        forced = force and not decision.promoted
        reason = f"forced, although {decision.reason}" if forced else decision.reason
        decision = Decision(
            decision.promoted or force,
            without_credentials(reason)[:_REASON_LENGTH],
            {"champion": seen.holder, **decision.grounds},
        )
        record = {
            "promoted": decision.promoted,
            "forced": forced,
            "reason": decision.reason,
            "time": now(),
            **decision.grounds,
        }
        # Before the move, so that a champion never lacks its figures. A lost race rewrites them.
        text = json.dumps(record, ensure_ascii=False)
        outage_retry(alias.model.set_tag, version, f"trainrelay.decision.{alias.name}", text)
        if not decision.promoted:
            if outage_retry(alias.standing) != seen:
                continue
            outcome = "awaiting_approval" if decision.awaits_approval else "declined"
            outage_retry(alias.mark, version, outcome)
            return decision
        move = Move("force" if forced else "promote", seen.holder, version, decision.reason)
        if outage_retry(alias.move, seen, move):
            return decision
    return Decision(True, f"it is the {alias.name} already")
