"""Multi-rank and multi-node `core serve`, with real processes that communicate over Gloo."""

import os
import re
import shlex
import signal
import socket
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch

from core import Engine
from core.testing.drafts import prompt
from core.testing.models import edit_config, greedy, random_prompt
from tests.support.quantized import write_deepseek_with_mtp
from tests.support.server import CONTEXT, Server, endless, wait_for

SMALL = "--dtype float32 --max-total-tokens 1024 --skip-tokenizer-init"
# From public crash reports, as operators typed them, less the port, the host and the backends that need Blackwell.
INCIDENT_000 = """--trust-remote-code --quantization modelopt_fp4 --tp 8 --speculative-algorithm=EAGLE
    --kv-cache-dtype fp8_e4m3 --enable-beta-spec"""
INCIDENT_002 = """--trust-remote-code --tensor-parallel-size 8 --tool-call-parser deepseekv32
    --reasoning-parser deepseek-v3 --speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-eagle-topk 1
    --speculative-num-draft-tokens 4 --max-running-requests=64 --max-queued-requests=128 --quantization modelopt_fp4
    --mem-fraction-static=0.7 --dp-size=8 --enable-dp-attention --kv-cache-dtype bfloat16"""
INCIDENT_003 = "--tp 4 --nnodes 2"


def serve(folder, flags):
    return Server(folder, *shlex.split(f"{SMALL} {flags}"))


@contextmanager
def nodes(folder, *flags):
    """Start one node for each string of flags."""
    with socket.create_server(("127.0.0.1", 0)) as finder:
        address = f"127.0.0.1:{finder.getsockname()[1]}"
    with ExitStack() as stack:
        yield [
            stack.enter_context(serve(folder, f"--dist-init-addr {address} --node-rank {rank} {own}"))
            for rank, own in enumerate(flags)
        ]


def generate(server, prompts, tokens=16):
    sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
    return server.post("/generate", input_ids=prompts, sampling_params=sampling)


def assert_as_on_one_rank(folder, prompts, replies, margin=1e-4, **flags):
    """Compare with the expected tokens, up to the first step whose two best logits are within the margin."""
    engine = Engine(folder, device="cpu", max_total_tokens=4096, skip_tokenizer_init=True, **flags)
    for reply, alone in zip(replies, engine.generate(prompts, greedy(16)), strict=True):
        ties = [index for index, each in enumerate(alone.logprobs) if each.top[0][1] - each.top[1][1] < margin]
        assert len(reply["output_ids"]) == 16
        assert reply["output_ids"][: min(ties, default=16)] == alone.token_ids[: min(ties, default=16)]


def assert_no_page_is_lost(server):
    pool = server.http.get("/server_info").json()["max_total_num_tokens"]
    assert f"\n{pool} tokens are free" in server.flush(timeout=60).text


def listening_addresses(processes):
    links = [str(fd.readlink()) for pid in processes for fd in Path(f"/proc/{pid}/fd").iterdir() if fd.exists()]
    rows = [line.split() for kind in ("tcp", "tcp6") for line in Path("/proc/net", kind).read_text().splitlines()]
    return [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links]


def last_rank(server):
    return max(server.processes, key=lambda pid: (pid != server.process.pid, pid))


@pytest.fixture
def long_lived(tmp_path):
    write_deepseek_with_mtp(tmp_path, "deepseek-v3", "fp8")
    edit_config(tmp_path, max_position_embeddings=CONTEXT)
    return tmp_path


def test_incident_000_then_sigkill_to_the_parent(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "for-other-nodes")
    write_deepseek_with_mtp(tmp_path, "deepseek-v3", "nvfp4")
    prompts = [random_prompt(16, seed) for seed in range(3)]
    with serve(tmp_path, INCIDENT_000) as server:
        replies = generate(server.ready(), prompts)
        bindings = server.http.get("/server_info").json()["plan"]["bindings"]
        assert len(server.processes) == 9
        assert set(listening_addresses(server.processes)) == {"0100007F"}
        server.process.kill()
        assert server.ended() == -signal.SIGKILL
    formats = {each["role"]: each["weight_format"] for each in bindings if each["kind"] == "moe"}
    assert formats == {"target": "nvfp4", "draft": "unquantized"}
    assert all(reply["meta_info"]["spec_verify_ct"] for reply in replies)
    assert_as_on_one_rank(tmp_path, prompts, replies, kv_cache_dtype="fp8_e4m3")


