"""Runs `core serve` as a subprocess, with helpers for talking to it."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from core.messages import Logprob
from core.text.generation import Output

PATIENCE_S = 120
"""A generous timeout, only so that a broken server fails a test instead of hanging it."""


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def running_members(group):
    members = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, process_group = stat.read_text().rpartition(")")[2].split()[:3]
            if int(process_group) == group and state != "Z":
                members.append(int(stat.parent.name))
    return members


class Server:
    """A `core serve` process, with its own process group and temporary folder so that leftovers can be detected."""

    def __init__(self, *arguments, plugins=None, temporary="tmp", within=()):
        self._folder = Path(tempfile.mkdtemp())  # pytest's own paths are too long for a socket.
        self._temporary = self._folder / temporary
        self._temporary.mkdir()
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), plugins and str(plugins)]))
        environment = {"TMPDIR": str(self._temporary), "PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
        with (self._folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [
                    *within,
                    sys.executable,
                    "-m",
                    "core",
                    "serve",
                    "--device",
                    "cpu",
                    "--port",
                    "0",
                    *map(str, arguments),
                ],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | environment,
                start_new_session=True,
            )
        self.http = httpx.Client(timeout=PATIENCE_S, trust_env=False)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        if self.processes:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        print(self.log)
        shutil.rmtree(self._folder)

    @property
    def log(self):
        return (self._folder / "log").read_text()

    @property
    def processes(self):
        return running_members(self.process.pid)

    @property
    def socket_folders(self):
        return list(self._temporary.glob("core-*"))

    def ready(self):
        def announced():
            assert self.process.poll() is None, self.log
            return re.search(r"Ready at (\S+),", self.log)

        self.http.base_url = wait_for(announced)[1]
        return self

    def ended(self):
        """Wait for the server to exit, assert that it left nothing behind and no traceback, and return its status."""
        status = self.process.wait(PATIENCE_S)
        wait_for(lambda: not self.processes)
        assert not self.socket_folders
        assert "Traceback" not in self.log
        return status

    def openai(self):
        import openai

        http = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=str(self.http.base_url.join("/v1")), api_key="none", http_client=http)

    def post(self, route, **body):
        response = self.http.post(route, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    @contextmanager
    def streaming(self, route, **body):
        """Yield an iterator over a request's stream events. On entry, the request has reached the engine's queue."""
        with self.http.stream("POST", route, json=body | {"stream": True}) as response:
            assert response.status_code == 200, response.read()
            assert response.headers["content-type"].startswith("text/event-stream")
            yield _events(response)

    def stream(self, route, **body):
        with self.streaming(route, **body) as events:
            return list(events)

    @contextmanager
    def unanswered(self, route, **body):
        """Send a request, and disconnect at the end of the block."""
        content, url = json.dumps(body), self.http.base_url
        with socket.create_connection((url.host, url.port)) as connection:
            head = f"POST {route} HTTP/1.1\r\nHost: {url.host}\r\nContent-Length: {len(content)}\r\n\r\n"
            connection.sendall((head + content).encode())
            yield connection

    @contextmanager
    def unread(self, count):
        """Open a stream of `count` tokens that overfills the socket buffers, and let the engine finish it unread."""
        sampling = {"max_new_tokens": count, "ignore_eos": True}
        body = {"input_ids": [1], "sampling_params": sampling, "return_logprob": True, "top_logprobs_num": 100}
        small_window = httpx.HTTPTransport(socket_options=[(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)])
        with (
            httpx.Client(base_url=self.http.base_url, transport=small_window, timeout=PATIENCE_S) as slow,
            slow.stream("POST", "/generate", json=body | {"stream": True}) as response,
        ):
            assert self.flush(PATIENCE_S).status_code == 200
            yield response

    def flush(self, timeout=0):
        return self.http.post("/flush_cache", params={"timeout": timeout})

    def wait_until_busy(self):
        wait_for(lambda: self.flush().status_code == 400)


def _events(response):
    last = None
    for line in filter(None, response.iter_lines()):
        assert line.startswith("data: ") and last != "data: [DONE]"
        if (last := line) != "data: [DONE]":
            yield json.loads(line.removeprefix("data: "))
    assert last == "data: [DONE]"


def error_of(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["message"] and error["type"] == ("invalid_request_error" if status < 500 else "server_error")
    return error


def as_output(reply):
    """Convert a `/generate` response that has logprobs and top logprobs to an `Output`."""

    def logprobs(side):
        chosen, best = (reply["meta_info"][f"{side}_{kind}_logprobs"] for kind in ("token", "top"))
        return [
            Logprob(token, value, [(rival, score) for score, rival, _ in top or ()])
            for (value, token, _), top in zip(chosen, best, strict=True)
        ]

    return Output(token_ids=reply["output_ids"], logprobs=logprobs("output"), prompt_logprobs=logprobs("input"))


CONTEXT = 8192


def endless(**changes):
    """Return a `/generate` body that runs far longer than any test waits, on a model with `CONTEXT` positions."""
    sampling = {"n": 128, "max_new_tokens": CONTEXT - 8, "ignore_eos": True}
    return {"input_ids": [1, 2, 3], "sampling_params": sampling} | changes
