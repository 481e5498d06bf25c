"""The host tier in a real server: hits that the metrics attribute to it, and a flush that reaches it."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from core.testing.models import random_prompt
from tests.support.server import Server


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_an_evicted_prefix_is_a_hit_that_the_metrics_credit_to_the_host(tiny, ranks):
    def reply(seed):
        params = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
        body = server.post("/generate", input_ids=random_prompt(81, seed), sampling_params=params)
        return body["output_ids"], body["meta_info"]["cached_tokens"]

    flags = f"--max-total-tokens 96 --enable-hierarchical-cache --hicache-ratio 3 --tp {ranks}"
    with Server(tiny("qwen3")[0], *flags.split()) as running:
        server = running.ready()
        (tokens, _), _ = reply(1), reply(2)
        assert reply(1) == (tokens, 80)
        assert server.http.post("/flush_cache").status_code == 200
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        values = {(each.name, each.labels.get("cache_source")): each.value for own in families for each in own.samples}
        assert values["sglang:cached_tokens_total", "host"] == values["sglang:load_back_tokens_total", None] == 80
        assert values["sglang:cached_tokens_total", "device"] == 0
        assert values["sglang:hicache_host_total_tokens", None] == 288
        assert reply(1) == (tokens, 0)
