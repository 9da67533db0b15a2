import base64
import gc
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

import httpx
import pytest

from tests.harness.servers import FaultyProxy, mlflow_server
from tests.serving import versions
from tests.serving.versions import IMAGE
from trainrelay.errors import UsageError
from trainrelay.serving import protocol, server
from trainrelay.serving.app import Endpoint
from trainrelay.serving.batcher import Batcher
from trainrelay.serving.follower import AliasFollower
from trainrelay.serving.reference import ModelReference

MAX_BODY = 10_000


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@dataclass
class Served:
    client: httpx.Client
    follower: AliasFollower | None = None
    batcher: Batcher | None = None

    def post(self, body=None, **options):
        return self.client.post("/invocations", json=body, **options)

    def ask(self, *rows):
        return self.post({"dataframe_records": rows})

    def answering(self):
        """The version, and what it makes of 1."""
        answer = self.ask({"age": 1}).raise_for_status()
        return int(answer.headers["X-Model-Version"]), answer.json()["predictions"][0]["value"]


@pytest.fixture
def serve(model):
    """uvicorn on a thread. The alias is read when the test calls `follower.poll`."""
    with ExitStack() as stack:

        def serve(token=None, max_body=MAX_BODY):
            follower, batcher = AliasFollower(ModelReference.parse("churn"), 0), Batcher()
            uvicorn = server.create_server(Endpoint(follower, batcher, max_body, token).app)
            listener = server.listen("127.0.0.1", 0, has_token=False)
            client = httpx.Client(base_url=server.url_of(listener), trust_env=False, timeout=120)
            (thread := threading.Thread(target=uvicorn.run, args=[[listener]])).start()
            stack.callback(thread.join)
            stack.callback(setattr, uvicorn, "should_exit", True)
            return Served(stack.enter_context(client), follower, batcher)

        yield serve


def values(answer):
    return [each["value"] for each in answer.raise_for_status().json()["predictions"]]


def test_rows_come_in_each_of_mlflows_forms(add_version, serve):
    add_version()
    served, rows = serve(), [{"age": 1, "other": 0}, {"age": "2", "plan": "gold"}]
    for body in [
        *({form: rows} for form in ("dataframe_records", "instances", "inputs")),
        {"dataframe_split": {"columns": ["age", "plan"], "data": [[1, None], [2, "gold"]]}},
        {"inputs": {"age": [1, 2], "plan": [None, "gold"]}},
    ]:
        assert values(served.post(body)) == [2, 204]
    csv = served.post(content="age,plan\n1,\n2,gold", headers={"Content-Type": "text/csv"})
    assert values(csv) == [2, 204] and values(served.ask()) == []
    assert values(served.ask(*({"age": n} for n in range(50)))) == list(range(0, 100, 2))
    assert served.client.get("/ping").raise_for_status().headers["X-Model-Version"] == "1"


def test_a_file_comes_as_base64_or_as_the_body(add_version, serve):
    add_version(fields=IMAGE, shape=(1,))
    served, row = serve(), {"image": base64.b64encode(b"IMG1").decode()}
    assert values(served.ask(row, row)) == [8, 8]
    assert values(served.post(content=b"IMG", headers={"Content-Type": "image/jpeg"})) == [6]
    refused = served.ask({"image": "AAAA"})
    assert (refused.status_code, refused.json()["error"]["field"]) == (400, "image")


def test_a_bad_request_gets_a_4xx_that_names_the_cause(add_version, serve, monkeypatch):
    add_version()
    served = serve()
    for row, field in [
        ({"age": "x"}, "age"),
        ({"plan": "gold"}, "age"),
        ({"age": 1, "plan": "tin"}, "plan"),
    ]:
        answer = served.ask(*[{"age": 1}] * 20, row)
        assert (answer.status_code, answer.json()["error"]["field"]) == (400, field)
        assert answer.json()["message"].startswith("row 20: ") and field in answer.json()["message"]

    def nested(depth):
        return '{"inputs": [{"age": 1, "x": ' + "[" * (depth - 3) + "]" * (depth - 3) + "}]}"

    monkeypatch.setattr(protocol, "MAX_ROWS", 3)
    for content, status, cause in [
        ("{", 400, "not JSON"),
        (b'{"inputs": ["\xe9"]}', 400, "not JSON in UTF-8"),
        ('[{"age": 1}]', 400, "one of dataframe_records"),
        ('{"dataframe_records": 1}', 400, "should be a list"),
        ('{"dataframe_records": [1]}', 400, "a row should be an object"),
        ('{"dataframe_split": {"columns": ["age"], "data": [[1, 2]]}}', 400, "a value for each"),
        ('{"inputs": [1, 2, 3, 4]}', 413, "at most 3 rows"),
        (nested(protocol.MAX_DEPTH), 200, "predictions"),
        (nested(protocol.MAX_DEPTH + 2), 400, "nested deeper than 200"),
    ]:
        answer = served.post(content=content, headers={"Content-Type": "application/json"})
        assert answer.status_code == status and cause in answer.text, answer.text
    assert served.post(data={"age": 1}).status_code == 415


