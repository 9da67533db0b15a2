"""The contestants of the serving benchmark, and its clients. Nothing here imports torch."""

import asyncio
import csv
import itertools
import json
import os
import re
import socket
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.bench.results import timed

HOST = "127.0.0.1"
BATCH_SIZE = 32


def rows_a_second(predict, model, given, output):
    seconds = timed(predict, model, given, output)
    return len(output.read_text().splitlines()) / seconds


def predict_with_trainrelay(name, given, output):
    from trainrelay.cli.commands.predict import predict

    assert predict(name, given, output=output, batch_size=BATCH_SIZE).error is None


def predict_by_hand(version, given, output):
    """ONNX Runtime with its defaults, and the version's own preprocessing with nothing checked."""
    import onnxruntime

    from trainrelay.artifact.processor_runtime import Processor

    processor = Processor.load(version / "processor").instance
    session = onnxruntime.InferenceSession(version / "model.onnx", None, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    with ExitStack() as stack:
        out = stack.enter_context(output.open("w"))
        if given.is_dir():
            rows = ({"image": file.read_bytes()} for file in sorted(given.rglob("*.jpg")))
        else:
            rows = csv.DictReader(stack.enter_context(given.open()))
        while batch := list(itertools.islice(rows, BATCH_SIZE)):
            inputs = processor.preprocess(batch)
            [logits] = session.run(None, inputs if isinstance(inputs, dict) else {names[0]: inputs})
            for prediction in processor.postprocess({"logits": logits}, batch):
                out.write(json.dumps(prediction) + "\n")


@contextmanager
def serving(folder, *commands):
    """Starts each server on a free port, and yields the ports."""
    scripts, ports, servers = Path(sys.executable).parent, [], []
    environment = os.environ | {"PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}"}
    with (log := folder / "servers.log").open("w") as out:
        try:
            for program, *arguments in commands:
                with socket.create_server((HOST, 0)) as probe:
                    ports.append(port := probe.getsockname()[1])
                command = [scripts / program, *arguments, "--host", HOST, "--port", str(port)]
                servers.append(psutil.Popen(command, env=environment, stdout=out, stderr=out))
                while not _is_listening(port):
                    assert servers[-1].poll() is None, log.read_text()
                    time.sleep(0.1)
            yield ports
        finally:
            for server in servers:
                with suppress(psutil.NoSuchProcess):
                    for process in [*server.children(recursive=True), server]:
                        process.kill()
                server.wait()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def requests_a_second(rows, clients, seconds, port):
    """Each client keeps its connection. They are bare sockets, since they share the machine."""
    head = f"POST /invocations HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: application/json\r\n"
    bodies = [json.dumps({"dataframe_records": [row]}) for row in rows]
    requests = itertools.cycle(
        f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode() for body in bodies
    )

    async def client():
        reader, writer = await asyncio.open_connection(HOST, port)
        count = 0
        while time.perf_counter() - started < seconds:
            writer.write(next(requests))
            headers = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"(?i)length: (\d+)", headers)[1]))
            assert headers.startswith(b"HTTP/1.1 200") and b'"label"' in body, body
            count += 1
        writer.close()
        return count

    async def together():
        return sum(await asyncio.gather(*(client() for _ in range(clients))))

    started = time.perf_counter()
    return asyncio.run(together()) / (time.perf_counter() - started)
