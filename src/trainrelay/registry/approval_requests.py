"""Tracks requests for approval. A version is shown as waiting only while a flow run waits."""

import json
from typing import NamedTuple

from trainrelay.registry.alias import Alias
from trainrelay.registry.decision import as_cancelled
from trainrelay.runs.report import PROMOTION_TAG
from trainrelay.store.lookup import default_store
from trainrelay.store.mlflow.client import Connection
from trainrelay.store.mlflow.registered_model import RegisteredModel

_TAG = "trainrelay.approval_requests"


class ApprovalRequest(NamedTuple):
    alias: str
    flow_run: str
    flow: str
    """Its flow's id, which tells a deleted flow run from one on another Prefect server."""


def read_requests(model: RegisteredModel, version: int) -> list[ApprovalRequest]:
    return _requests(model.tags(version) if model.has(version) else {})


def write_requests(model: RegisteredModel, version: int, requests: list[ApprovalRequest]) -> None:
    if requests:
        model.set_tag(version, _TAG, json.dumps([each._asdict() for each in requests]))
    else:
        with model.connection.to("remove a version's tag") as client:
            client.delete_model_version_tag(model.name, str(version), _TAG)


def all_requests(connection: Connection) -> list[tuple[RegisteredModel, int, ApprovalRequest]]:
    if connection.is_empty:
        return []
    with connection.to("search for versions that wait for approval") as client:
        found = client.search_model_versions(f"tags.`{_TAG}` != ''")
    return [
        (RegisteredModel(connection, each.name), int(each.version), request)
        for each in found
        for request in _requests(each.tags)
    ]


def awaits_approval(tags: dict[str, str]) -> bool:
    """Whether a version with these tags does, for any alias."""
    outcomes = (value for key, value in tags.items() if key.startswith("trainrelay.outcome."))
    return _TAG in tags or "awaiting_approval" in outcomes


def _requests(tags: dict[str, str]) -> list[ApprovalRequest]:
    return [ApprovalRequest(**each) for each in json.loads(tags.get(_TAG, "[]"))]


def open_request(model: RegisteredModel, version: int, request: ApprovalRequest) -> None:
    if request not in (requests := read_requests(model, version)):
        write_requests(model, version, [*requests, request])


def close_request(model: RegisteredModel, version: int, request: ApprovalRequest) -> None:
    """If it was the last one and nobody answered it, the version and its run say "cancelled"."""
    if request not in (requests := read_requests(model, version)):
        return
    others = [each for each in requests if each != request]
    if all(each.alias != request.alias for each in others):
        _cancel_on_run(model, version, request.alias)
        Alias(model, request.alias).cancel_approval(version)
    # This comes last, so that whoever comes next finishes the work after a kill.
    write_requests(model, version, others)


def _cancel_on_run(model: RegisteredModel, version: int, alias: str) -> None:
    """The promotion stays undecided, so a resume asks again."""
    store, run_id = default_store(), model.run_id(version)
    for info in store.search(run_id) if run_id else ():
        promotion = json.loads(info.tags.get(PROMOTION_TAG, "{}"))
        about = [promotion.get(key) for key in ("model", "version", "alias")]
        if about == [model.name, version, alias] and promotion.pop("awaits_approval", None):
            promotion["reason"] = as_cancelled(promotion["reason"])
            store.run(info).set_tags({PROMOTION_TAG: json.dumps(promotion, ensure_ascii=False)})
