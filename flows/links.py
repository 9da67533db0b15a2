"""Links the page of a flow run in Prefect and the page of its run in MLflow to each other."""

from collections.abc import Iterator
from contextlib import contextmanager

from prefect.runtime import flow_run
from prefect.settings import get_current_settings

from trainrelay.export.report_text import escape_markdown
from trainrelay.flows.server import addresses
from trainrelay.runs.context import RunContext
from trainrelay.secrets import public_url
from trainrelay.store.base import FLOW_RUN_NAMES_TAG, FLOW_RUN_URL_TAG, ID_TAG, NAME_TAG
from trainrelay.store.mlflow.runs import MlflowRun
from trainrelay.store.outage_retry import without_retry
from trainrelay.tasks import page

FLOW_RUN_TAG = "trainrelay.flow_run"

_DESCRIPTION_TAG = "mlflow.note.content"
_LINK_TEXT = "[Open the flow run in Prefect]"
_MOST_NAMES = 10


def server_has_no_ui() -> bool:
    return get_current_settings().api.url in addresses.apis_without_ui


def flow_run_page(id: object = None) -> str:
    """By default that of the flow run that this process executes."""
    server = addresses.read()["prefect"] if server_has_no_ui() else get_current_settings().ui_url
    server = public_url(server or "").rstrip("/")
    # A server of one's own has its current pages under /v2. Prefect Cloud has only one kind.
    if "/workspace/" not in server:
        server = f"{server.removesuffix('/v2')}/v2"
    return f"{server}/runs/flow-run/{id or flow_run.id}"


@contextmanager
def showing_run(context: RunContext) -> Iterator[None]:
    """Within the block, the flow run's page shows the run and links to it."""
    run = without_retry(context.run)
    assert isinstance(run, MlflowRun)
    uri = run.connection.uri
    server = addresses.read()["mlflow"] if run.connection.home else public_url(uri).rstrip("/")
    text = f"Run {run.run_id} of {escape_markdown(context.recipe.name)}"
    if server.startswith(("http://", "https://")):
        text = f"[{text} in MLflow]({run.url(server)})"
    with page.showing(run):
        page.report("mlflow-run", "MLflow run", text)
        yield


def link_run_to_flow_run(context: RunContext) -> None:
    """Make this flow run the one that the run's page in MLflow leads to."""
    present = context.run.info().tags
    tags = {FLOW_RUN_TAG: str(flow_run.id), FLOW_RUN_URL_TAG: flow_run_page()}
    description = present.get(_DESCRIPTION_TAG, _LINK_TEXT)
    if description.startswith(_LINK_TEXT) and not description.partition(")")[2]:  # not edited
        tags[_DESCRIPTION_TAG] = f"{_LINK_TEXT}({flow_run_page()})"
    if present.get(NAME_TAG) == present.get(ID_TAG) == str(flow_run.id):
        tags[NAME_TAG] = str(flow_run.name)
    names = dict.fromkeys([*present.get(FLOW_RUN_NAMES_TAG, "").splitlines(), str(flow_run.name)])
    tags[FLOW_RUN_NAMES_TAG] = "\n".join(list(names)[-_MOST_NAMES:])
    context.run.set_tags(tags)
