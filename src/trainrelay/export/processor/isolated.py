"""A packaged processor in a process that has no torch, no trainrelay and no recipe's folder."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from trainrelay import telemetry
from trainrelay.artifact import processor_runtime
from trainrelay.artifact.processor_runtime import Arrays, Prediction, RawRow
from trainrelay.disk.scratch import scratch_folder
from trainrelay.errors import Killed
from trainrelay.export.processor import isolated_main
from trainrelay.process import child
from trainrelay.recipe.code.code_files import name_of
from trainrelay.recipe.load import LoadedRecipe
from trainrelay.runs.processor_package import FORBIDDEN_IMPORTS

# Python and its libraries need these to start. No other variable reaches the processor.
_PASSED_ON = ("PATH", "LD_LIBRARY_PATH", "LANG", "LC_ALL", "OMP_NUM_THREADS")


class ProcessorFailed(Exception):
    """The processor raised an error. The message has its line, and no traceback."""


class IsolatedProcessor:
    """Its methods are those of `Processor`. Call `load` first."""

    fields: dict[str, str]
    drives_model: bool

    def __init__(self, connection: Connection, process: subprocess.Popen[bytes]) -> None:
        self._connection, self._process = connection, process

    def load(self) -> None:
        self.fields, self.drives_model = self._call("load")

    def inputs(self, rows: Sequence[RawRow], signature: Mapping[str, Any]) -> Arrays:
        return list(self._call("inputs", rows, signature))

    def predictions(self, outputs: Mapping[str, Any], rows: Sequence[RawRow]) -> list[Prediction]:
        return list(self._call("predictions", outputs, rows))

    def predict(
        self, run: Callable[[Arrays], Arrays], rows: Sequence[RawRow], signature: Mapping[str, Any]
    ) -> list[Prediction]:
        """The model stays in this process. If `run` raises, the processor is of no further use."""
        kind, answer = self._send(("predict", (rows, signature)))
        while kind == "run":
            kind, answer = self._send(run(answer))
        return list(answer)

    def _call(self, method: str, *arguments: Any) -> Any:
        return self._send((method, arguments))[1]

    def _send(self, message: Any) -> tuple[str, Any]:
        """The reply is a `result`, or the inputs of a `run` that the processor asks for."""
        child.heartbeat()
        try:
            self._connection.send(message)
            kind, answer = self._connection.recv()
        except (EOFError, OSError):
            if (code := self._process.wait()) == -signal.SIGKILL:
                raise Killed("the processor's process was killed, perhaps for its memory") from None
            raise ProcessorFailed(f"its process ended with the exit code {code}") from None
        if kind == "error":
            raise ProcessorFailed(answer)
        return kind, answer


@contextmanager
def isolated(package: Path, loaded: LoadedRecipe) -> Iterator[IsolatedProcessor]:
    """It runs a copy of `package`, so that it cannot change what ships."""
    ours, theirs = Pipe()
    with scratch_folder("processor") as home, ours, theirs:
        folder = shutil.copytree(package, home / package.name)
        variables = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        variables |= {
            **telemetry.OFF,
            "HF_HUB_OFFLINE": "1",
            "HOME": f"{home}",
            "TMPDIR": f"{home}",
        }
        command = [sys.executable, "-I", isolated_main.__file__, str(theirs.fileno())]
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, cwd=folder, env=variables, pass_fds=[theirs.fileno()]
        )
        theirs.close()
        try:
            ours.send((processor_runtime.__file__, *_limits(loaded, home)))
            yield IsolatedProcessor(ours, process)
        finally:
            process.kill()
            process.wait()


def _limits(loaded: LoadedRecipe, home: Path) -> tuple[Sequence[str], ...]:
    """Its `sys.path`, the modules and the folders that it lacks, and what it has within those."""
    entries = [Path(each).absolute() for each in sys.path]
    libraries = [each for each in entries if name_of(each / "any.py", loaded.folders) is None]
    own = {*loaded.folders, *(file.parent for file in loaded.code.values())} - {Path("/")}
    kept = [*libraries, Path(sys.prefix), Path(sys.base_prefix), home]
    # A prefix such as /usr may hold the recipe's folder, and must not open it again.
    kept = [each for each in kept if not any(folder.is_relative_to(each) for folder in own)]
    return list(map(str, libraries)), FORBIDDEN_IMPORTS, _prefixes(own), _prefixes(kept)


def _prefixes(folders: Iterable[Path]) -> list[str]:
    return [f"{each.resolve()}/" for each in folders]
