"""What must hold after each night. Each function yields what does not."""

from typing import NamedTuple

from benchmarks.nights.plan import FAILING

# A champion and its next three rollback targets stay, however old they are.
_PROTECTED_VERSIONS = 4
_WEIGHTS = (".safetensors", ".onnx")
MAX_RECORD_BYTES = 150_000
"""What a night may add for good: its metrics, recipe, decision and log."""


class StoreSize(NamedTuple):
    runs_with_checkpoints: int
    versions: int
    weight_bytes: int
    """Those of checkpoints, exports and versions."""
    other_bytes: int

    @classmethod
    def of(cls, home, versions):
        """It reads the disk, and so counts what trainrelay has lost track of too."""
        sizes = {file: file.stat().st_size for file in home.rglob("*") if file.is_file()}
        weights = [file for file in sizes if file.suffix in _WEIGHTS]
        runs = {str(file).partition("/checkpoints/")[0] for file in weights}
        runs -= set(map(str, weights))
        weight_bytes = sum(sizes[file] for file in weights)
        return cls(len(runs), versions, weight_bytes, sum(sizes.values()) - weight_bytes)


def check_outcome(night, report, is_unchanged):
    if (failed := report["status"] != "finished") != (night.kind in FAILING):
        yield f"it has failed: {report['error']}" if failed else "it should have failed"
    elif not failed and report["skipped"] != is_unchanged:
        yield "it trained on the same rows again" if is_unchanged else "it skipped new rows"
    if night.kind == "corrupt labels" and report["promoted"]:
        yield "a model of corrupt labels was promoted"
    if night.kind == "new class" and not report["promoted"]:
        yield f"the model with the new class was declined: {report['reason']}"


def check_messages(report, messages):
    """One message for a failure or a decision, with its cause and a link, and none otherwise."""
    if report["skipped"]:
        expected = []
    elif report["error"]:
        expected = [("failed", report["error"]["message"].partition("\n")[0])]
    else:
        expected = [("was promoted" if report["promoted"] else "was declined", report["reason"])]
    if len(messages) != len(expected):
        yield f"{len(expected)} messages were due, but these came: {messages}"
    for (title, cause), message in zip(expected, messages, strict=False):
        if not (title in message["title"] and cause[:200] in message["message"]):
            yield f"the message does not say that it {title}, and why: {message}"
        if "http://" not in message["message"]:
            yield f"the message has no link: {message}"


def check_champion(before, after):
    """These are the accuracies that the endpoint's answers had on the night's validation rows."""
    if None in (before, after) or after < before:
        yield f"the new champion's accuracy is {after}, and the one before had {before}"


def check_store(size, first, retention, nights, unfinished):
    """`first` is the size after the first night. An unfinished run is kept, with its version."""
    if size.runs_with_checkpoints > (most_runs := retention.runs + unfinished):
        yield f"{size.runs_with_checkpoints} runs have checkpoints, and {most_runs} may"
    if size.versions > (most_versions := retention.versions + _PROTECTED_VERSIONS + unfinished):
        yield f"there are {size.versions} versions, and {most_versions} may stay"
    if size.weight_bytes > (most := first.weight_bytes * (most_runs + most_versions)):
        yield f"the weights take {size.weight_bytes} bytes, and {most} would do"
    if (added := size.other_bytes - first.other_bytes) > MAX_RECORD_BYTES * nights:
        yield f"the records have grown by {added // nights} bytes a night"
