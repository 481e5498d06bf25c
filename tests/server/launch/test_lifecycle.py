"""Starting and stopping. `Server.ended` checks each time that no process, socket or traceback is left."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file

from core.testing.models import edit_config
from tests.support.server import CONTEXT, Server, endless, error_of, wait_for

PLUGIN = """
from core.api import ANY, Offer, QuantBackend, hookimpl

@hookimpl
def core_quant_methods():
    offer = Offer(device=ANY, dtype=ANY, weight_format=ANY, rows=ANY, columns=ANY, bias=ANY)
    return [QuantBackend(name="acme", priority=1000, offers=[offer], factory="acme_kernel:Kernel")]
"""
KERNEL = """
import pathlib, time, torch
from core.api import LinearKernel

class Kernel(LinearKernel):
    def prepare(self, weights):
        return weights

    def run(self, weights, x):
        return torch.nn.functional.linear(x, weights.dequantize(weights.tensors), weights.bias)
"""
WRONG_KERNEL = KERNEL.replace("weights.bias)", "weights.bias) + 1")
CRASHING_KERNEL = KERNEL.replace("return torch", "32 < len(x) <= 64 and __import__('os').abort()\n        return torch")
GATED_KERNEL = KERNEL + "while not pathlib.Path(__file__).with_name('open').exists(): time.sleep(0.02)"


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint[0], tmp_path / "model")


def write_plugin(folder, kernel):
    info = folder / "acme-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[core.plugins]\nacme = acme\n")
    (folder / "acme.py").write_text(PLUGIN)
    (folder / "acme_kernel.py").write_text(kernel)
    return folder


def failure(*arguments, **options):
    with Server(*arguments, **options) as server:
        assert server.ended() > 0
        return server.log


def on_known_port(*arguments, **options):
    with socket.create_server(("127.0.0.1", 0)) as finder:
        port = finder.getsockname()[1]
    server = Server(*arguments, "--port", port, **options)
    server.http.base_url = f"http://127.0.0.1:{port}"
    return server


def health(server):
    with suppress(httpx.ConnectError):
        return server.http.get("/health")


def test_an_unsupported_architecture_is_named(folder):
    edit_config(folder, architectures=["MambaForCausalLM"], model_type="mamba")
    assert failure(folder).count("MambaForCausalLM") == 1


def test_a_missing_weight_file_is_named(folder):
    (shard := max(folder.glob("*.safetensors"))).unlink()
    assert failure(folder).count(f"{shard.name} is missing") == 1


def test_a_truncated_weight_file_is_named(folder):
    os.truncate(shard := max(folder.glob("*.safetensors")), shard.stat().st_size - 1)
    assert failure(folder).count(f"{shard.name} is truncated") == 1


def test_a_missing_tokenizer_names_the_flags_that_fix_it(folder):
    (folder / "tokenizer.json").unlink()
    last_line = failure(folder).splitlines()[-1]
    assert "has no tokenizer" in last_line and "--tokenizer-path" in last_line


def test_a_port_in_use_is_found_before_anything_loads(folder):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        (line,) = failure(folder, "--port", port).splitlines()
    assert f"127.0.0.1:{port}" in line and "in use" in line


def test_a_temporary_folder_too_deep_for_sockets_is_named(folder):
    assert "TMPDIR" in failure(folder, temporary="x" * 110).splitlines()[-1]


def test_a_failed_probe_prints_a_command_that_serves(folder, tmp_path):
    plugins = write_plugin(tmp_path, WRONG_KERNEL)
    log = failure(folder, "--gemm-backend", "acme", plugins=plugins)
    assert log.count("acme failed its probe") == 1 and "AssertionError" in log
    assert "Loading weights" not in log
    program, verb, *arguments = shlex.split(log.splitlines()[-1])
    assert (program, verb) == ("core", "serve")
    with Server(*arguments, plugins=plugins) as server:
        server.ready().post("/v1/completions", prompt="Hi")


def test_a_kernel_that_kills_its_process_in_the_probe_is_named(folder, tmp_path):
    log = failure(folder, plugins=write_plugin(tmp_path, CRASHING_KERNEL))
    assert "acme failed its probe" in log and "33 to 64 tokens (tried with 33): the process was killed" in log
    assert "--exclude-backend quant:acme" in log


@pytest.fixture
def without_nohup():
    """Under `nohup` a server would inherit an ignored SIGHUP, and rightly outlive one."""
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, inherited)


def test_every_route_is_503_until_a_request_can_be_served(folder, tmp_path, without_nohup):
    with on_known_port(folder, plugins=write_plugin(tmp_path, GATED_KERNEL)) as server:
        error_of(wait_for(lambda: health(server)), 503)
        error_of(server.http.get("/v1/models"), 503)
        error_of(server.http.post("/generate", json={"text": "Hi"}), 503)
        (tmp_path / "open").touch()
        wait_for(lambda: health(server).status_code == 200)
        server.post("/generate", text="Hi")

        os.killpg(server.process.pid, signal.SIGHUP)  # As when its terminal is closed.
        server.ended()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_signal_during_start_up_leaves_nothing_behind(folder, tmp_path, number, status):
    with on_known_port(folder, "--skip-tokenizer-init", plugins=write_plugin(tmp_path, GATED_KERNEL)) as server:
        wait_for(lambda: health(server))
        assert len(server.processes) == 2 and server.socket_folders
        server.process.send_signal(number)
        assert server.ended() == status


@pytest.mark.parametrize(("number", "drain"), [(signal.SIGINT, 1000), (signal.SIGTERM, 0.2)])
def test_ctrl_c_or_the_end_of_a_drain_ends_open_streams_and_leaves_nothing_behind(folder, number, drain):
    with Server(folder, "--skip-tokenizer-init", "--drain-timeout", drain) as server:
        with server.ready().streaming("/generate", **endless()) as events:
            next(events)
            os.killpg(server.process.pid, number)
            *_, last = events
        assert "shutting down" in last["error"]["message"]
        assert server.ended() == 0


def test_sigterm_refuses_new_requests_and_lets_open_ones_finish(folder):
    sampling = {"max_new_tokens": 40, "ignore_eos": True}
    with Server(folder, "--skip-tokenizer-init", "--drain-timeout", 1000, "--max-running-requests", 1) as server:
        with (
            server.ready().streaming("/generate", **endless(rid="ahead")),
            server.streaming("/generate", input_ids=[1], sampling_params=sampling) as events,
        ):
            os.killpg(server.process.pid, signal.SIGTERM)  # To the ranks too, as systemd sends it.
            wait_for(lambda: server.http.get("/ready").status_code == 503)
            assert "shutting down" in error_of(server.http.post("/generate", json=endless()), 503)["message"]
            server.http.post("/abort_request", json={"rid": "ahead"})
            *_, last = events
        assert last["meta_info"]["finish_reason"] == {"type": "length", "length": 40}
        assert server.ended() == 0


def test_a_stuck_engine_fails_open_requests_and_the_server(folder):
    with Server(folder, "--skip-tokenizer-init", "--watchdog-timeout", 3) as server:
        with server.ready().streaming("/generate", **endless()) as events:
            next(events)
            (engine,) = set(server.processes) - {server.process.pid}
            os.kill(engine, signal.SIGSTOP)
            *_, last = events
        assert last["error"]["code"] == 503 and "--watchdog-timeout" in last["error"]["message"]
        assert server.ended() == 1
        assert server.log.splitlines()[-1] == "core: the engine has been stuck for 3 s (--watchdog-timeout)"


def test_a_grammar_that_is_being_compiled_gets_503_and_cannot_keep_the_server_from_stopping(folder):
    with Server(folder) as server:
        before = set(server.ready().processes)
        error_of(server.http.post("/v1/completions", json={"prompt": "Hi", "regex": "("}))
        (trial,) = set(server.processes) - before
        os.kill(trial, signal.SIGSTOP)
        with server.unanswered("/v1/completions", prompt="Hi", regex="a") as connection:
            server.post("/v1/completions", prompt="Hi", max_tokens=1)
            server.process.terminate()
            assert connection.recv(12) == b"HTTP/1.1 503"
        assert server.ended() == 0


def test_a_client_that_never_reads_cannot_keep_the_server_from_stopping(folder):
    with Server(folder, "--skip-tokenizer-init", "--drain-timeout", 0.2) as server, server.ready().unread(400):
        server.process.terminate()
        assert server.ended() == 0


def test_killing_the_http_process_cuts_open_streams_and_leaves_nothing_behind(folder):
    with Server(folder, "--skip-tokenizer-init") as server:
        with server.ready().streaming("/generate", **endless()) as events:
            next(events)
            server.process.kill()
            with pytest.raises((httpx.RemoteProtocolError, httpx.ReadError)):
                list(events)
        assert server.ended() == -signal.SIGKILL


def test_killing_the_engine_fails_open_requests_and_the_server(folder):
    with ThreadPoolExecutor() as pool, Server(folder, "--skip-tokenizer-init") as server:
        whole = pool.submit(server.ready().http.post, "/generate", json=endless())
        server.wait_until_busy()
        with server.streaming("/generate", **endless()) as events:
            (engine,) = set(server.processes) - {server.process.pid}
            os.kill(engine, signal.SIGKILL)
            *_, last = events
        assert last["error"] == error_of(whole.result(), 503)
        assert server.ended() == 1
        assert server.log.splitlines()[-1] == "core: the engine process was killed by signal 9"


def test_logits_that_are_not_finite_fail_their_request_alone(folder):
    for shard in folder.glob("*.safetensors"):
        if (name := "model.embed_tokens.weight") in (tensors := load_file(shard)):
            tensors[name][7] = torch.nan
            save_file(tensors, shard)
    sampling = {"max_new_tokens": CONTEXT - 8, "ignore_eos": True, "logit_bias": {7: -100}}
    with Server(folder, "--skip-tokenizer-init") as server:
        with server.ready().streaming("/generate", input_ids=[1], sampling_params=sampling, rid="sound") as events:
            error = error_of(server.http.post("/generate", json={"input_ids": [1, 7]}), 500)
            assert "not finite" in error["message"]
            assert server.stream("/generate", input_ids=[1, 7]) == [{"error": error}]
            assert server.http.get("/health").status_code == 200 and "A request failed" in server.log
            server.http.post("/abort_request", json={"rid": "sound"})
            assert all("error" not in each for each in events)
        assert re.search(r"^core:num_failed_requests_total.* 2.0$", server.http.get("/metrics").text, re.MULTILINE)


@pytest.mark.parametrize("flags", [[], ["--trust-remote-code"]])
def test_a_checkpoints_own_code_is_never_run(folder, tmp_path, monkeypatch, flags):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    edit_config(folder, auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"})
    path = folder / "tokenizer_config.json"
    custom = {"auto_map": {"AutoTokenizer": ["custom.Words", "custom.Words"]}, "tokenizer_class": "Words"}
    path.write_text(json.dumps(json.loads(path.read_text()) | custom))
    with Server(folder, *flags) as server:
        server.ready().post("/v1/completions", prompt="Hi")
    assert not (tmp_path / "ran").exists()


def test_a_config_alone_serves_token_ids_from_dummy_weights(checkpoint, tmp_path):
    shutil.copy(checkpoint[0] / "config.json", tmp_path)
    with Server(tmp_path, "--load-format", "dummy", "--skip-tokenizer-init") as server:
        sampling = {"max_new_tokens": 4, "ignore_eos": True}
        reply = server.ready().post("/generate", input_ids=[1, 2], sampling_params=sampling)
        assert (reply["text"], len(reply["output_ids"])) == ("", 4)
        for route, body in [
            ("/generate", {"text": "Hi"}),
            ("/generate", {"input_ids": [1], "sampling_params": {"stop": "a"}}),
            ("/v1/completions", {"prompt": [1]}),
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}),
            ("/detokenize", {"tokens": [1]}),
        ]:
            assert "tokenizer" in error_of(server.http.post(route, json=body))["message"]
