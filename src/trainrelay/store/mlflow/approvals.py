"""Which flow runs wait for the approval of a version, as a tag of that version says."""

import json
from typing import NamedTuple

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


def _requests(tags: dict[str, str]) -> list[ApprovalRequest]:
    return [ApprovalRequest(**each) for each in json.loads(tags.get(_TAG, "[]"))]
