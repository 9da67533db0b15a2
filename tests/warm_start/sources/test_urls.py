"""An address may get new content at any time."""

import base64
import logging
import shutil

import pytest
import safetensors.torch
import torch

from tests.harness import tiny
from tests.harness.project import state_of, train_to_the_end
from tests.warm_start.steps import FIXTURES, INDEX, NEW, OLD, settings, sha256, value
from trainrelay.errors import CodeError, DataError
from trainrelay.warm_start.sources.file import fetch, pin


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {}),
        ({"ETag": '"1"'}, {"ETag": '"2"'}),
        ({"ETag": 'W/"1"'}, {"ETag": 'W/"1"'}),
        ({"Last-Modified": "Tue, 01 Sep 2026 00:00:00 GMT"},) * 2,
    ],
    ids=["bare", "etag", "weak etag", "same second"],
)
def test_new_run_gets_new_content_and_a_run_that_began_keeps_its_own(server, before, after):
    section = settings(f"{server.url}/latest")
    server.pages["/latest"] = 200, before, OLD
    first = pin(section)
    server.pages["/latest"] = 200, after, NEW
    second = pin(section)
    assert (value(section, first), value(section, second)) == (1, 2)
    assert len(server.requests) == 2, "a run that has pinned its content asks no server"
    server.pages["/latest"] = 200, before, OLD
    assert value(section) == 1


def test_unchanged_etag_spares_the_download_unless_the_copy_is_damaged(server):
    server.pages["/latest"] = 200, {"ETag": '"1"'}, OLD
    section = settings(f"{server.url}/latest")
    assert [value(section) for _ in range(3)] == [1, 1, 1]
    assert (len(server.requests), len(server.delivered)) == (3, 1)
    fetch(section, pin(section)).write_bytes(NEW)
    assert value(section) == 1


def test_redirect_to_another_file_with_the_same_etag_is_new_content(server):
    server.pages.update({"/1": (200, {"ETag": '"x"'}, OLD), "/2": (200, {"ETag": '"x"'}, NEW)})
    for version in (1, 2):
        server.pages["/latest"] = 302, {"Location": f"/{version}"}, b""
        assert value(settings(f"{server.url}/latest")) == version


def test_new_shard_under_an_unchanged_index_is_new_content(server):
    server.pages["/m/a.index.json?k=1"] = 200, {"ETag": '"index"'}, INDEX
    server.pages["/m/part-1.safetensors?k=1"] = 200, {"ETag": '"1"'}, OLD
    section = settings(f"{server.url}/m/a.index.json?k=1")
    first = pin(section)
    server.pages["/m/part-1.safetensors?k=1"] = 200, {"ETag": '"2"'}, NEW
    assert (value(section), value(section, first)) == (2, 1)
    assert len(server.delivered) == 3


def test_server_that_fails_stops_a_new_run_unless_the_recipe_names_the_digest(server):
    server.pages["/latest"] = OLD
    pin(section := settings(f"{server.url}/latest"))
    server.pages["/latest"] = 503, {}, b""
    with pytest.raises(DataError, match=f"(?s)answered 503.*sha256: {sha256(OLD)}"):
        pin(section)
    assert value(settings(section.source, sha256=sha256(OLD))) == 1


def test_content_must_have_the_sha256_of_the_recipe(server):
    server.pages["/latest"] = OLD
    section = settings(f"{server.url}/latest", sha256=sha256(NEW))
    with pytest.raises(DataError, match=f"has sha256 {sha256(OLD)}"):
        pin(section)
    server.pages["/latest"] = NEW
    assert value(section) == 2


def test_download_of_the_last_release_serves_only_the_runs_that_began_with_it(server, tmp_path):
    section = settings(f"{server.url}/latest")
    folder = tmp_path / "cache/weights" / sha256(section.source.encode()) / "first"
    folder.mkdir(parents=True)
    (folder / "latest").write_bytes(OLD)
    server.pages["/latest"] = NEW
    assert (value(section), value(section, {"sha256": sha256(OLD)})) == (2, 1)


def test_changed_content_is_refused_on_another_machine_without_a_secret(server, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    server.pages["/latest"] = OLD
    section = settings(f"{server.url.replace('//', '//me:hunter%402@')}/latest?token=hunter2")
    pinned = pin(section)
    assert server.delivered[0][1] == f"Basic {base64.b64encode(b'me:hunter@2').decode()}"
    assert not any(b"hunter" in file.read_bytes() for file in tmp_path.rglob("*.json"))
    shutil.rmtree(tmp_path / "cache")
    server.pages["/latest"] = NEW
    with pytest.raises(DataError, match="has changed") as caught:
        fetch(section, pinned)
    assert "hunter" not in f"{caught.value}{pinned}{caplog.text}"


def test_download_that_breaks_off_leaves_nothing(server, tmp_path):
    server.pages["/latest"] = 200, {"Content-Length": len(OLD) + 1}, OLD
    with pytest.raises(DataError, match="cannot download"):
        pin(settings(f"{server.url}/latest"))
    assert not [file for file in (tmp_path / "cache").rglob("*") if file.is_file()]


def test_huge_download_that_is_no_weights_is_refused_by_its_first_bytes(server):
    server.pages["/dump"] = 200, {"Content-Length": 200 * 10**9}, bytes(1 << 16)
    with pytest.raises(DataError, match=f"{server.url}/dump is in no known format"):
        pin(settings(f"{server.url}/dump"))


def test_download_of_no_stated_length_is_dropped_once_it_passes_a_limit(server):
    server.pages["/index.json"] = 200, {"Content-Length": None}, b"{" + b" " * 90_000_000
    with pytest.raises(DataError, match=r"http.*/index\.json: it has 7\d MB, and the limit"):
        pin(settings(f"{server.url}/index.json"))


def test_tensorflow_checkpoint_is_fetched_whole(server):
    for file in (FIXTURES / "tensorflow").glob("v2.*"):
        server.pages[f"/{file.name}"] = file.read_bytes()
    assert pin(settings(f"{server.url}/v2.index")) == pin(settings(FIXTURES / "tensorflow/v2"))
    assert server.requests == ["/v2.index", "/v2.data-00000-of-00001"]


def test_second_night_starts_from_new_weights_and_the_first_resumes_with_its_own(project, server):
    project.write(
        "gate.py",
        """
        import os

        class Gate:
            def after_step(self, training):
                assert not os.path.exists("closed")
        """,
    )
    overrides = [
        f"warm_start.from={server.url}/latest",
        "train={epochs: 1, retries: 0, hooks: [{target: 'gate:Gate'}]}",
        "train.optimizer.args.lr=0.0",
    ]
    weights = {id: tiny.Net().state_dict() for id in ("first", "second")}
    server.pages["/latest"] = safetensors.torch.save(weights["first"])
    closed = project.write("closed", "")
    with pytest.raises(CodeError):
        train_to_the_end(project.open(*overrides, id="first"))
    closed.unlink()
    server.pages["/latest"] = safetensors.torch.save(weights["second"])
    for id in ("second", "first"):
        trained = state_of(project.train(*overrides, id=id).run)["model"]
        for key, _ in tiny.Net().named_parameters():
            assert torch.equal(trained[key], weights[id][key])
