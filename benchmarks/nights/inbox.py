"""A server on loopback that takes notifications, as a chat service would."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from trainrelay.process.tether import HOST


class Inbox(ThreadingHTTPServer):
    """Each of `messages` has a `title`, a `message` and a `type`."""

    def __init__(self):
        super().__init__((HOST, 0), _Receiver)
        self.address = f"json://{HOST}:{self.server_port}/hooks/T0K3Nof7h3inb0x"
        self.messages = []
        self.status = 200
        """With any other, it keeps nothing."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def titles(self):
        return [each["title"] for each in self.messages]


class _Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.server.status == 200:
            self.server.messages.append(message)
        self.send_response_only(self.server.status)
        self.end_headers()