def test_incident_002_with_64_requests_and_with_one(tmp_path):
    write_deepseek_with_mtp(tmp_path, "deepseek-v3.2", "nvfp4")
    prompts = [random_prompt(16, seed) for seed in range(65)]
    with serve(tmp_path, INCIDENT_002) as server:
        replies = generate(server.ready(), prompts[:64]) + generate(server, prompts[64:])
        assert_no_page_is_lost(server)
        server.process.terminate()
        assert server.ended() == 0
    assert_as_on_one_rank(tmp_path, prompts, replies, kv_cache_dtype="bfloat16")


def test_incident_003_then_a_rank_of_the_other_node_dies(long_lived):
    prompts, flags = [random_prompt(16, seed) for seed in range(3)], f"{INCIDENT_003} --max-total-tokens {CONTEXT}"
    with nodes(long_lived, flags, flags) as (first, second):
        replies = generate(first.ready(), prompts)
        with first.streaming("/generate", **endless()) as events:
            next(events)
            os.kill(last_rank(second), signal.SIGKILL)
            *_, last = events
        assert re.fullmatch(r"node 1: rank \d was killed by signal 9", last["error"]["message"])
        assert (first.ended(), second.ended()) == (1, 1)
    assert_as_on_one_rank(long_lived, prompts, replies)


@pytest.mark.parametrize(
    ("family", "flags", "how", "status", "cause"),
    [
        ("qwen3", "", signal.SIGTERM, 0, ""),
        ("qwen3-moe", "--attn-dp-size 2 --ep 2", signal.SIGKILL, 1, "node 0 is gone"),
        ("deepseek-v3.2", "--speculative-algorithm EAGLE", signal.SIGSTOP, 1, "node 0 has been silent"),
    ],
)
def test_two_nodes_answer_as_one_rank_and_the_second_ends_with_the_first(family, flags, how, status, cause, tiny, pair):
    folder, prompts = pair("sparse_mtp").folder if family == "deepseek-v3.2" else tiny(family)[0], [prompt(16)] * 2
    with nodes(folder, *[f"--tp 2 --nnodes 2 {flags}"] * 2) as (first, second):
        replies = generate(first.ready(), prompts[:1]) + generate(first, prompts[1:])
        first.process.send_signal(how)
        assert second.ended() == status
        assert cause in second.log
        first.process.send_signal(signal.SIGCONT)
        assert bool(first.ended()) == bool(status)
    assert_as_on_one_rank(folder, prompts, replies)


def test_sigterm_to_every_node_lets_open_requests_finish(long_lived):
    flags = f"--tp 2 --nnodes 2 --max-total-tokens {CONTEXT} --drain-timeout 1000 --max-running-requests 1"
    sampling = {"max_new_tokens": 8, "ignore_eos": True}
    with nodes(long_lived, flags, flags) as (first, second):
        with (
            first.ready().streaming("/generate", **endless(rid="ahead")),
            first.streaming("/generate", input_ids=[1], sampling_params=sampling) as events,
        ):
            for node in (second, first):
                node.process.terminate()
                wait_for(lambda node=node: "Stopping" in node.log)
            first.http.post("/abort_request", json={"rid": "ahead"})
            *_, last = events
        assert len(last["output_ids"]) == 8 and (first.ended(), second.ended()) == (0, 0)


def test_nodes_that_differ_all_stop_before_loading_and_say_how(tiny):
    flags = "--tp 3 --nnodes 3 --attn-dp-size 3"
    with nodes(tiny("qwen3")[0], flags, flags, f"{flags} --context-length 128") as servers:
        for server in servers:
            assert server.ended() == 1
            assert "node 2 differs from node 0: context_length is 128 there and 256 on node 0" in server.log
            assert "Loading" not in server.log


def test_a_node_that_never_arrives_is_named(tiny):
    with nodes(tiny("qwen3")[0], "--tp 2 --nnodes 2 --dist-timeout 1") as (first,):
        assert first.ended() == 1
        assert "node 1 did not arrive" in first.log


