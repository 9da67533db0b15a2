"""A store in a plain folder, for machines without MLflow."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from trainrelay.errors import Outage
from trainrelay.store.base import ID_TAG, DataInput, Point, Run, RunInfo, key_of
from trainrelay.store.local_files import LocalFiles, check_mounted, write_durably


@contextmanager
def _outages(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Outage(f"cannot use the store in {root}: {error}") from error


@dataclass(frozen=True)
class FolderRun:
    root: Path

    @property
    def run_id(self) -> str:
        return self.root.name

    @property
    def files(self) -> LocalFiles:
        return LocalFiles(self.root / "artifacts")

    def info(self) -> RunInfo:
        with self._mounted():
            about = json.loads((self.root / "run.json").read_bytes())
            records, tags = self._read("records"), self._read("tags")
            curves = self.root / "logged.json"
            logged_at = curves.stat().st_mtime if curves.exists() else 0
        return RunInfo(self.run_id, about["name"], about["started"], records, tags, logged_at)

    def record(self, key: str, value: str) -> str:
        file = self._file("records", key)
        with self._mounted():
            write_durably(file, value.encode(), replace=False)
            return file.read_bytes().decode()

    def set_parameters(self, parameters: Mapping[str, str]) -> None:
        with self._mounted():
            content = json.dumps(parameters, indent=1).encode()
            write_durably(self.root / "parameters.json", content, replace=False)

    def set_tags(self, tags: Mapping[str, str]) -> None:
        with self._mounted():
            for key, value in tags.items():
                write_durably(self._file("tags", key), value.encode())

    def log(self, points: Sequence[Point]) -> None:
        with self._mounted(), (self.root / "metrics.jsonl").open("a") as file:
            file.writelines(json.dumps(point._asdict()) + "\n" for point in points)
            file.flush()
            logged = self.logged() | {point.name: point.step for point in points}
            write_durably(self.root / "logged.json", json.dumps(logged).encode())

    def logged(self) -> dict[str, int]:
        file = self.root / "logged.json"
        with self._mounted():
            return json.loads(file.read_bytes()) if file.exists() else {}

    def set_inputs(self, inputs: Sequence[DataInput]) -> None:
        self.set_tags({f"data.{each.key}.digest": each.digest for each in inputs})

    def set_status(self, status: str) -> None:
        """A folder has no web pages on which to show it."""

    @contextmanager
    def _mounted(self) -> Iterator[None]:
        """A missing folder is an outage: in a new one, a record could be written twice."""
        with _outages(self.root):
            check_mounted(self.root)
            yield

    def _file(self, kind: str, key: str) -> Path:
        return self.root / kind / quote(key, safe="")

    def _read(self, kind: str) -> dict[str, str]:
        files = []
        with suppress(FileNotFoundError):  # glob would also take an unreadable folder for empty
            files = [file for file in (self.root / kind).iterdir() if file.name[0] != "."]
        return {unquote(file.name): file.read_bytes().decode() for file in files}


@dataclass(frozen=True)
class FolderStore:
    root: Path

    def __str__(self) -> str:
        return str(self.root)

    def open(self, name: str, id: str) -> Run:
        run = FolderRun(self.root / key_of(json.dumps([name, id])))
        with _outages(self.root):
            if not (run.root / "run.json").exists():
                run.files.root.mkdir(parents=True, exist_ok=True)
                run.set_tags({ID_TAG: id})
                about = json.dumps({"name": name, "started": time.time()})
                write_durably(run.root / "run.json", about.encode(), replace=False)
        return run

    def run(self, info: RunInfo) -> Run:
        return FolderRun(self.root / info.run_id)

    def search(self, reference: str | None = None) -> list[RunInfo]:
        runs = [FolderRun(file.parent).info() for file in self.root.glob("*/run.json")]
        found = [run for run in runs if reference in (None, run.run_id, run.tags[ID_TAG])]
        return sorted(found, key=lambda run: -run.started)
