"""The Hugging Face Hub, through its own client: its cache, tokens and offline mode all apply."""

from pathlib import Path, PurePosixPath
from types import ModuleType

from trainrelay.errors import DataError, TrainrelayError
from trainrelay.extras import require
from trainrelay.recipe.sections.warm_start import HubAddress
from trainrelay.secrets import without_credentials
from trainrelay.warm_start.readers import USUAL_NAMES, choose_file, reader_for


def download(address: HubAddress) -> tuple[Path, dict[str, str]]:
    """The weights at `address`, with the commit and the file that it resolved to."""
    client = require("huggingface_hub", "hub")
    repository, revision, file = address
    source = f"hf://{repository}" + (f"@{revision}" if revision else "")
    try:
        name = PurePosixPath(file or choose_file(_list_files(client, repository, revision), source))
        path = Path(client.hf_hub_download(repository, str(name), revision=revision))
        commit = path.parents[len(name.parts) - 1].name  # the cache has snapshots/COMMIT/FILE
        for shard in reader_for(path).shards(path):
            client.hf_hub_download(repository, str(name.with_name(shard)), revision=commit)
    except TrainrelayError:
        raise
    except Exception as error:  # The client's errors share no base, and change with its version.
        cause = without_credentials(" ".join(str(error).split()))
        raise DataError(
            f"cannot download {source}: {cause}\n"
            "Check warm_start.from and the network; a private or gated model needs HF_TOKEN."
        ) from None
    return path, {"commit": commit, "file": str(name)}


def _list_files(client: ModuleType, repository: str, revision: str | None) -> list[str]:
    try:
        return list(client.list_repo_files(repository, revision=revision))
    except Exception:
        # The client downloads from its cache when it is offline, but it does not list from it.
        if cached := [
            name
            for name in USUAL_NAMES
            if isinstance(client.try_to_load_from_cache(repository, name, revision=revision), str)
        ]:
            return cached
        raise
