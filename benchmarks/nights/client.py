"""A `trainrelay endpoint` process, and a client that never stops calling it."""

import json
import subprocess
import sys
import threading
import time

import httpx

_ROW = {"x": 0.5, "y": -1.0, "noise": None, "region": "north"}
_PAUSE_SECONDS = 0.1
_SWITCH_SECONDS = 120


class Endpoint:
    def __init__(self, model, log):
        command = [sys.executable, "-m", "trainrelay", "endpoint", model]
        with log.open("a") as errors:
            self._process = subprocess.Popen(
                [*command, "--port", "0", "--poll", "0.5", "--json"],
                stdout=subprocess.PIPE,
                stderr=errors,
            )
        started = json.loads(self._process.stdout.readline())
        if started["error"]:
            raise RuntimeError(f"the endpoint did not start: {started['error']}")
        self._http = httpx.Client(base_url=started["url"], trust_env=False, timeout=60)
        self.requests, self._failures = 0, []
        self._stopping = threading.Event()
        self._caller = threading.Thread(target=self._keep_calling, daemon=True)
        self._caller.start()

    def stop(self):
        self._stopping.set()
        self._caller.join()
        self._process.terminate()
        self._process.communicate()

    def take_failures(self):
        """The requests that have failed since the last call."""
        return [self._failures.pop(0) for _ in range(len(self._failures))]

    def predict(self, rows):
        """The version that answered, and its label for each row. None for both if it failed."""
        self.requests += 1
        try:
            answer = self._http.post("/invocations", json={"dataframe_records": rows})
            labels = [each["label"] for each in answer.raise_for_status().json()["predictions"]]
            if len(labels) != len(rows):
                raise ValueError(f"{len(labels)} predictions for {len(rows)} rows")
            return int(answer.headers["X-Model-Version"]), labels
        except (httpx.HTTPError, KeyError, ValueError) as error:
            self._failures.append(repr(error))
            return None, None

    def comes_to_serve(self, version):
        deadline = time.monotonic() + _SWITCH_SECONDS
        while self.predict([_ROW])[0] != version:
            if time.monotonic() > deadline:
                return False
            time.sleep(_PAUSE_SECONDS)
        return True

    def _keep_calling(self):
        while not self._stopping.wait(_PAUSE_SECONDS):
            self.predict([_ROW])
