"""Opens a registered version as a `ModelArtifact`.

An error's message is written to follow the version's name, as in "its report.json is missing".
"""

from trainrelay.artifact.model_artifact import ModelArtifact
from trainrelay.artifact.schema import METADATA, REPORT
from trainrelay.errors import Damaged, UsageError
from trainrelay.store.local_files import LocalFiles
from trainrelay.store.mlflow.registered_model import CHECKPOINT_TAG, RegisteredModel


def open_version(model: RegisteredModel, version: int) -> ModelArtifact:
    # This comes first, because another tool's files may lie where this machine cannot reach.
    if CHECKPOINT_TAG not in model.tags(version):
        raise UsageError("it was not registered by trainrelay")
    files = model.files(version)
    is_gone = isinstance(files, LocalFiles) and not files.root.is_dir()
    if is_gone or REPORT not in files.list(""):
        raise Damaged(f"its files are gone, or are not mounted here (there is no {REPORT})")
    if (artifact := ModelArtifact.find(files)) is None:
        raise Damaged(f"its {REPORT} cannot be read")
    return artifact


def find_damage(model: RegisteredModel, version: int) -> str | None:
    """What is wrong with a version's files. Another tool's version has no digests to check."""
    try:
        if CHECKPOINT_TAG in model.tags(version):
            artifact = open_version(model, version)
            artifact.file(METADATA)  # even if the report does not list it
            artifact.verify()
    except Damaged as damage:
        return str(damage)
    return None
