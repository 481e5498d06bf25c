"""The routes and metrics of a real `core serve`, and the defaults that it reports."""

import json
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.compat.outlines import of_json
from tests.compat.support import write_model

_PATIENCE_S = 300
_GREEDY = {"temperature": 0, "ignore_eos": True}
_OPENAI = {"model": "tiny", "max_tokens": 2, **_GREEDY}
_BODIES = {
    "/v1/completions": _OPENAI | {"prompt": "Hi", "logprobs": 1},
    "/v1/chat/completions": _OPENAI | {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True},
    "/generate": {"text": "Hi", "sampling_params": _GREEDY | {"max_new_tokens": 2}, "return_logprob": True},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [1, 2]},
    "/abort_request": {"abort_all": True},
}
_UNDOCUMENTED = [
    *("GET /health_generate", "HEAD /health", "HEAD /ready"),
    *("GET /get_model_info", "GET /get_server_info", "GET /openapi.json"),
]
_OPAQUE = {"components", "libraries", "notes", "paths", "top_logprobs"}
_OF_THIS_RUN = {"device", "load_format", "model_path", "port", "version"}


@contextmanager
def serving(parent):
    """A client of a server with a tiny model."""
    folder = _with_tokenizer(write_model(parent, "tiny-moe"))
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    flags = f"--device cpu --load-format dummy --served-model-name tiny --port {port}".split()
    with (log := parent / "server.log").open("w") as file:
        server = subprocess.Popen([sys.executable, "-m", "core", "serve", folder, *flags], stdout=file, stderr=file)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=_PATIENCE_S, trust_env=False) as client:
            deadline = time.monotonic() + _PATIENCE_S
            while not _is_ready(client):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            yield client
    finally:
        server.terminate()
        server.wait()


def _is_ready(client):
    with suppress(httpx.TransportError):
        return client.get("/v1/models").status_code != 503
    return False


def _with_tokenizer(folder):
    pieces = {piece: token for token, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(pieces, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": "{{ messages[0].content }}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def describe_routes(client, routes=None):
    """By method and path: the status and the fields of a real reply, and the request's documented fields."""
    document = client.get("/openapi.json").json()
    operations = {f"{m.upper()} {p}": each for p, item in document.get("paths", {}).items() for m, each in item.items()}
    described = {}
    for route in routes or [*operations, *_UNDOCUMENTED]:
        method, path = route.split()
        reply = client.request(method, path.replace("{name}", "tiny"), json=_BODIES.get(path))
        is_json = reply.content and reply.headers.get("content-type", "").startswith("application/json")
        body = operations.get(route, {}).get("requestBody", {}).get("content", {}).get("application/json", {})
        described[route] = {"status": reply.status_code}
        if reply.is_success:
            described[route]["request"] = sorted(set(_fields(body.get("schema", {}), document)))
            described[route]["reply"] = of_json([reply.json()] if is_json else [], _OPAQUE)
    return described


def _fields(schema, document, prefix="", within=()):
    """The dotted names of a schema's properties. Those of its components are class names, and no interface."""
    if (name := schema.get("$ref", "").rpartition("/")[2]) and name not in within:
        yield from _fields(document["components"]["schemas"][name], document, prefix, (*within, name))
    for field, part in schema.get("properties", {}).items():
        yield prefix + field
        yield from _fields(part, document, f"{prefix}{field}.", within)
    parts = [part for key in ("allOf", "anyOf", "oneOf") for part in schema.get(key, ())]
    for part in [*parts, schema["items"]] if isinstance(schema.get("items"), dict) else parts:
        yield from _fields(part, document, prefix, within)


def describe_metrics(client):
    return {
        family.name: {
            "type": family.type,
            "series": sorted({sample.name for sample in family.samples}),
            "labels": sorted({label for sample in family.samples for label in sample.labels}),
        }
        for family in text_string_to_metric_families(client.get("/metrics").text)
    }


def describe_defaults(client):
    """The value of every setting that was neither given nor chosen by the planner."""
    info = client.get("/server_info").json()
    chosen = {"plan", "internal_states", *info["internal_states"][0], *_OF_THIS_RUN}
    return {name: json.dumps(value) for name, value in info.items() if name not in chosen}


def describe_server(parent, routes=None):
    with serving(parent) as client:
        routes = describe_routes(client, routes)
        return {"routes": routes, "metrics": describe_metrics(client), "defaults": describe_defaults(client)}
