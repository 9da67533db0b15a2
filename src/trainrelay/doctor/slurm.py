"""What `train.engine: slurm` would still need here. Without a recipe, none of it is a fault."""

import importlib.util

from trainrelay.doctor.finding import Finding
from trainrelay.runs import slurm_jobs


def check_slurm() -> list[Finding]:
    if not slurm_jobs.has_slurm():
        return []
    needs = []
    if importlib.util.find_spec("submitit") is None:
        needs.append('pip install ".[slurm]"')
    if slurm_jobs.why_unshared(slurm_jobs.store_uri_here()):
        needs.append("an MLFLOW_TRACKING_URI that every node can reach")
    advice = "`trainrelay check` asks it whether it would accept a recipe's job"
    if needs:
        advice = f"train.engine: slurm also needs {' and '.join(needs)}"
    return [Finding("slurm", f"sbatch is here; {advice}")]
