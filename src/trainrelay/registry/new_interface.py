"""Keeps an alias from moving between a version that takes tensors and one that takes rows.

Such a move breaks every caller, so a person has to accept it.
"""

import shlex
from collections.abc import Sequence

from trainrelay.artifact.versions import open_version
from trainrelay.errors import Damaged, NewerFormat, UsageError
from trainrelay.registry.decision import Decision, ScoredVersion
from trainrelay.registry.interface import interface_of
from trainrelay.store.mlflow.registered_model import RegisteredModel

_ACCEPT = "--accept-new-interface"
_ROUNDING = 1e-4


def with_interface(
    decision: Decision,
    challenger: ScoredVersion,
    champion: ScoredVersion | None,
    accepted: bool,
    command: Sequence[str],
) -> Decision:
    """`decision`, which was made on merit. `command` is what would promote the challenger."""
    if not (champion and champion.metadata and challenger.metadata):
        return decision
    new, old = interface_of(challenger.metadata), interface_of(champion.metadata)
    if new == old:
        return decision
    details = {**decision.details, "new_interface": "accepted" if accepted else "not accepted"}
    if accepted and decision.promoted:
        return Decision(True, f"{decision.reason}, and it now takes {new}", details)
    forcing = _as_command(command, "--force")
    if _is_tie(decision):  # as when only the processor is new, and the weights are the same
        step = f"run {forcing}, since {_ACCEPT} does not promote a tie"
    elif decision.promoted:
        step = f"run {_as_command(command, _ACCEPT)}"
    else:
        step = f"promote a version that wins with {_ACCEPT}, or this one regardless with {forcing}"
    if accepted:
        return Decision(False, f"{decision.reason}. Once callers send {new}, {step}", details)
    change = f"callers of version {champion.version} would break: it takes {old}"
    change += f", and version {challenger.version} takes {new}"
    keep = "set `processor: null`" if old == "tensors" else "give the recipe a processor again"
    reason = f"{decision.reason}{', but' if decision.promoted else '. Also,'} {change}"
    advice = f"Once they send {new}, {step}. To keep to {old}, {keep}"
    return Decision(False, f"{reason}. {advice}", details)


def _is_tie(decision: Decision) -> bool:
    """Whether it was declined with the champion's own figure, but for a processor's rounding."""
    if decision.promoted or (gain := decision.details.get("gain")) is None:
        return False
    figure = decision.details["champion_figures"][decision.details["monitor"]["metric"]]
    return bool(abs(gain) <= _ROUNDING * abs(figure))


def refuse_rollback(model: RegisteredModel, alias: str, holder: int | None, to: int) -> None:
    """Raises if the two versions are known to differ. It runs the code of neither."""
    old, new = _read_interface(model, holder), _read_interface(model, to)
    if old and new and old != new:
        command = ["rollback", model.name, *(["--alias", alias] if alias != "champion" else [])]
        raise UsageError(
            f"nothing was rolled back, since callers of version {holder} of {model.name} would "
            f"break: it takes {old}, and version {to} takes {new}\n"
            f"Once they send {new}, run {_as_command(command, _ACCEPT)}"
        )


def _read_interface(model: RegisteredModel, version: int | None) -> str | None:
    """None for another tool's version, or a damaged one, which must not block its own rollback."""
    try:
        return None if version is None else interface_of(open_version(model, version).metadata)
    except (UsageError, Damaged, NewerFormat):
        return None


def _as_command(command: Sequence[str], flag: str) -> str:
    return f"`{shlex.join(['trainrelay', *command, flag])}`"