def test_replicas_share_a_port_and_a_prefix_finds_its_cache(tiny):
    folder, prompts = tiny("qwen3")[0], [random_prompt(40, seed) for seed in range(4)]
    with serve(folder, "--dp-size 2") as server:
        replies = generate(server.ready(), prompts)
        again = [generate(server, [each], tokens=1)[0] for each in reversed(prompts)]
        assert [reply["meta_info"]["cached_tokens"] for reply in again] == [32] * 4
        assert_no_page_is_lost(server)
        os.kill(last_rank(server), signal.SIGKILL)
        assert server.ended() == 1
        wait_for(lambda: re.search(r"rank \d was killed by signal 9", server.log))
    assert_as_on_one_rank(folder, prompts, replies)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "flags"),
    [("qwen3-moe", "--tp 2"), ("deepseek-v3", "--tp 4 --attn-dp-size 2"), ("qwen3.5-moe", "--tp 2 --attn-dp-size 2")],
)
def test_all_to_all_over_gloo(family, flags, tiny):
    folder, prompts = tiny(family)[0], [random_prompt(length) for length in (70, 1, 90)]
    speculation = "--speculative-algorithm NGRAM --max-running-requests 2"
    with serve(folder, f"--device cpu --moe-a2a-backend torch {speculation} {flags}") as server:
        replies = [*generate(server.ready(), prompts), *generate(server, prompts[2:])]
        assert replies[-1]["meta_info"]["cached_tokens"]
        assert_no_page_is_lost(server)
    assert_as_on_one_rank(folder, [*prompts, prompts[2]], replies)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3-moe", "deepseek-v3", "qwen3.5-moe"])
def test_all_to_all_over_gloo_preempts_under_speculation(family, tiny):
    folder, prompts = tiny(family)[0], [random_prompt(length) for length in (24, 23, 22, 21, 20, 19)]
    limits = "--max-total-tokens 112 --context-length 96 --page-size 4 --max-running-requests 4"
    with serve(folder, f"--moe-a2a-backend torch --tp 2 --speculative-algorithm NGRAM {limits}") as server:
        replies = generate(server.ready(), prompts)
        assert any(reply["meta_info"]["num_retractions"] for reply in replies)
        assert_no_page_is_lost(server)
    assert_as_on_one_rank(folder, prompts, replies)


@pytest.mark.slow
def test_all_to_all_across_nodes(tiny):
    folder, prompts = tiny("qwen3-moe")[0], [random_prompt(length) for length in (70, 1, 21)]
    flags = "--device cpu --tp 2 --attn-dp-size 2 --nnodes 2 --moe-a2a-backend torch --max-running-requests 4"
    with nodes(folder, flags, flags) as (first, _):
        replies = generate(first.ready(), prompts)
    assert_as_on_one_rank(folder, prompts, replies)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags", ["--dist-backend nccl", "--tp 2 --attn-dp-size 2 --dist-backend gloo --gpu-id-step 0"]
)
def test_all_to_all_on_one_gpu(flags, tiny):
    """NCCL's all-to-all in the graphs of a lone rank, and two Gloo ranks that send each other tokens."""
    folder, prompts = tiny("qwen3-moe")[0], [random_prompt(16, seed) for seed in range(3)]
    limits = "--max-running-requests 4 --chunked-prefill-size 32"
    with serve(folder, f"--device cuda --moe-a2a-backend torch {limits} {flags}") as server:
        replies, plan = generate(server.ready(), prompts), server.http.get("/server_info").json()["plan"]
    assert any(each["kind"] == "dispatch" for each in plan["bindings"])
    assert bool(plan["graph_batch_sizes"]) == ("nccl" in flags)
    assert_as_on_one_rank(folder, prompts, replies)


@pytest.mark.gpu
@pytest.mark.parametrize("flags", ["--tp 2 --dist-backend gloo --gpu-id-step 0", "--dist-backend nccl", "--tp 2"])
def test_on_gpus(flags, tiny):
    """Two Gloo ranks on one GPU, NCCL's collectives in the graphs of a lone rank, and NCCL across two GPUs."""
    if flags == "--tp 2" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    folder, prompts = tiny("qwen3-moe")[0], [random_prompt(16, seed) for seed in range(3)]
    with serve(folder, f"--device cuda --max-running-requests 4 {flags}") as server:
        replies = generate(server.ready(), prompts)
        assert bool(server.http.get("/server_info").json()["plan"]["graph_batch_sizes"]) == ("gloo" not in flags)
    assert_as_on_one_rank(folder, prompts, replies)
