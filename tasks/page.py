"""What a flow run's page shows. A Prefect server that is down never holds up or fails the work."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple
from uuid import UUID

from httpx import HTTPError
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter
from prefect.context import FlowRunContext, TaskRunContext
from prefect.exceptions import PrefectException

from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.errors import TrainrelayError
from trainrelay.export.report_text import escape_markdown
from trainrelay.process import events
from trainrelay.runs.journal.best import best_metric
from trainrelay.secrets import without_credentials
from trainrelay.store.mlflow.runs import MlflowRun
from trainrelay.tasks import chart

log = logging.getLogger(__name__)

_SEND_SECONDS = 2
_CURVES_SECONDS = 10
_MAX_CURVES = 7

_current: ContextVar["FlowRunPage | None"] = ContextVar("trainrelay.page", default=None)


class _Slot(NamedTuple):
    """A place on the page. What a later attempt puts there replaces what it holds."""

    key: str
    title: str = ""
    """How the description ends, where several places have one key."""


class FlowRunPage:
    def __init__(self, run: MlflowRun | None) -> None:
        context = FlowRunContext.get()
        assert context is not None and context.flow_run is not None
        self.run, self.flow_run_id = run, context.flow_run.id
        self.client: Any = context.client
        self.closing = threading.Event()
        self._latest: dict[_Slot, ArtifactCreate] = {}
        self._sent: dict[_Slot, tuple[UUID, ArtifactCreate]] = {}
        self._draw_at = time.monotonic() + _CURVES_SECONDS / 2
        self._stale = True

    def put(self, slot: _Slot, type: str, data: Any, description: str) -> None:
        task = TaskRunContext.get()
        self._latest[slot] = ArtifactCreate(
            key=slot.key,
            type=type,
            data=data,
            description=description,
            flow_run_id=self.flow_run_id,
            task_run_id=task.task_run.id if task else None,
        )

    def progress(self, event: events.TrainProgress) -> None:
        step, total = event.step, event.total
        share = 100 if event.finished else min(100, 100 * step / total) if total else 0
        text = f"step {step}{f' of {total}' if total else ''}, loss {event.loss:.4g}"
        self.put(_Slot("progress"), "progress", share, f"{text}, attempt {event.attempt}")
        self._stale = True

    def keep_sending(self) -> None:
        last = False
        while not last:
            last = self.closing.wait(_SEND_SECONDS)
            if last or (self._stale and time.monotonic() > self._draw_at):
                with suppress(TrainrelayError):
                    self._draw()
            try:
                self._send()
            except (HTTPError, PrefectException) as error:  # The next round sends it.
                log.debug("cannot update the flow run's page: %s", error)

    def _draw(self) -> None:
        started, self._stale = time.monotonic(), False
        if self.run is None:
            return
        best = best_metric(read_history(self.run))
        curves = self.run.curves(_MAX_CURVES, first=f"val/{best['name']}" if best else "")
        if curves := {name: points for name, points in curves.items() if points}:
            picture = chart.as_address(chart.render_curves(curves, best["step"] if best else None))
            text = "Loss and metrics by step"
            if best and best["value"] is not None:
                text = f"{escape_markdown(best['name'])} {best['value']:.4g} at step {best['step']}"
            self.put(_Slot("curves"), "image", picture, text)
        # Reading the curves of a long run takes a while, and must stay a small share of the time.
        now = time.monotonic()
        self._draw_at = now + max(_CURVES_SECONDS, 50 * (now - started))

    def _send(self) -> None:
        for slot, artifact in self._latest.copy().items():  # Other threads go on adding to it.
            id, sent = self._sent.get(slot, (None, None))
            if sent is artifact:
                continue
            if id := id or self._find_earlier_artifact(slot):
                change = ArtifactUpdate(data=artifact.data, description=artifact.description)
                self.client.update_artifact(id, change)
            self._sent[slot] = id or self.client.create_artifact(artifact).id, artifact

    def _find_earlier_artifact(self, slot: _Slot) -> UUID | None:
        wanted = {"flow_run_id": {"any_": [self.flow_run_id]}, "key": {"any_": [slot.key]}}
        found = self.client.read_artifacts(artifact_filter=ArtifactFilter.model_validate(wanted))
        own = (each.id for each in found if (each.description or "").endswith(slot.title))
        return next(own, None)


@contextmanager
def showing(run: MlflowRun | None) -> Iterator[None]:
    """During the block, the flow run's page shows the progress of `run`, and takes reports."""
    page = FlowRunPage(run)
    # The thread needs the flow's context, which holds Prefect's settings.
    thread = threading.Thread(target=copy_context().run, args=[page.keep_sending], daemon=True)
    thread.start()
    token = _current.set(page)
    try:
        yield
    finally:
        _current.reset(token)
        page.closing.set()
        thread.join()


def report(key: str, title: str, markdown: str, verdict: str = "") -> None:
    """`title` tells apart the reports of one key. A card cuts its text, so `verdict` goes first."""
    if page := _current.get():
        description = ": ".join(filter(None, (verdict, title)))
        page.put(_Slot(key, title), "markdown", without_credentials(markdown), description)


def picture(key: str, title: str, svg: str) -> None:
    if page := _current.get():
        page.put(_Slot(key, title), "image", chart.as_address(svg), title)


def _show_progress(event: events.TrainProgress) -> None:
    if page := _current.get():
        page.progress(event)


events.subscribe(events.TrainProgress, _show_progress)
