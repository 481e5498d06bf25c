"""`core serve --pp-size`, with real processes that communicate over Gloo."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from core.testing.models import random_prompt, write_checkpoint
from tests.server.launch.test_ranks import (
    SMALL,
    assert_as_on_one_rank,
    assert_no_page_is_lost,
    generate,
    last_rank,
    serve,
)
from tests.support.hybrid import write_hybrid
from tests.support.server import CONTEXT, Server, endless

PROMPTS = [random_prompt(5 + 9 * seed, seed) for seed in range(7)]
POST = """
import http.client, sys
connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
connection.request("POST", "/generate", sys.stdin.read(), {"Content-Type": "application/json"})
print(connection.getresponse().read().decode())
"""


@pytest.mark.parametrize(
    "flags", ["--pp 2", pytest.param("--pp 2 --tp 2 --attn-dp-size 2 --ep 2", marks=pytest.mark.slow)]
)
def test_stages_answer_as_one_rank_survive_an_abort_and_end_together(flags, tmp_path):
    write_checkpoint(tmp_path, "qwen3-moe", max_position_embeddings=CONTEXT)
    with serve(tmp_path, f"{flags} --max-total-tokens {CONTEXT} --chunked-prefill-size 32") as server:
        with server.ready().streaming("/generate", **endless(rid="aborted")) as events:
            next(events)
            server.http.post("/abort_request", json={"rid": "aborted"})
        replies = generate(server, PROMPTS)
        assert_no_page_is_lost(server)
        with server.streaming("/generate", **endless()) as events:
            next(events)
            os.kill(last_rank(server), signal.SIGKILL)
            *_, last = events
        assert "was killed by signal 9" in last["error"]["message"] and server.ended() == 1
    assert_as_on_one_rank(tmp_path, PROMPTS, replies)


@contextmanager
def two_linked_namespaces():
    """Yield the command prefixes that enter two new network namespaces, 10.0.0.1 and 10.0.0.2 on one cable."""
    with ExitStack() as stack:
        pids = []
        for _ in range(2):
            command = ["unshare", "--net", "sh", "-c", "echo made; exec cat"]  # It lasts until its input closes.
            holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            if not holder.stdout.readline():
                pytest.skip("this user may not make network namespaces")
            pids.append(holder.pid)
        prefixes = [["nsenter", "--net", "--target", str(pid)] for pid in pids]
        subprocess.run([*prefixes[0], *f"ip link add node0 type veth peer node1 netns {pids[1]}".split()], check=True)
        for node, prefix in enumerate(prefixes):
            for change in (
                f"addr add 10.0.0.{node + 1}/24 dev node{node}",
                f"link set node{node} up",
                "link set lo up",
            ):
                subprocess.run([*prefix, "ip", *change.split()], check=True)
        yield prefixes


@pytest.mark.slow
def test_two_stages_of_two_ranks_on_nodes_in_separate_network_namespaces(tmp_path):
    write_hybrid(tmp_path, "qwen3.5")
    flags = f"{SMALL} --pp 2 --tp 2 --nnodes 2 --dist-init-addr 10.0.0.1:5000 --chunked-prefill-size 32".split()
    sampling = {"temperature": 0, "max_new_tokens": 16, "ignore_eos": True}
    with two_linked_namespaces() as prefixes, ExitStack() as stack:
        first, second = (
            stack.enter_context(Server(tmp_path, *flags, "--node-rank", node, within=prefix))
            for node, prefix in enumerate(prefixes)
        )
        client = [*prefixes[0], sys.executable, "-c", POST, str(first.ready().http.base_url.port)]
        body = json.dumps({"input_ids": PROMPTS, "sampling_params": sampling})
        replies = json.loads(subprocess.run(client, input=body, capture_output=True, text=True, check=True).stdout)
        first.process.terminate()
        assert (first.ended(), second.ended()) == (0, 0)
    assert_as_on_one_rank(tmp_path, PROMPTS, replies)


@pytest.mark.gpu
def test_two_stages_share_a_gpu_over_gloo_and_each_replays_its_own_graphs(tiny):
    folder = tiny("qwen3")[0]
    flags = "--device cuda --pp 2 --dist-backend gloo --gpu-id-step 0 --attention-backend triton"
    with serve(folder, f"{flags} --max-running-requests 8 --chunked-prefill-size 32") as server:
        replies = generate(server.ready(), PROMPTS)
        plan = server.http.get("/server_info").json()["plan"]
        assert plan["graph_batch_sizes"] and plan["prefill_graphs"] and len(plan["stages"]) == 2
        assert_no_page_is_lost(server)
    assert_as_on_one_rank(folder, PROMPTS, replies)
