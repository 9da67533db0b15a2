"""Weights in a file: on this machine, at an http address or on the Hugging Face Hub."""

import functools
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from types import ModuleType

from trainrelay.errors import DataError, TrainrelayError
from trainrelay.extras import require
from trainrelay.recipe.sections.warm_start import HubAddress, WarmStartConfig, hub_address
from trainrelay.secrets import public_url, without_credentials
from trainrelay.warm_start.readers.dispatch import (
    USUAL_NAMES,
    choose_file,
    digest,
    read,
    reader_for,
)
from trainrelay.warm_start.sources import url
from trainrelay.warm_start.weights import Weights


def pin(settings: WarmStartConfig) -> dict[str, str]:
    """What the source is now: its content's digest, and the commit and file that were chosen."""
    expected = settings.sha256 and settings.sha256.lower()
    _, found = _locate(settings.source, {"sha256": expected} if expected else {})
    if expected and found["sha256"] != expected:
        raise DataError(
            f"{public_url(settings.source)} has sha256 {found['sha256']}, but warm_start.sha256 "
            f"is {expected}; get the right file, or correct the recipe"
        )
    return found


def load(settings: WarmStartConfig, pinned: Mapping[str, str]) -> Weights:
    return read(fetch(settings, pinned), settings)


def fetch(settings: WarmStartConfig, pinned: Mapping[str, str]) -> Path:
    """The file that `pin` saw."""
    path, found = _locate(settings.source, pinned)
    if found["sha256"] != pinned["sha256"]:
        raise DataError(
            f"{public_url(settings.source)} has changed since this run began: its sha256 was "
            f"{pinned['sha256']} and is now {found['sha256']}; put it back, or start a new run"
        )
    return path


def _locate(source: str, pinned: Mapping[str, str]) -> tuple[Path, dict[str, str]]:
    if source.startswith(("http://", "https://")):
        path, sha256 = url.locate(source, pinned.get("sha256"))
        return path, {"sha256": sha256}
    if address := hub_address(source):
        if "commit" in pinned:
            address = address._replace(revision=pinned["commit"], file=pinned["file"])
        path, chosen = _from_hub(address)
        return path, {**chosen, "sha256": digest(path)}
    try:
        path, chosen = _from_disk(source, pinned.get("file"))
        return path, {**chosen, "sha256": digest(path)}
    except OSError as error:
        raise DataError(
            f"cannot read {error.filename}: {error.strerror}; check warm_start.from, which is "
            "relative to the recipe's folder"
        ) from None


def _from_disk(source: str, file: str | None) -> tuple[Path, dict[str, str]]:
    # Not resolved: in the Hub's cache, shards lie beside the link and not beside its target.
    path = Path(source).expanduser().absolute()
    if path.is_dir():
        names = {child.name for child in path.glob("[!.]*") if child.is_file()}
        names |= {name for name in USUAL_NAMES if (path / name).is_file()}
        file = file or choose_file(names, source)
        return path / file, {"file": file}
    index = path.with_name(f"{path.name}.index")  # TensorFlow names a checkpoint by its prefix
    return (index if index.is_file() and not path.exists() else path), {}


def _from_hub(address: HubAddress) -> tuple[Path, dict[str, str]]:
    """Through the Hub's own client, so that its cache, tokens and offline mode all apply."""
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
        find = functools.partial(client.try_to_load_from_cache, repository, revision=revision)
        if cached := [name for name in USUAL_NAMES if isinstance(find(name), str)]:
            return cached
        raise