def test_a_fault_of_the_processor_is_not_blamed_on_the_client(add_version, serve):
    add_version(code="Rows.postprocess = lambda _, __, rows: [{'a': 1 / rows[0]['age']}]")
    answer = serve().ask({"age": 0})
    assert answer.status_code == 500 and "ZeroDivisionError" in answer.text


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_large_body_is_refused_before_it_has_come(add_version, serve, is_chunked):
    add_version()
    served = serve()
    chunks = "Transfer-Encoding: chunked\r\n\r\n" + f"{MAX_BODY:x}\r\n{' ' * MAX_BODY}\r\n" * 2
    rest = chunks if is_chunked else f"Content-Length: {MAX_BODY + 1}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", served.client.base_url.port), 60) as connection:
        connection.sendall(f"POST /invocations HTTP/1.1\r\nHost: localhost\r\n{rest}".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    assert "larger than 0.01 MB" in served.post(content=b" " * 10**7).text
    assert served.answering() == (1, 2)


def test_concurrent_requests_share_a_batch_but_not_their_errors(
    add_version, serve, monkeypatch, tmp_path
):
    add_version()
    served = serve()
    monkeypatch.setenv("TEST_GATE", str(tmp_path / "gate"))
    rows = [{"age": n, "plan": "tin" if n == 3 else "basic"} for n in range(1, 9)]
    with ThreadPoolExecutor(9) as pool:
        pool.submit(served.ask, {"age": 0})
        wait_until((tmp_path / "gate.reached").exists)
        answers = pool.map(served.ask, rows)
        wait_until(lambda: len(served.batcher._waiting) == len(rows))
        (tmp_path / "gate").touch()
    answers = list(answers)
    assert answers.pop(2).status_code == 400
    assert [values(each)[0] for each in answers] == [2, 4, 8, 10, 12, 14, 16]
    assert max(each.json()["predictions"][0]["batch"] for each in answers) == 4


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_row_that_overflows_changes_no_other_answer(add_version):
    code = """
def postprocess(_, outputs, rows):
    return [{"score": None, "plan": row.pop("plan")} for row in rows]
Rows.postprocess = postprocess
"""
    add_version(code=code)
    predictor = ModelReference.parse("churn").load(1)
    good, bad = predictor.predict([{"age": 1, "plan": "gold"}, {"age": 1e300, "plan": None}])
    assert (good, bad.kind) == ({"score": None, "plan": "gold"}, "model")


def test_a_batch_that_ends_abruptly_leaves_no_request_waiting(add_version, serve):
    code = """
class Abrupt(BaseException): ...
def number(_, row):
    if row["age"] == 0:
        raise Abrupt
    return row["age"]
Rows.number = number
"""
    add_version(code=code)
    served = serve()
    answer = served.post({"inputs": [{"age": 0}]}, timeout=20)
    assert answer.status_code == 500 and "Abrupt" in answer.text
    assert served.answering() == (1, 2)


def test_reading_a_long_body_stalls_no_other_request(add_version, serve, monkeypatch):
    add_version()
    served, reading, answered = serve(max_body=10**6), threading.Event(), threading.Event()

    def read_csv(*_):
        reading.set()
        assert answered.wait(20)
        return [], iter([])

    monkeypatch.setattr(protocol, "read_csv", read_csv)
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(served.post, content="\n" * 10**6, headers={"Content-Type": "text/csv"})
        wait_until(reading.is_set)
        assert served.answering() == (1, 2)
        answered.set()
    assert values(long.result()) == []


def test_the_model_spends_no_time_on_a_request_that_cannot_be_answered(add_version, serve):
    code = """
Rows.seen, preprocess = [], Rows.preprocess
Rows.preprocess = lambda self, rows: (self.seen.extend(rows), preprocess(self, rows))[1]
"""
    add_version(code=code)
    served, rows = serve(), [{"age": 2}] * 500
    seen = served.follower.current.processor.instance.seen
    assert served.ask(*rows, {"age": "x"}).status_code == 400 and rows[0]["age"] not in ages(seen)

    busy, body = threading.Event(), json.dumps({"inputs": rows})
    served.batcher._thread.submit(busy.wait, 60)
    head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", served.client.base_url.port), 60) as leaving:
        leaving.sendall(f"POST /invocations HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        wait_until(lambda: served.batcher._draining)
    served.client.get("/ping"), served.client.get("/ping")
    busy.set()
    assert [served.answering() for _ in range(3)] == [(1, 2)] * 3 and ages(seen).count(2) == 17


def ages(rows):
    return [row["age"] for row in rows]


def test_a_version_without_a_processor_takes_tensors(add_version, serve, monkeypatch):
    add_version(fields=None, shape=("batch", 2))
    served, x = serve(), [[1, 2], [3, 4.5]]
    rows = [{"x": row} for row in x]
    for body in [
        {"inputs": x},
        {"inputs": {"x": x}},
        {"instances": x},
        {"dataframe_records": rows},
    ]:
        assert served.post(body).json() == {"predictions": {"y": [[2, 4], [6, 9]]}}
    for given, cause in [
        ([1, 2], "shape [batch, 2], not [2]"),
        ([[1, 2], [3]], "lists of equal length"),
        ([[1, "a"]], "only numbers"),
        ([[1, 1e300]], "that float32 cannot"),
        ([{"age": 1}], "has no processor"),
    ]:
        answer = served.post({"inputs": given})
        assert (answer.status_code, answer.json()["error"]["field"]) == (400, "x")
        assert cause in answer.text
    monkeypatch.setattr(protocol, "MAX_ROWS", 1)
    assert served.post({"inputs": x}).status_code == 413
    add_version(3, fields=None, shape=("batch", 2))
    served.follower.poll()
    assert served.post({"inputs": [[1, 2]]}).json() == {"predictions": {"y": [[3, 6]]}}


def test_a_token_guards_it_or_else_the_name_of_the_host(add_version, serve):
    add_version()
    served = serve("s3cret")
    for given, status in [
        ("", 401),
        ("Bearer no", 401),
        ("Basic s3cret", 401),
        ("Bearer s3cret", 200),
    ]:
        headers = {"Authorization": given, "Host": "models.test"}
        answer = served.post({"inputs": []}, headers=headers)
        assert (answer.status_code, "X-Model-Version" in answer.headers) == (status, status == 200)
    assert served.client.get("/ping").status_code == 200
    assert serve().post({"inputs": []}, headers={"Host": "models.test"}).status_code == 403


def test_it_does_not_listen_off_loopback_without_a_token(monkeypatch):
    with (
        server.listen("localhost", 0, has_token=False) as taken,
        pytest.raises(UsageError, match="in use"),
    ):
        server.listen("127.0.0.1", taken.getsockname()[1], has_token=False)
    monkeypatch.delattr(socket, "create_server")
    for host in ("0.0.0.0", "", "::"):
        with pytest.raises(UsageError, match="set TRAINRELAY_ENDPOINT_TOKEN"):
            server.listen(host, 0, has_token=False)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("raise SystemExit(1)", "cannot load version 2"),
        ("Rows.number = lambda *_: int('x')", "answers none of the last rows"),
        ("", "its model.onnx is missing"),
    ],
)
def test_a_champion_that_does_not_work_is_not_served(
    add_version, serve, caplog, monkeypatch, code, cause
):
    monkeypatch.setattr("trainrelay.serving.follower.log.handlers", [caplog.handler])
    monkeypatch.setattr("trainrelay.serving.follower.log.propagate", False)
    add_version()
    (served := serve()).answering()
    folder = add_version(3, code=code)
    if not code:
        (folder / "model.onnx").unlink()
    for _ in range(2):
        served.follower.poll()
        assert served.answering() == (1, 2)
    assert len(caplog.messages) == 1 and cause in caplog.text
    add_version(4)
    served.follower.poll()
    assert served.answering() == (3, 4)


