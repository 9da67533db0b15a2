"""Announces what a promotion has decided."""

import logging

from trainrelay.errors import Outage
from trainrelay.flows.notify.failures import stored_settings
from trainrelay.flows.notify.links import links_to
from trainrelay.flows.notify.message import decision_message
from trainrelay.flows.notify.receipts import RunReceipts, deliver_once
from trainrelay.recipe.sections.notify import NotifyConfig
from trainrelay.registry.alias import Alias
from trainrelay.registry.request import PromotionRequest, PromotionResult, RunPromotion
from trainrelay.runs.lifecycle import FIRST_CONTACT_SECONDS
from trainrelay.store.base import Run
from trainrelay.store.lookup import default_store
from trainrelay.store.mlflow.client import Connection
from trainrelay.store.mlflow.registered_model import RegisteredModel
from trainrelay.store.outage_retry import OutageRetry

log = logging.getLogger(__name__)


def announce_decision(
    request: PromotionRequest,
    result: PromotionResult,
    page: str | None = None,
    settings: NotifyConfig | None = None,
) -> None:
    """`page` is the flow run's. `settings` replace those of the run that made the version."""
    model = RegisteredModel(Connection.from_environment(), result.model)
    if isinstance(request, RunPromotion):
        # An outage that outlasts this fails the run, and its retry then sends the message.
        context = request.context
        context.outage_retry(_announce, model, result, context.run, context.recipe.notify, page)
        return
    retry = OutageRetry(FIRST_CONTACT_SECONDS)
    try:
        run = retry(_run_of, model, result.version)
        settings = settings or (retry(stored_settings, run) if run else NotifyConfig())
        retry(_announce, model, result, run, settings, page)
    except Outage as error:
        log.warning("cannot send the decision to notify.urls: %s", error)


def _announce(
    model: RegisteredModel,
    result: PromotionResult,
    run: Run | None,
    settings: NotifyConfig,
    page: str | None,
) -> None:
    if not settings.urls:
        return
    moves = Alias(model, result.alias).state().moves
    times = sum(move.kind != "rollback" and move.to == result.version for move in moves)
    message = decision_message(result, times)
    if message.event in settings.events:
        places = [RunReceipts(run)] if run else []
        deliver_once(settings.variables, message, links_to(run, page), places)


def _run_of(model: RegisteredModel, version: int) -> Run | None:
    store, run_id = default_store(), model.run_id(version) if model.has(version) else None
    return next(map(store.run, store.search(run_id)), None) if run_id else None
