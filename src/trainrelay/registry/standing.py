"""Where runs' versions stand now. A run's own record says only what was decided at the time."""

from collections.abc import Sequence
from typing import Any

from trainrelay.registry.alias import Alias, rolled_back
from trainrelay.store.mlflow.client import Connection
from trainrelay.store.mlflow.registered_model import RegisteredModel


def add_standing(connection: Connection, runs: Sequence[dict[str, Any]]) -> None:
    """Give each run's JSON `aliases`, `champion` and `rolled_back`.

    It asks the registry about each model and alias once, however many runs there are.
    """
    for run in runs:
        run |= {"aliases": {}, "champion": False, "rolled_back": False}
    for name in {run["model"] for run in runs} - {None}:
        model = RegisteredModel(connection, name)
        own = {run["run_id"]: run for run in runs if run["model"] == name}
        if not model.exists():
            continue
        for alias, version in model.aliases_and_tags()[0].items():
            if run := own.get(model.run_id(version), {}):
                run["aliases"][alias] = version
                run["champion"] |= alias in ("champion", run["alias"])
        names = {run["alias"] for run in own.values()} - {None}
        moves = {alias: Alias(model, alias).moves() for alias in names}
        for run in own.values():
            was_removed = rolled_back(moves.get(run["alias"], ()), [run["version"]]) is not None
            run["rolled_back"] = was_removed and not run["champion"]