@pytest.mark.parametrize(
    ("old", "new", "served"),
    [("1", "int('x')", 1), ("int('x')", "__import__('absent')", 1), ("int('x')", "int('y')", 2)],
)
def test_a_made_up_row_tries_a_version_if_no_request_has_come(add_version, old, new, served):
    add_version(code=f"Rows.number = lambda *_: {old}")
    follower = AliasFollower(ModelReference.parse("churn"), 0)
    add_version(code=f"Rows.number = lambda *_: {new}")
    follower.poll()
    assert follower.current.version == served


def test_a_model_that_is_made_again_is_followed_though_its_numbers_repeat(
    model, add_version, serve
):
    add_version()
    served = serve()
    with model.connection.to("delete the model") as client:
        client.delete_registered_model("churn")
    add_version(3)
    served.follower.poll()
    assert served.answering() == (1, 3)


def test_it_outlasts_the_store_the_alias_and_its_own_files(model, add_version, serve):
    first = add_version()
    served = serve()
    shutil.rmtree(first)
    second = add_version(3)
    second.rename(unmounted := second.with_name("elsewhere"))
    served.follower.poll()
    database = model.connection.file
    content = database.read_bytes()
    database.write_bytes(b"not a database" * 1000)
    unmounted.rename(second)
    served.follower.poll()
    assert served.answering() == (1, 2)
    database.write_bytes(content)
    served.follower.poll()
    assert served.answering() == (2, 3)
    with model.connection.to("delete the alias") as client:
        client.delete_registered_model_alias("churn", "champion")
    served.follower.poll()
    assert served.answering() == (2, 3)


