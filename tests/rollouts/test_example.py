"""`examples/policy_gradient.py` trains a tiny model against a real server."""

import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import Server

EXAMPLE = Path(__file__).parents[2] / "examples/policy_gradient.py"


@pytest.mark.slow
def test_the_servers_logprobs_are_the_trainers_after_every_step(tiny):
    with socket.create_server(("127.0.0.1", 0)) as finder:
        port = finder.getsockname()[1]
    with Server(tiny("qwen3")[0], "--max-total-tokens", 1024) as server:
        flags = f"--url {server.ready().http.base_url} --master-port {port} --steps 3 --tokens 60 --learning-rate 1e-3"
        done = subprocess.run([sys.executable, EXAMPLE, *flags.split()], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    steps = re.findall(r"weight_version (\d): .* by up to (\S+); .* by (\S+) before it and (\S+) after", done.stdout)
    assert [version for version, *_ in steps] == ["1", "2", "3"]
    assert all(float(moved) > 0.05 and max(map(float, gaps)) < 1e-3 for _, moved, *gaps in steps), done.stdout
