"""What a machine downloads from an MLflow server, and how much of it stays."""

import shutil
from pathlib import Path

import mlflow
import pytest

from trainrelay.cli.commands.inspect import show
from trainrelay.disk import dirs

pytestmark = pytest.mark.xdist_group("servers")


def test_show_downloads_no_export_and_says_where_each_is(project, use, cluster, name, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.root / "cache"))
    use("proxied")
    made = project.flow(f"name={name}", "train.epochs=1")
    (export,) = made["exports"]
    content = Path(export["path"]).read_bytes()
    (requests := cluster.fronts["proxied"].requests).clear()

    assert show(made["run_id"]).data["exports"] == [export]
    shutil.rmtree(dirs.cache())
    elsewhere = show(made["run_id"])

    assert requests and not [path for _, path in requests if "model.onnx" in path]
    assert elsewhere.data["exports"] == [export | {"path": None}]
    assert "mlflow artifacts download" in elsewhere.text and not dirs.cache().exists()
    uri = project.store.connection.uri
    fetched = mlflow.artifacts.download_artifacts(export["uri"], dst_path="got", tracking_uri=uri)
    assert Path(fetched).read_bytes() == content


def test_cache_stops_growing(remote, name, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    sizes = []
    for night in range(7):
        files = remote.store.open(name, str(night)).files
        for path in ("versions/one/model.onnx", "exports/one/model.onnx"):
            files.put(path, bytes(1000))
            assert files.cached(path) is None
            assert files.local(path) == files.cached(path)
        sizes.append(sum(file.stat().st_size for file in dirs.cache().rglob("*.onnx")))
    assert sizes[3:] == [sizes[3]] * 4
