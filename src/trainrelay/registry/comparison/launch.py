"""Compares two versions on request, in the command's process. It moves and stores nothing."""

from typing import TYPE_CHECKING, Any

from trainrelay.errors import UsageError
from trainrelay.process.job import Job, LazyJobs
from trainrelay.recipe.sections.promote import PromoteConfig
from trainrelay.registry.decision import comparison_of, summary_of
from trainrelay.registry.launch import reopen_run
from trainrelay.runs.slurm_jobs import run_device_job
from trainrelay.store.mlflow.client import Connection
from trainrelay.store.mlflow.registered_model import RegisteredModel

if TYPE_CHECKING:
    from trainrelay.registry.comparison import jobs
else:
    jobs = LazyJobs(__name__)


def compare(name: str, a: str, b: str, confidence: float | None = None) -> dict[str, Any]:
    """Score `b` against `a`, each a version's number or an alias, by the recipe of `b`."""
    if confidence is not None and not 0.5 <= confidence < 1:
        raise UsageError(f"--confidence should be at least 0.5 and below 1, not {confidence:g}")
    model = RegisteredModel(Connection.from_environment(), name)
    against, version = _find_version(model, a), _find_version(model, b)
    context = reopen_run(model, version)
    settings = context.recipe.promote or PromoteConfig()
    settings = settings.model_copy(update={"confidence": confidence or settings.confidence})
    job = Job(jobs.compare, context, model, against, version, settings)
    what = "the process that was to compare the versions"
    decision = run_device_job(context, job, what, stored=True)
    details = decision.details
    return {
        "model": name,
        "version": version,
        "against": against,
        "would_promote": decision.promoted,
        "reason": decision.reason,
        **summary_of(details),
        **comparison_of(details),
        "figures": details.get("compared_figures") or details["figures"],
        "champion_figures": details["champion_figures"],
    }


def _find_version(model: RegisteredModel, text: str) -> int:
    version = int(text) if text.isdecimal() else model.aliased(text.removeprefix("@"))
    if version is None:
        raise UsageError(f"{model.name} has no alias {text}; give a version's number or an alias")
    model.tags(version)  # It raises if there is no such version.
    return version
