"""The files that deploy core: the Dockerfile, the Kubernetes example and the Grafana dashboard."""

import json
import math
import re
import shutil
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import yaml

from core.cli.arguments import read_invocation
from core.planning.inputs.plugins.registry import discover
from core.server.launch.supervision import SHUTDOWN_GRACE_S
from tests.support.server import CONTEXT, Server, endless, wait_for

ROOT = Path(__file__).parents[2]
POD = next(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]
DASHBOARD = json.loads((ROOT / "deploy/grafana.json").read_text())
QUERIES = {
    (panel["title"], each["legendFormat"]): each["expr"] for panel in DASHBOARD["panels"] for each in panel["targets"]
}
KEY = "sk-open-sesame"


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not on the PATH")


@contextmanager
def pod(checkpoint):
    """Serve with the example's flags, but a tiny model on loopback. Yields the server and its metrics' address."""
    local = f"--host 127.0.0.1 --port 0 --metrics-port 0 --served-model-name tiny --api-key {KEY} --log-requests"
    more = "--log-level debug --cors-allowed-origins https://example.com"
    with Server(checkpoint[0], *CONTAINER["args"][2:], *local.split(), *more.split()) as server:
        server.http.headers["authorization"] = f"Bearer {KEY}"
        yield server.ready(), re.search(r"Metrics are at http://(\S+)/metrics", server.log)[1]


@needs("hadolint")
def test_the_dockerfile_passes_hadolint():
    subprocess.run(["hadolint", ROOT / "Dockerfile"], check=True)


def test_the_pods_ports_and_grace_period_fit_its_flags():
    settings = read_invocation(CONTAINER["args"][1:], {}, discover(), to_serve=True).settings
    ports = {each["name"]: each["containerPort"] for each in CONTAINER["ports"]}
    assert ports == {"http": settings.port, "metrics": settings.metrics_port}
    assert POD["metadata"]["annotations"]["prometheus.io/port"] == str(settings.metrics_port)
    sleep = int(CONTAINER["lifecycle"]["preStop"]["exec"]["command"][1])
    assert POD["spec"]["terminationGracePeriodSeconds"] > sleep + settings.drain_timeout + SHUTDOWN_GRACE_S


def test_a_pod_is_probed_scraped_and_drained_and_logs_only_json(checkpoint):
    def probes():
        paths = [CONTAINER[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "liveness", "readiness")]
        return [keyless.get(server.http.base_url.join(path)).status_code for path in paths]

    prompt = 'Hi"}\n\x1b[2J%s'
    with pod(checkpoint) as (server, address), httpx.Client(trust_env=False) as keyless:
        assert probes() == [200, 200, 200]
        body = {"prompt": prompt, "max_tokens": 2, "add_special_tokens": False, "stream": True}
        headers = {"x-request-id": "trace-1", "origin": "https://example.com"}
        answered = server.http.post("/v1/completions", json=body, headers=headers).headers
        assert (answered["x-request-id"], answered["access-control-allow-origin"]) == tuple(headers.values())
        with server.unanswered("/generate") as refused:
            assert refused.recv(12) == b"HTTP/1.1 401"

        scraped = keyless.get(f"http://{address}/metrics").text
        assert 'total{endpoint="/generate",method="POST",model_name="tiny",status_code="401"} 1.0' in scraped
        assert set(re.findall(r"(?:sglang|core):\w+", str(QUERIES))) <= set(re.findall(r"^[\w:]+", scraped, re.M))
        assert keyless.get(server.http.base_url.join("/metrics")).status_code == 401
        assert keyless.get(f"http://{address}/v1/models").status_code == 404

        one = {"max_new_tokens": CONTEXT - 8, "ignore_eos": True}
        with server.streaming("/generate", **endless(sampling_params=one)):
            server.process.send_signal(signal.SIGTERM)
            wait_for(lambda: probes() == [200, 200, 503])
            assert keyless.get(f"http://{address}/metrics").status_code == 200
        assert server.ended() == 0

        entries = [json.loads(line) for line in server.log.splitlines()]
        assert all({"time", "level", "message"} <= each.keys() for each in entries) and KEY not in server.log
        assert any(each["message"].startswith("The engine started") for each in entries)
        own = {each["message"]: each for each in entries if each.get("request_id") == "trace-1"}
        assert own.pop("Received")["prompt"] == prompt and own.pop("Ended")["outcome"] == "done"
        (access,) = own
        assert access.endswith('"POST /v1/completions HTTP/1.1" 200')


def test_the_error_that_ends_a_server_is_json_too(tmp_path):
    with Server(tmp_path, "--log-format", "json", "--nnodes", 2) as server:
        assert server.ended() == 2
        entry = json.loads(server.log)
        assert entry["level"] == "ERROR" and "--dist-init-addr" in entry["message"]


@contextmanager
def prometheus(target, folder):
    """Run a Prometheus that scrapes `target`, and yield a function that evaluates a query as Grafana would send it."""
    job = {"job_name": "core", "scrape_interval": "200ms", "static_configs": [{"targets": [target]}]}
    (folder / "prometheus.yml").write_text(yaml.safe_dump({"scrape_configs": [job]}))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def evaluate(query):
        assert process.poll() is None
        for name, value in {"$model": "tiny", "$instance": ".*", "$__rate_interval": "5m"}.items():
            query = query.replace(name, value)
        with suppress(httpx.ConnectError):
            if (response := http.get("/api/v1/query", params={"query": query})).status_code != 503:
                assert response.status_code == 200, response.text
                return response.json()["data"]["result"]
        return []

    with (
        subprocess.Popen(["prometheus", f"--web.listen-address={address}"], cwd=folder) as process,
        httpx.Client(base_url=f"http://{address}", trust_env=False) as http,
    ):
        try:
            yield evaluate
        finally:
            process.terminate()


@pytest.mark.slow
@needs("prometheus")
def test_every_query_of_the_dashboard_has_an_answer_in_prometheus(checkpoint, tmp_path):
    def send_and_wait_for_a_scrape(total):
        server.post("/v1/completions", prompt=list(range(1, 70)), max_tokens=5, ignore_eos=True)
        assert server.http.post("/v1/completions", json={}).status_code == 400
        query = f'sglang:http_responses_total{{status_code="400"}} == {total}'
        wait_for(lambda: evaluate(query))

    with pod(checkpoint) as (server, address), prometheus(address, tmp_path) as evaluate:
        for total in (1, 2, 3):
            send_and_wait_for_a_scrape(total)
        answers = {name: evaluate(query) for name, query in QUERIES.items()}
        for variable in DASHBOARD["templating"]["list"][1:]:
            selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            assert [each["metric"][label] for each in evaluate(selector)] in (["tiny"], [address])

    values = {name: [float(each["value"][1]) for each in series] for name, series in answers.items()}
    assert not [name for name, own in values.items() if not (own and all(map(math.isfinite, own)))]
    for (_, legend), series in answers.items():
        assert all(label in each["metric"] for label in re.findall(r"{{(\w+)}}", legend) for each in series)
    assert [each["metric"] for each in answers["Requests by route", "{{endpoint}}"]] == [
        {"endpoint": "/v1/completions"}
    ]
    assert {each["metric"]["status_code"] for each in answers["Requests by status", "{{status_code}}"]} == {
        "200",
        "400",
    }
    assert 0 < values["Tokens a second", "generated"][0] < values["Tokens a second", "prompt"][0]
    assert 0 < values["Time to first token", "p50"][0] <= values["Time to last token", "p99"][0]
    assert values["Prefix cache hits", "hits"][0] > 0
