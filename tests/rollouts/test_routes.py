"""The trainer's routes, on a real server, with this process as the trainer."""

import re
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from torch import distributed

from core.testing.models import assert_matches, write_checkpoint
from tests.support.server import CONTEXT, Server, as_output, wait_for
from tests.support.training import PROMPT, free_port, listed, trained, trainer_group

GREEDY = {"temperature": 0, "ignore_eos": True, "max_new_tokens": 4}
BODY = {"input_ids": PROMPT, "sampling_params": GREEDY, "return_logprob": True, "top_logprobs_num": 2}
ENDLESS = {"input_ids": PROMPT, "sampling_params": GREEDY | {"max_new_tokens": CONTEXT - 64}}
GROUP_NAMES = (f"trainer{number}" for number in count())


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    old, new = tmp_path_factory.mktemp("old"), tmp_path_factory.mktemp("new")
    model = write_checkpoint(old, "qwen3-moe", max_position_embeddings=CONTEXT)
    (other := trained(model)).save_pretrained(new)
    return {"old": (str(old), model), "new": (str(new), other)}


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.slow)])
def ranks(request):
    return request.param


@pytest.fixture(scope="module")
def started(models, ranks):
    flags = "--enable-memory-saver", "--weight-version", "first", "--max-total-tokens", 2 * CONTEXT
    with Server(models["old"][0], *flags, "--tp", ranks, "--ep-size", ranks) as server:
        assert server.ready().http.get("/model_info").json()["weight_version"] == "first"
        yield server


@pytest.fixture
def server(started, models):
    started.post("/update_weights_from_disk", model_path=models["old"][0], weight_version="old")
    yield started
    assert "Traceback" not in started.log


@pytest.fixture
def threads():
    with ThreadPoolExecutor(2) as pool:
        yield pool


@pytest.fixture
def trainer(server, ranks, threads):
    class Trainer:
        def __init__(self):
            self.name, port = next(GROUP_NAMES), free_port()
            where = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 1 + ranks}
            joined = threads.submit(server.post, "/init_weights_update_group", **where, **self.named, backend="gloo")
            self.group = trainer_group(port, 1 + ranks, self.name)
            assert joined.result()["success"]

        @property
        def named(self):
            return {"group_name": self.name}

        def send(self, tensors, dies_after=None, **fields):
            body = listed(tensors) | self.named | fields
            reply = threads.submit(server.http.post, "/update_weights_from_distributed", json=body)
            for tensor in list(tensors.values())[:dies_after]:
                distributed.broadcast(tensor, group=self.group, group_src=0)
            if dies_after:
                self.leave()
            return reply.result()

        def leave(self):
            if self.group:
                distributed.destroy_process_group(self.group)
            self.group = None

    own = Trainer()
    yield own
    server.post("/destroy_weights_update_group", **own.named)
    own.leave()


def assert_version(server, models, version, reply=None):
    reply = reply or server.post("/generate", **BODY)
    assert_matches(models[version][1], PROMPT, as_output(reply))
    assert reply["meta_info"]["weight_version"] == version


def refusal(response, status=400):
    assert (response.status_code, response.json()["success"]) == (status, False), response.text
    return response.json()["message"]


def wait_until_queued(server, requests):
    wait_for(lambda: re.search(rf"num_queue_reqs\S* {requests}(\.0)?\n", server.http.get("/metrics").text))


def test_an_update_from_disk_waits_for_running_requests_unless_told_to_abort_them(server, models, threads):
    update = {"model_path": models["new"][0], "weight_version": "new"}
    with server.streaming("/generate", **ENDLESS | {"rid": "long"}) as events:
        next(events)
        updating = threads.submit(server.post, "/update_weights_from_disk", **update)
        assert {next(events)["meta_info"]["weight_version"] for _ in range(100)} == {"old"} and not updating.done()
        server.http.post("/abort_request", json={"rid": "long"})
        assert updating.result()["success"]
    assert_version(server, models, "new")
    assert server.post("/v1/completions", prompt=PROMPT, max_tokens=1)["metadata"] == {"weight_version": "new"}
    assert server.stream("/v1/completions", prompt=PROMPT, max_tokens=2)[-1]["metadata"] == {"weight_version": "new"}
    with server.streaming("/generate", **ENDLESS) as events:
        server.post("/update_weights_from_disk", **update, abort_all_requests=True)
        assert list(events)[-1]["meta_info"]["finish_reason"]["type"] == "abort"


