"""Real servers on loopback: MLflow, Prefect, PostgreSQL, S3 (moto's), and a proxy that fails.

    with mlflow_server(folder) as url, FaultyProxy(url) as proxy:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.url)
        proxy.fail(503, "PUT", "safetensors", times=2)

An MLflow server takes several seconds to start, so share one between tests. A proxy costs nothing.
Every server ends with the process that started it.
"""

import http.client
import os
import pwd
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from trainrelay import telemetry
from trainrelay.process.tether import HOST, Server, reserve_port

BUCKET = "artifacts"

_START_SECONDS = 300
_AUTH = """\
[mlflow]
default_permission = READ
database_uri = sqlite:///basic_auth.db
admin_username = admin
auth_cache_ttl_seconds = 600
"""


@contextmanager
def mlflow_server(folder, database=None, s3=None, proxied=True, password=None):
    """Yields the URL of an `mlflow server`, on the URI `database` or on SQLite in `folder`.

    Artifacts go to the S3 server at the URL `s3`, or to `folder`/artifacts. If `proxied`, clients
    reach them through the server. If not, they need `s3_environment`, and the server serves
    `folder`/artifacts only to experiments that were made with an mlflow-artifacts: location.
    With `password`, it asks for basic auth as `admin`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    local, port = (folder / "artifacts").as_uri(), _free_port()
    artifacts = f"s3://{BUCKET}/{folder.name}" if s3 else local
    store = database or f"sqlite:///{folder / 'mlflow.db'}"
    destination = artifacts if proxied else local
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("MLFLOW_", "AWS_"))}
    environment |= telemetry.OFF | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    environment |= s3_environment(s3) if s3 else {}
    address = ["--host", HOST, "--port", str(port), "--workers", "1"]
    if password:
        command = ["mlflow", "server", *address, "--app-name", "basic-auth"]
        command += ["--backend-store-uri", store, "--artifacts-destination", destination]
        command += [] if proxied else ["--default-artifact-root", artifacts]
        # Without the cache, each request costs a password hash.
        (config := folder / "auth.ini").write_text(_AUTH)
        environment["MLFLOW_AUTH_CONFIG_PATH"] = str(config)
        environment["MLFLOW_AUTH_ADMIN_PASSWORD"] = password
        environment["MLFLOW_FLASK_SERVER_SECRET_KEY"] = "only for tests"
    else:
        # `mlflow server` would import all of MLflow only to start this process.
        command = ["uvicorn", *address, "--no-access-log", "mlflow.server.fastapi_app:app"]
        environment["_MLFLOW_SERVER_FILE_STORE"] = store
        environment["_MLFLOW_SERVER_SERVE_ARTIFACTS"] = "true"
        environment["_MLFLOW_SERVER_ARTIFACT_DESTINATION"] = destination
        environment["_MLFLOW_SERVER_ARTIFACT_ROOT"] = "mlflow-artifacts:/" if proxied else artifacts
    with _running(Server("MLflow", command, environment, port, folder / "mlflow.log")) as url:
        # The first request creates the tables, which two servers must not do at once.
        _ask(url, "GET", "/api/2.0/mlflow/experiments/get?experiment_id=0", {})
        yield url


@contextmanager
def prefect_server(folder):
    """Yields the URL of a `prefect server start`, with all its services."""
    folder.mkdir(parents=True, exist_ok=True)
    port = _free_port()
    command = ["prefect", "server", "start", "--host", HOST, "--port", str(port), "--no-ui"]
    environment = os.environ | telemetry.OFF | {"PREFECT_HOME": str(folder)}
    environment["PREFECT_API_URL"] = f"http://{HOST}:{port}/api"
    environment["PREFECT_SERVER_EVENTS_PROACTIVE_GRANULARITY"] = "PT1S"
    # As docs/operations.md advises. A worker would take an earlier Cancel for a new one.
    environment["PREFECT_SERVER_EVENTS_MAXIMUM_WEBSOCKET_BACKFILL"] = "PT0S"
    with _running(Server("Prefect", command, environment, port, folder / "prefect.log")) as url:
        yield url


@contextmanager
def s3_server(folder):
    """Yields the URL of moto's S3 server, which has the bucket BUCKET."""
    folder.mkdir(parents=True, exist_ok=True)
    port = _free_port()
    command = ["moto.server", "--host", HOST, "--port", str(port)]
    with _running(Server("S3", command, os.environ, port, folder / "s3.log")) as url:
        assert _ask(url, "PUT", f"/{BUCKET}", {"Authorization": _SIGNATURE})[0] == 200
        yield url


# moto checks no signature, but reads the service and the region from it.
_SIGNATURE = "AWS4-HMAC-SHA256 Credential=test/20260101/us-east-1/s3/aws4_request, Signature=0"


def s3_environment(url):
    """The variables that send boto3 to `url`, and keep it from looking anywhere else."""
    return {
        "MLFLOW_S3_ENDPOINT_URL": url,
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",
    }


