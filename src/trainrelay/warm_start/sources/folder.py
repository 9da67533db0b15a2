"""Which file of a folder, or of a repository on the Hub, holds the weights."""

from collections.abc import Collection

from trainrelay.errors import DataError, RecipeError
from trainrelay.warm_start import readers

USUAL_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "variables/variables.index",
)


def choose_file(names: Collection[str], source: str) -> str:
    """The weights among the `names` in a folder or repository."""
    for name in USUAL_NAMES:
        if name in names:
            return name
    endings = tuple(ending for reader in readers.READERS for ending in reader.endings)
    found = sorted(name for name in names if name.lower().endswith(endings))
    found = [name for name in found if name.endswith(".index.json")] or found
    if not found:
        raise DataError(f"{source} has no weights file; name one in warm_start.from")
    if len(found) > 1:
        raise RecipeError(
            f"{source} has several weights files: {', '.join(found)}. Name one in the recipe:\n"
            f"warm_start:\n  from: {source.rstrip('/')}/{found[0]}"
        )
    return found[0]
