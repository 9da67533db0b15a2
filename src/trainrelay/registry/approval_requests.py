"""Requests for approval, so that a version says that it waits only while a flow run does."""

import json
from typing import Any

from trainrelay.registry.alias import Alias, now
from trainrelay.runs.report import PROMOTION_TAG
from trainrelay.store.lookup import default_store
from trainrelay.store.mlflow.approvals import ApprovalRequest, read_requests, write_requests
from trainrelay.store.mlflow.registered_model import RegisteredModel

_WAITS, _CANCELLED = "it waits for approval", "the request for approval was cancelled"


def open_request(model: RegisteredModel, version: int, request: ApprovalRequest) -> None:
    if request not in (requests := read_requests(model, version)):
        write_requests(model, version, [*requests, request])


def close_request(model: RegisteredModel, version: int, request: ApprovalRequest) -> None:
    """If nobody answered it and no other is open, the version and its run say so."""
    if request not in (requests := read_requests(model, version)):
        return
    others = [each for each in requests if each != request]
    if all(each.alias != request.alias for each in others):
        _cancel_on_run(model, version, request.alias)
        _cancel_on_version(model, version, request.alias)
    # Last, so that whoever comes next finishes the work after a kill.
    write_requests(model, version, others)


def as_cancelled(text: str) -> str:
    return text.replace(_WAITS, _CANCELLED)


def _cancel_on_version(model: RegisteredModel, version: int, alias: str) -> None:
    tag = f"trainrelay.decision.{alias}"
    decision: dict[str, Any] = json.loads(model.tags(version).get(tag, "{}"))
    if decision.get("approval") == "awaited" and not decision["promoted"]:
        Alias(model, alias).mark(version, "cancelled")
        change = {
            "approval": "cancelled",
            "reason": as_cancelled(decision["reason"]),
            "time": now(),
        }
        model.set_tag(version, tag, json.dumps(decision | change, ensure_ascii=False))


def _cancel_on_run(model: RegisteredModel, version: int, alias: str) -> None:
    """The promotion stays undecided, so a resume asks again."""
    store, run_id = default_store(), model.run_id(version)
    for info in store.search(run_id) if run_id else ():
        noted = json.loads(info.tags.get(PROMOTION_TAG, "{}"))
        about = [noted.get(key) for key in ("model", "version", "alias")]
        if about == [model.name, version, alias] and noted.pop("awaits_approval", None):
            noted["reason"] = as_cancelled(noted["reason"])
            store.run(info).set_tags({PROMOTION_TAG: json.dumps(noted, ensure_ascii=False)})
