"""Prefill and decode workers as real servers. `benchmarks/disaggregation.py` also puts the real router before them."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from core.testing.models import assert_matches, logprob_gaps, random_prompt, write_checkpoint
from tests.support.server import Server, as_output, error_of
from tests.support.workers import routed

FLAGS = [
    *("--skip-tokenizer-init", "--max-total-tokens=2048", "--max-running-requests=4", "--chunked-prefill-size=64"),
    *("--disaggregation-transfer-backend=tcp", "--disaggregation-bootstrap-port=0", "--disaggregation-timeout=100"),
]
PROMPTS = [random_prompt(length) for length in (1, 17, 64, 65, 130, 200)] + [random_prompt(200)[:150]]


@contextmanager
def started(folder, *flags, of_prefill=()):
    with (
        Server(folder, *FLAGS, *flags, "--disaggregation-mode", "prefill", *of_prefill) as prefill,
        Server(folder, *FLAGS, *flags, "--disaggregation-mode", "decode") as decode,
    ):
        yield prefill.ready(), decode.ready(), prefill.http.get("/server_info").json()["disaggregation_bootstrap_port"]


def generate(prefill, decode, port, prompts):
    sampling = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
    body = routed(
        {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True, "top_logprobs_num": 2}, port
    )
    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda worker: worker.post("/generate", **body), (prefill, decode)))
    return replies[1]


def assert_all_pages_return(*workers):
    for each in workers:
        assert "2048 tokens are free" in each.flush(60).text


@pytest.mark.parametrize(
    ("device", "attention"),
    [pytest.param("cuda", "triton", marks=pytest.mark.gpu), pytest.param("cpu", "torch", marks=pytest.mark.slow)],
)
def test_a_prefill_and_a_decode_worker_serve_together_on_one_device(device, attention, tmp_path, monkeypatch):
    monkeypatch.setattr("tests.support.server.PATIENCE_S", 400)  # Both may have to compile their kernels.
    model = write_checkpoint(tmp_path, "qwen3", head_dim=128)
    with started(tmp_path, "--device", device, "--attention-backend", attention) as (prefill, decode, port):
        for _ in ("cold", "with prefix hits"):
            replies = generate(prefill, decode, port, PROMPTS)
            gaps = logprob_gaps(model, PROMPTS, list(map(as_output, replies)))
            print(f"logprob gaps: mean {sum(gaps) / len(gaps):.4f}, largest {max(gaps):.4f}")
            assert len(gaps) == 12 * len(PROMPTS) and sum(gaps) / len(gaps) < 0.03 and max(gaps) < 0.25
            assert_all_pages_return(decode)
        assert replies[5]["meta_info"]["cached_tokens"] >= 128, "only the prefill worker had that prefix"
        assert_all_pages_return(prefill)


@pytest.mark.slow
def test_workers_of_different_tp_sizes_serve_together_until_one_is_stopped(tiny):
    folder, model = tiny("qwen3")
    with started(folder, of_prefill=("--tp-size", 2)) as (prefill, decode, port):
        for tokens, reply in zip(PROMPTS, generate(prefill, decode, port, PROMPTS), strict=True):
            assert_matches(model, tokens, as_output(reply))
        assert_all_pages_return(prefill, decode)
        prefill.process.terminate()
        assert prefill.ended() == 0
        reply = decode.http.post("/generate", json=routed({"input_ids": PROMPTS[1]}, port))
        assert f"the prefill worker at 127.0.0.1:{port} is unavailable" in error_of(reply, 503)["message"]
        assert_all_pages_return(decode)
        decode.process.terminate()
        assert decode.ended() == 0