@contextmanager
def postgres_server():
    """Yields the URI of an empty database. Without Debian's PostgreSQL it skips, except in CI."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not found:
        missing = "PostgreSQL is not installed: apt-get install postgresql"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(missing)
    # Not under pytest's folder, which only its owner may enter.
    folder, port = Path(tempfile.mkdtemp(prefix="trainrelay-postgres-")), _free_port()
    start = ["setpriv", "--pdeathsig", "QUIT"]
    if os.getuid() == 0:  # PostgreSQL refuses to run as root
        user = pwd.getpwnam("nobody")
        os.chown(folder, user.pw_uid, user.pw_gid)
        start += [f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups"]
    programs, data, log = found[-1].parent, folder / "data", folder / "postgres.log"
    create = [programs / "initdb", data, "-U", "test", "-A", "trust", "-E", "UTF8"]
    serve = [programs / "postgres", "-D", data, "-h", HOST, "-p", str(port), "-k", "", "-F"]
    ready = [programs / "pg_isready", "-q", "-h", HOST, "-p", str(port)]
    try:
        subprocess.run([*start, *create, "--no-locale", "--no-sync"], cwd=folder, check=True)
        with (
            log.open("wb") as output,
            subprocess.Popen([*start, *serve], cwd=folder, stderr=output) as process,
        ):
            try:
                for _ in _until_deadline(log):
                    assert process.poll() is None, log.read_text()
                    if subprocess.run(ready).returncode == 0:
                        break
                yield f"postgresql+psycopg2://test@{HOST}:{port}/postgres"
            finally:
                process.send_signal(signal.SIGQUIT)
    finally:
        shutil.rmtree(folder)


@dataclass
class Fault:
    how: int | str
    method: str | None
    pattern: str
    times: float
    after: bool
    hits: int = 0


class FaultyProxy:
    """Passes HTTP requests on to `target`, but for those that it was told to fail."""

    def __init__(self, target):
        self.target = target
        self.requests = []
        """The method and path of every request so far."""
        self._faults, self._lock = [], threading.Lock()
        self._server = ThreadingHTTPServer((HOST, 0), _Relay)
        self._server.proxy = self
        self.url = f"http://{HOST}:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def fail(self, how, method=None, pattern="", times=float("inf"), after=False):
        """Fail the requests with `method` whose path and query match the regex `pattern`.

        `how` is a status to answer with, "drop" to hang up, "cut" to send half of the answer's
        body, or "flip" to change a bit of it. With `after`, the target gets the request first.
        The fault that is returned counts its `hits`.
        """
        self._faults.append(fault := Fault(how, method, pattern, times, after))
        return fault

    def down(self):
        """Hang up on every request."""
        return self.fail("drop")

    def heal(self):
        self._faults = []

    def _fault_for(self, method, path):
        with self._lock:
            self.requests.append((method, path))
            for fault in self._faults:
                matches = fault.method in (None, method) and re.search(fault.pattern, path)
                if matches and fault.hits < fault.times:
                    fault.hits += 1
                    return fault
        return None


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # boto3 waits for 100 Continue
    disable_nagle_algorithm = True

    def relay(self):
        self.close_connection = True
        proxy, request = self.server.proxy, self._body()
        fault = proxy._fault_for(self.command, self.path)
        how = fault and fault.how
        if how in (None, "cut", "flip") or fault.after:
            sent = {k: v for k, v in self.headers.items() if k.lower() not in _PER_CONNECTION}
            status, headers, body = _ask(proxy.target, self.command, self.path, sent, request)
        if how == "drop":
            return
        if isinstance(how, int):
            status, headers, body = how, [], b"the proxy failed this request"
        length = dict(headers).get("content-length", 0) if self.command == "HEAD" else len(body)
        if how == "cut":
            body = body[: len(body) // 2]
        if how == "flip" and body:
            body = body[:-1] + bytes([body[-1] ^ 1])
        self.send_response_only(status)
        for name, value in headers:
            if name not in _PER_CONNECTION:
                self.send_header(name, value)
        self.send_header("Content-Length", str(length))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = relay

    def handle(self):
        # A client that a test has killed, or a target that it has stopped.
        with suppress(OSError, EOFError, http.client.HTTPException):
            super().handle()

    def _body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self._exactly(int(self.headers.get("Content-Length", 0)))
        body = b""
        while chunk := self._exactly(int(self.rfile.readline() or b"0", 16) + 2)[:-2]:
            body += chunk
        return body

    def _exactly(self, count):
        if len(data := self.rfile.read(count)) < count:
            raise EOFError
        return data


_PER_CONNECTION = {"connection", "content-length", "expect", "transfer-encoding"}


def _ask(url, method, path, headers, body=b""):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=300)) as connection:
        connection.request(method, path, body, headers)
        answer = connection.getresponse()
        return answer.status, [(k.lower(), v) for k, v in answer.getheaders()], answer.read()


@contextmanager
def _running(server):
    try:
        for _ in _until_deadline(server.log):
            server.check_running()
            with suppress(OSError):
                _ask(server.url, "GET", "/health", {})
                break
        yield server.url
    finally:
        server.stop()


def _until_deadline(log):
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        yield
        time.sleep(0.1)
    raise TimeoutError(f"the server did not start:\n{log.read_text()[-2000:]}")


def _free_port():
    with reserve_port() as reserved:
        return reserved.getsockname()[1]
