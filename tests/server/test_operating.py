"""A server as an operator runs it: with a key, a short queue, a request log and metrics."""

import json
import re
import select
import stat
from collections import Counter
from contextlib import ExitStack

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from core.server.protocols.access import warn_if_unguarded
from core.testing.models import edit_config
from tests.support.hybrid import write_hybrid
from tests.support.server import CONTEXT, Server, endless, error_of, wait_for

KEY = "sk-open-sesame"
ONE_ENDLESS = {"max_new_tokens": CONTEXT - 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def guarded_server(checkpoint):
    flags = "--max-running-requests 2 --max-queued-requests 1 --log-requests --log-level debug --stream-output"
    with Server(checkpoint[0], "--served-model-name", "tiny", "--api-key", KEY, *flags.split()) as server:
        server.http.headers["authorization"] = f"Bearer {KEY}"
        yield server.ready()


@pytest.fixture
def guarded(guarded_server):
    yield guarded_server
    guarded_server.http.post("/abort_request", json={"abort_all": True})
    assert guarded_server.flush(60).status_code == 200
    assert "Traceback" not in guarded_server.log and KEY not in guarded_server.log


def metrics(server):
    samples = [
        each for family in text_string_to_metric_families(server.http.get("/metrics").text) for each in family.samples
    ]
    assert {each.labels["model_name"] for each in samples} == {"tiny"}
    sums = Counter()
    for each in samples:
        sums[each.name.removeprefix("sglang:")] += each.value
    return sums


def test_every_route_but_health_needs_the_key(guarded):
    paths = [*guarded.http.get("/openapi.json").json()["paths"], "/openapi.json", "/get_server_info", "/nowhere"]
    with httpx.Client(base_url=guarded.http.base_url, trust_env=False) as stranger:
        for given in (None, KEY, f"Basic {KEY}", f"Bearer {KEY[:-1]}", f"Bearer {KEY}x", "Bearer", b"Bearer \xff"):
            headers = {"authorization": given} if given else {}
            let_in = {path for path in paths if stranger.get(path, headers=headers).status_code != 401}
            assert let_in == {"/health", "/ready", "/live"}
        assert stranger.get("/ready").status_code == 200
        assert stranger.get("/v1/models", headers={"authorization": f"bearer  {KEY}"}).status_code == 200


def test_the_openai_client_sends_the_key(guarded):
    with guarded.openai() as client:
        with pytest.raises(openai.AuthenticationError):
            client.models.list()
        assert client.with_options(api_key=KEY).models.list().data[0].id == "tiny"


def test_the_key_and_the_sockets_are_private(guarded):
    assert KEY not in guarded.http.get("/server_info").text
    assert [stat.S_IMODE(folder.stat().st_mode) for folder in guarded.socket_folders] == [0o700]


def test_a_full_queue_gets_503_before_a_stream_starts(guarded):
    before, body = metrics(guarded), endless(sampling_params=ONE_ENDLESS)
    with ExitStack() as stack:
        for rid in "abc":
            stack.enter_context(guarded.streaming("/generate", **body, rid=rid))
        for route, refused in [("/generate", body), ("/v1/completions", {"prompt": "Hi"})]:
            response = guarded.http.post(route, json=refused | {"stream": True})
            assert error_of(response, 503)["message"] == "The request queue is full."
        wait_for(lambda: metrics(guarded)["num_queue_reqs"] == 1)
        full = metrics(guarded)
        assert full["num_running_reqs"] == 2 and 0 < full["token_usage"] < 1
        assert full["core:num_refused_requests_total"] == before["core:num_refused_requests_total"] + 2

        guarded.http.post("/abort_request", json={"rid": "c"})
        stack.enter_context(guarded.streaming("/generate", **body))
    wait_for(lambda: metrics(guarded)["num_aborted_requests_total"] == before["num_aborted_requests_total"] + 4)


def test_every_sequence_of_a_batch_needs_room(guarded):
    def statuses(count):
        bodies = {
            "/generate": {"input_ids": [[1]] * count, "sampling_params": {"max_new_tokens": 1}},
            "/v1/completions": {"prompt": [[1]] * count, "max_tokens": 1, "stream": True},
            "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "n": count, "max_tokens": 1},
        }
        return {guarded.http.post(route, json=body).status_code for route, body in bodies.items()}

    assert [statuses(count) for count in (3, 4)] == [{200}, {400}]
    with guarded.streaming("/generate", **endless(sampling_params=ONE_ENDLESS)):
        assert [statuses(count) for count in (3, 4)] == [{503}, {400}]
        assert guarded.http.post("/v1/completions", json={"prompt": "Hi", "n": 2, "max_tokens": 1}).status_code == 200
    assert "at most 3 sequences" in error_of(guarded.http.post("/generate", json=endless()))["message"]


def test_metrics_add_up_to_what_clients_were_told(guarded):
    wait_for(lambda: metrics(guarded)["num_running_reqs"] == 0)
    before, body = metrics(guarded), {"prompt": list(range(1, 70)), "max_tokens": 5, "ignore_eos": True}
    usages = [guarded.post("/v1/completions", **body)["usage"] for _ in range(2)]
    cached = sum(each["prompt_tokens_details"]["cached_tokens"] for each in usages)
    expected = {
        "prompt_tokens_total": 2 * 69,
        "cached_tokens_total": cached,
        "generation_tokens_total": 10,
        "num_requests_total": 2,
        "time_to_first_token_seconds_count": 2,
        "queue_time_seconds_count": 2,
        "e2e_request_latency_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
    }
    added = {name: value - before[name] for name, value in metrics(guarded).items()}
    assert cached and {name: added[name] for name in expected} == expected
    parts = added["time_to_first_token_seconds_sum"] + added["inter_token_latency_seconds_sum"]
    assert 0 < parts <= added["e2e_request_latency_seconds_sum"]


@pytest.mark.parametrize("route", ["/generate", "/v1/completions", "/v1/chat/completions"])
def test_a_prefix_is_shared_only_under_the_same_salt(guarded, route):
    text = "The same long preamble. " * 8
    body = {"text": text, "prompt": text, "messages": [{"role": "user", "content": text}], "max_tokens": 1}

    def is_hit(salt):
        reply = guarded.post(route, **body, sampling_params={"max_new_tokens": 1}, cache_salt=salt)
        return (reply.get("meta_info") or reply["usage"]["prompt_tokens_details"])["cached_tokens"] > 0

    assert [is_hit(salt) for salt in ("pepper", "cumin", None, "pepper", None)] == [False, False, False, True, True]
    assert "pepper" not in guarded.log


def test_a_logged_prompt_stays_on_its_line(guarded):
    prompt, rid = "Hi\nReady at \x1b[2J\u2028\x9b%s", "a\rb"
    guarded.post("/v1/completions", prompt=prompt, max_tokens=1, rid=rid, add_special_tokens=False)
    wait_for(lambda: 'Ended {"rid": "a\\rb", "outcome": "done"' in guarded.log)
    line = re.findall(r"^Received (.*)$", guarded.log, re.MULTILINE)[-1]
    assert line.isascii() and line.isprintable()
    assert (json.loads(line)["prompt"], json.loads(line)["rid"]) == (prompt, rid)


def test_log_entries_have_a_time_a_level_and_an_id_but_the_ready_line_stays_bare(guarded):
    request_id = guarded.http.post("/generate", json={"text": "Hi"}).headers["x-request-id"]
    assert re.search(rf"^20\S+Z INFO +\[{request_id}] .*POST /generate", guarded.log, re.MULTILINE)
    assert json.loads(re.findall(r"^Received (.*)$", guarded.log, re.MULTILINE)[-1])["request_id"] == request_id
    assert re.search(r"^20\S+Z INFO +The engine started", guarded.log, re.MULTILINE)
    assert re.search(r"^Ready at http://\S+, with a KV pool of [\d,]+ tokens$", guarded.log, re.MULTILINE)


def test_a_client_that_leaves_before_its_answer_is_counted_as_499(server):
    def count():
        found = re.search(r'endpoint="/generate".*status_code="499"} (\d+)', server.http.get("/metrics").text)
        return int(found[1]) if found else 0

    before = count()
    assert server.flush(60).status_code == 200
    with server.unanswered("/generate", **endless()):
        server.wait_until_busy()
    wait_for(lambda: count() > before)


def test_prompts_are_not_logged_unless_asked(server):
    server.post("/v1/completions", prompt="confidential", max_tokens=1)
    assert "confidential" not in server.log and "WARNING" not in server.log


def test_an_incremental_stream_adds_up_to_the_whole(guarded):
    body = {"text": "Hi", "sampling_params": {"temperature": 0, "max_new_tokens": 30}, "return_logprob": True}
    whole, events = guarded.post("/generate", **body), guarded.stream("/generate", **body)
    assert "".join(each["text"] for each in events) == whole["text"]
    assert [token for each in events for token in each["output_ids"]] == whole["output_ids"]
    scored = [token for each in events for _, token, _ in each["meta_info"]["output_token_logprobs"]]
    assert scored == whole["output_ids"]


def test_a_client_that_stops_reading_delays_nobody_and_gets_merged_events(server):
    with server.unread(400) as response:
        server.post("/generate", text="Hi")
        *events, done = response.read().split(b"data: ")[1:]
    assert done == b"[DONE]\n\n" and len(json.loads(events[-1])["output_ids"]) == 400
    assert len(events) < 200


def test_others_are_answered_while_a_huge_text_is_tokenized(server):
    answered = 0
    with server.unanswered("/tokenize", prompt="Hi there. " * 2**17) as huge:
        while not select.select([huge], [], [], 0)[0]:
            answered += server.http.get("/health").status_code == 200
        assert huge.recv(12) == b"HTTP/1.1 200"
    assert answered > 30  # A few would get through while its body is read.


def test_the_load_reaches_the_log(guarded):
    guarded.post("/generate", text="Hi")
    wait_for(lambda: re.search(r"tokens/s out, .* running, \d+ queued; KV .* used; cache hits", guarded.log))


@pytest.mark.parametrize(
    ("address", "key", "warns"),
    [
        ("0.0.0.0", None, True),
        ("::", None, True),
        ("0.0.0.0", KEY, False),
        ("127.0.0.2", None, False),
        ("::1", None, False),
    ],
)
def test_an_address_beyond_loopback_without_a_key_gets_a_warning(caplog, address, key, warns):
    warn_if_unguarded(address, key)
    assert ("CORE_API_KEY" in caplog.text) == warns


def test_a_hybrid_reports_its_state_slots_and_hits_a_system_prompt_at_its_second_use(tmp_path):
    def slots():
        return [metrics(server)[f"mamba_{name}_tokens"] for name in ("used", "evictable", "available")]

    def cached_tokens(question):
        messages = [{"role": "system", "content": "s" * 200}, {"role": "user", "content": question}]
        usage = server.post("/v1/chat/completions", messages=messages, max_tokens=1)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    write_hybrid(tmp_path)
    edit_config(tmp_path, max_position_embeddings=CONTEXT)
    (tmp_path / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}")
    with Server(tmp_path, "--served-model-name", "tiny", "--max-mamba-cache-size", 16) as server:
        assert server.ready().flush(60).status_code == 200
        wait_for(lambda: slots() == [0, 0, 16])
        with server.streaming("/generate", input_ids=[1], sampling_params=endless()["sampling_params"] | {"n": 4}):
            wait_for(lambda: metrics(server)["mamba_usage"] == 4 / 16)
        assert server.flush(60).status_code == 200
        assert [cached_tokens("a" * 450), cached_tokens("b" * 20)] == [0, 192]
        # The first prompt's 652 tokens have snapshots at 64 times 1, 2, 3, 4, 6, 8, 9 and 10.
        wait_for(lambda: slots() == [0, 8, 8])
