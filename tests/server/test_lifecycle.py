"""Starting and stopping. `Server.ended` checks each time that no process, socket or traceback is left."""

import json
import os
import shlex
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from tests.support.checkpoints import edit_config
from tests.support.server import Server, endless, error_of, wait_for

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


def test_a_missing_tokenizer_names_the_ways_out(folder):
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


def test_every_route_is_503_until_a_request_can_be_served(folder, tmp_path):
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


@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_a_signal_ends_open_streams_and_leaves_nothing_behind(folder, send, number):
    with Server(folder, "--skip-tokenizer-init") as server:
        with server.ready().streaming("/generate", **endless()) as events:
            next(events)
            send(server.process.pid, number)
            *_, last = events
        assert "shutting down" in last["error"]["message"]
        assert server.ended() == 0


def test_killing_a_busy_server_leaves_nothing_behind(folder):
    with Server(folder, "--skip-tokenizer-init") as server, server.ready().unanswered("/generate", **endless()):
        server.wait_until_busy()
        server.process.kill()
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
