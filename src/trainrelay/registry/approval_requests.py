"""Tracks requests for approval. A version is shown as waiting only while a flow run waits."""

import json

from trainrelay.registry.alias import Alias
from trainrelay.registry.decision import as_cancelled
from trainrelay.runs.report import PROMOTION_TAG
from trainrelay.store.lookup import default_store
from trainrelay.store.mlflow.approvals import ApprovalRequest, read_requests, write_requests
from trainrelay.store.mlflow.registered_model import RegisteredModel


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
