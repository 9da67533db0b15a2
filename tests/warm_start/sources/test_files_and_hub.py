import json
import shutil

import pytest
from pydantic import ValidationError

from tests.warm_start.steps import INDEX, NEW, OLD, settings, sha256, value
from trainrelay.errors import DataError, RecipeError
from trainrelay.recipe.sections.warm_start import WarmStartConfig
from trainrelay.warm_start.sources.file import fetch, pin


def test_section_survives_a_dump():
    section = settings("hf://a/b@v1/c/d.bin", modules={"a": ["b", "c"]})
    assert WarmStartConfig.model_validate(section.model_dump()) == section


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"source": "s3://bucket/weights.pt"}, "cannot read s3://"),
        ({"source": "hf://resnet"}, "hf://owner/name"),
        ({"sha256": "abc"}, "sha256"),
        ({"rename": {"": "backbone."}}, "warm_start.into"),
    ],
)
def test_bad_section_is_refused(keys, cause):
    with pytest.raises(ValidationError, match=cause):
        settings(**keys)


def test_file_is_pinned_by_content_and_a_change_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights").write_bytes(OLD)
    section = settings("weights")
    pinned = pin(section)
    assert pinned == {"sha256": sha256(OLD)}
    (tmp_path / "weights").write_bytes(NEW)
    with pytest.raises(DataError, match="has changed since this run began"):
        fetch(section, pinned)


def test_sha256_of_the_recipe_is_checked(tmp_path):
    (tmp_path / "weights").write_bytes(OLD)
    assert value(settings(tmp_path / "weights", sha256=sha256(OLD).upper())) == 1
    with pytest.raises(DataError, match=f"has sha256 {sha256(OLD)}"):
        pin(settings(tmp_path / "weights", sha256=sha256(NEW)))


def test_absent_file_is_named(tmp_path):
    with pytest.raises(DataError, match=r"nothing\.pt: No such file.*recipe's folder"):
        pin(settings(tmp_path / "nothing.pt"))


def test_folder_keeps_giving_the_file_that_was_chosen(tmp_path):
    with pytest.raises(DataError, match="has no weights file"):
        pin(settings(tmp_path))
    (tmp_path / "first.pth").write_bytes(OLD)
    pinned = pin(settings(tmp_path))
    (tmp_path / "second.pth").write_bytes(NEW)
    assert value(settings(tmp_path), pinned) == 1
    with pytest.raises(RecipeError, match=r"several weights files: first\.pth, second\.pth"):
        pin(settings(tmp_path))


def test_changed_or_absent_shard_is_noticed(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_bytes(INDEX)
    with pytest.raises(DataError, match=r"needs part-1\.safetensors"):
        pin(settings(tmp_path))
    (tmp_path / "part-1.safetensors").write_bytes(OLD)
    pinned = pin(settings(tmp_path))
    (tmp_path / "part-1.safetensors").write_bytes(NEW)
    with pytest.raises(DataError, match="has changed"):
        fetch(settings(tmp_path), pinned)


@pytest.fixture
def publish(server, tmp_path, monkeypatch):
    """Makes a commit of owner/net on a stand-in for the Hub."""
    from huggingface_hub import constants, hf_api

    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)

    def commit(files, branch="main"):
        name = sha256(repr(files).encode())[:40]
        listing = [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in files]
        for revision in (branch, name):
            server.pages[f"/api/models/owner/net/tree/{revision}"] = json.dumps(listing).encode()
            for path, content in files.items():
                headers = {"X-Repo-Commit": name, "ETag": sha256(content)}
                server.pages[f"/owner/net/resolve/{revision}/{path}"] = 200, headers, content
        return name

    return commit


def test_hub_retry_gets_the_pinned_commit_after_the_branch_moved(publish, tmp_path):
    commit = publish({"pytorch_model.bin": NEW, "model.safetensors": OLD})
    section = settings("hf://owner/net")
    pinned = pin(section)
    assert pinned == {"commit": commit, "file": "model.safetensors", "sha256": sha256(OLD)}
    publish({"model.safetensors": NEW})
    shutil.rmtree(tmp_path / "hub")
    assert (value(section, pinned), value(section)) == (1, 2)


def test_hub_revision_and_sharded_file_in_a_folder(publish):
    commit = publish({"a/b.index.json": INDEX, "a/part-1.safetensors": NEW}, "refs%2Fpr%2F1")
    section = settings("hf://owner/net@refs%2Fpr%2F1/a/b.index.json")
    assert (pin(section)["commit"], value(section)) == (commit, 2)


def test_hub_model_in_the_cache_works_offline(publish, server, monkeypatch):
    publish({"model.safetensors": OLD})
    pinned = pin(settings("hf://owner/net"))
    server.requests.clear()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert pin(settings("hf://owner/net")) == pinned
    assert server.requests == []


def test_hub_repository_with_several_files_asks_for_one(publish):
    publish({"small.pt": OLD, "large.pt": NEW, "README.md": b"#"})
    with pytest.raises(RecipeError, match=r"from: hf://owner/net/large\.pt"):
        pin(settings("hf://owner/net"))


def test_unknown_hub_repository_is_a_clear_error(publish):
    with pytest.raises(DataError, match=r"(?s)cannot download hf://owner/other.*404.*HF_TOKEN"):
        pin(settings("hf://owner/other"))