@pytest.mark.slow
def test_it_outlasts_a_server_and_frees_its_downloads(tmp_path, monkeypatch, empty_database):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    shutil.copy(empty_database, tmp_path)
    with mlflow_server(tmp_path) as url, FaultyProxy(url) as proxy:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.url)
        reference = ModelReference.parse("churn")
        versions.add_version(reference.model, tmp_path)
        follower = AliasFollower(reference, 0)
        for version, fault in enumerate(["drop", 503, "cut"] * 2, 2):
            versions.add_version(reference.model, tmp_path, version)
            proxy.fail(fault, pattern="" if fault == "drop" else "model.onnx")
            follower.poll()
            assert follower.current.version == version - 1
            proxy.heal()
            follower.poll()
            assert follower.current.version == version
    assert len(list((tmp_path / "cache").rglob("model.onnx"))) == 4


def test_old_versions_are_released(add_version, serve):
    def modules():
        return {name for name in sys.modules if name.startswith("processor_")}

    gc.collect()
    before, _ = modules(), add_version()
    served, earlier = serve(), []
    for factor in (3, 4, 5):
        served.answering(), served.ask({"age": 1, "plan": "tin"})
        earlier.append(weakref.ref(served.follower.current))
        add_version(factor)
        served.follower.poll()
    assert [each() for each in earlier] == [None] * 3 and len(modules() - before) == 1


def test_no_request_fails_through_a_promotion_a_rollback_or_sigterm(
    model, add_version, start, tmp_path
):
    add_version()
    (gate := tmp_path / "gate").touch()
    environment = os.environ | {"TEST_GATE": str(gate), "TRAINRELAY_ENDPOINT_TOKEN": "s3cret"}
    arguments = "endpoint", "churn", "--port", 0, "--poll", 0.05, "--json"
    with (tmp_path / "log").open("w") as log:
        process = start(*arguments, env=environment, stdout=subprocess.PIPE, stderr=log)
    url, headers = json.loads(process.stdout.readline())["url"], {"Authorization": "Bearer s3cret"}
    stop, seen = threading.Event(), []
    with (
        httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=120) as client,
        ThreadPoolExecutor(4) as pool,
    ):
        served = Served(client)

        def call():
            while not stop.wait(0.005):
                seen.append(served.answering())

        callers = [pool.submit(call) for _ in range(4)]
        try:
            wait_until(lambda: seen)
            add_version(3)
            wait_until(lambda: seen[-1] == (2, 3))
            model.set_alias("champion", 1)
            wait_until(lambda: set(seen[-20:]) == {(1, 2)} and served.answering() == (1, 2))
        finally:
            stop.set()
        assert [each.result() for each in callers] == [None] * 4 and set(seen) == {(1, 2), (2, 3)}

        gate.unlink(), (reached := tmp_path / "gate.reached").unlink()
        last = pool.submit(served.answering)
        wait_until(reached.exists)
        process.terminate()
        wait_until(lambda: "LISTEN" not in {each.status for each in process.net_connections()})
        gate.touch()
        assert last.result() == (1, 2)
    assert process.wait(120) == 128 + signal.SIGTERM
    assert "Traceback" not in (tmp_path / "log").read_text()
