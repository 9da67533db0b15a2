"""The program that runs a packaged processor for the gate, with no more than a server has.

It is started as a script, and imports nothing of trainrelay's but the file that it is told of.
"""

import json
import os
import runpy
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any


def main() -> None:
    # The gate's process decides what a signal means, and this one ends when that one hangs up.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    gate = Connection(int(sys.argv[1]))
    runtime, sys.path[:], modules, closed, open_within = gate.recv()
    sys.modules.update(dict.fromkeys(modules))
    load = runpy.run_path(runtime)["Processor"].load
    close_folders(tuple(closed), tuple(open_within))
    processor: Any = None

    def run(inputs: Any) -> Any:
        gate.send(("run", inputs))
        return gate.recv()

    while True:
        try:
            method, arguments = gate.recv()
        except EOFError:
            return
        try:
            if method == "load":
                processor = load(Path.cwd())
                result = dict(processor.instance.fields), processor.drives_model
            elif method == "predict":
                result = processor.predict(run, *arguments)
            else:
                result = getattr(processor, method)(*arguments)
            # JSON drops the processor's own subclasses of str and int, which the gate cannot load.
            gate.send(("result", result if method == "inputs" else json.loads(json.dumps(result))))
        except (Exception, SystemExit) as error:
            gate.send(("error", describe(error)))


def close_folders(closed: tuple[str, ...], open_within: tuple[str, ...]) -> None:
    """Each path ends with a slash. An environment may lie within the recipe's folder."""

    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            path = Path(os.fsdecode(arguments[0]))
            # An installer may fill an environment with links to its own cache.
            named, real = os.path.normpath(path.absolute()), os.path.realpath(path)
            if real.startswith(closed) and not any(
                p.startswith(open_within) for p in (named, real)
            ):
                raise PermissionError(f"{path.name} does not ship with the processor")

    sys.addaudithook(refuse)


def describe(error: BaseException) -> str:
    """With the last line of the processor's own that it went through."""
    if type(error).__name__ == "ProcessorError":
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if Path(each.filename).parent == Path.cwd()]
    place = f"{Path(own[-1].filename).name}:{own[-1].lineno}: " if own else ""
    if isinstance(error, ModuleNotFoundError):
        return f"{place}it imports {error.name}, which is not there where the model is served"
    return f"{place}{type(error).__name__}: {error}"[:400]


if __name__ == "__main__":
    main()
