import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch


@pytest.fixture(autouse=True)
def _own_cache_and_seed(tmp_path, monkeypatch):
    monkeypatch.setattr("trainrelay.disk.dirs.cache", lambda: tmp_path / "cache")
    torch.manual_seed(0)


@pytest.fixture
def server():
    """A loopback server. `pages` maps a path to bytes, or to a status, headers and bytes."""
    pages, requests, delivered = {}, [], []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            page = pages.get(self.path) or pages.get(self.path.partition("?")[0], (404, {}, b""))
            status, headers, body = (200, {}, page) if isinstance(page, bytes) else page
            if "ETag" in headers and headers["ETag"] == self.headers["If-None-Match"]:
                status, body = 304, b""
            if status == 200:
                delivered.append((self.path, self.headers["Authorization"]))
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                if value is not None:
                    self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{listening.server_port}"
        yield SimpleNamespace(url=url, pages=pages, requests=requests, delivered=delivered)
        listening.shutdown()