def test_refusals_leave_the_old_weights_serving(server, models, tiny):
    wrong = {"names": ["model.norm.weight"], "dtypes": ["float32"], "shapes": [[63]]}
    group = {"master_address": "127.0.0.1", "master_port": free_port(), "rank_offset": 0, "world_size": 9}
    for route, body, message in [
        ("/update_weights_from_disk", {"model_path": str(tiny("llama3.1")[0])}, "does not have"),
        ("/update_weights_from_disk", {"model_path": models["new"][0], "load_format": "dummy"}, "load_format"),
        ("/update_weights_from_distributed", wrong, r"[63], not [64]"),
        ("/update_weights_from_distributed", wrong | {"dtypes": ["complex"]}, "dtype complex"),
        ("/update_weights_from_distributed", wrong | {"shapes": [[64]]}, "there is no group"),
        ("/init_weights_update_group", group, "cannot hold the trainer's rank 0"),
        ("/update_weights_from_tensor", {"serialized_named_tensors": ["gAQu"]}, "pickle"),
        ("/pause_generation", {"mode": "later"}, "one of 'abort', 'retract', 'in_place'"),
        ("/release_memory_occupation", {"tags": ["kv"]}, "one of 'weights', 'kv_cache', 'cuda_graph'"),
    ]:
        assert message in refusal(server.http.post(route, json=body))
        assert server.http.post(route, json=body, headers={"x-forwarded-for": "10.0.0.1"}).status_code == 403
    assert_version(server, models, "old")


def test_a_group_may_send_one_tensor_at_a_time_while_requests_wait(server, models, trainer, threads):
    server.post("/begin_weight_update")
    waiting = threads.submit(server.post, "/generate", **BODY)
    for name, tensor in models["new"][1].state_dict().items():
        assert trainer.send({name: tensor}, weight_version="new").status_code == 200
        assert server.http.get("/health").status_code == 200
    assert not waiting.done()
    server.post("/end_weight_update")
    assert_version(server, models, "new", waiting.result())


def test_half_a_matrix_is_never_served(server, models, trainer):
    tensors, name = models["new"][1].state_dict(), "model.layers.0.self_attn.q_proj.weight"
    assert "waiting for model.layers.0.self_attn.k_proj" in trainer.send({name: tensors.pop(name)}).json()["message"]
    assert server.http.get("/health").status_code == server.http.post("/generate", json=BODY).status_code == 503
    trainer.send(tensors, weight_version="new")
    assert_version(server, models, "new")


def test_a_trainer_that_dies_midway_fails_health_until_a_whole_update(server, models, trainer):
    assert "broke off" in refusal(trainer.send(models["new"][1].state_dict(), dies_after=7, weight_version="x"), 500)
    for response in (server.http.get("/health"), server.http.post("/generate", json=BODY)):
        assert response.status_code == 503 and "broke off" in response.text
    assert server.http.get("/get_weight_version").json() == {"weight_version": "old"}
    server.post("/update_weights_from_disk", model_path=models["new"][0], weight_version="new")
    assert server.http.get("/health").status_code == 200
    assert_version(server, models, "new")


@pytest.mark.parametrize(("mode", "retractions"), [("abort", 0), ("retract", 1), ("in_place", 0)])
def test_a_pause_holds_new_requests_and_treats_running_ones_by_its_mode(server, models, threads, mode, retractions):
    with server.streaming("/generate", **ENDLESS) as events:
        next(events)
        assert server.post("/pause_generation", mode=mode)["status"] == "ok"
        waiting = threads.submit(server.post, "/generate", **BODY)
        wait_until_queued(server, 1 + retractions)
        assert server.flush().status_code == (400 if mode == "in_place" else 200)
        server.post("/update_weights_from_disk", model_path=models["new"][0], weight_version="new")
        server.post("/continue_generation")
        infos = (each["meta_info"] for each in events)
        info = next(each for each in infos if each["finish_reason"] or each["weight_version"] == "new")
    assert (info["num_retractions"], bool(info["finish_reason"])) == (retractions, mode == "abort")
    assert_version(server, models, "new", waiting.result())


def test_a_pause_does_not_wait_for_an_update_that_waits_for_requests(server, models, threads):
    with server.streaming("/generate", **ENDLESS) as events:
        begun = threads.submit(server.post, "/begin_weight_update")
        assert all(next(events) for _ in range(100)) and not begun.done()
        server.post("/pause_generation", mode="abort")
        assert list(events)[-1]["meta_info"]["finish_reason"]["type"] == "abort" and begun.result()["success"]
    server.post("/continue_generation")
    assert_version(server, models, "old")
    assert "Paused generation, in the mode abort" in server.log


def test_a_released_server_is_healthy_but_refuses_requests(server, models):
    server.post("/release_memory_occupation")
    assert [server.http.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
    assert "released" in server.http.post("/generate", json=BODY).json()["error"]["message"]
    server.post("/resume_memory_occupation", tags=["weights"])
    server.post("/update_weights_from_disk", model_path=models["new"][0], weight_version="new")
    server.post("/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])
    assert server.http.get("/ready").status_code == 200
    assert_version(server, models, "new")
