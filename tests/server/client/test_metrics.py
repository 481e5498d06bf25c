import logging
from types import SimpleNamespace

from prometheus_client.parser import text_string_to_metric_families

from core.messages import Status
from core.server.client import metrics


def status(dp_rank, **counts):
    return Status(**dict.fromkeys(Status.__struct_fields__, 0) | counts | {"dp_rank": dp_rank})


def test_the_load_is_logged_for_each_interval_with_work_in_it(caplog, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(metrics, "time", clock)
    caplog.set_level(logging.INFO, "core")
    now = 0
    tracked = metrics.Metrics()
    work = {"prompt_tokens": 400, "cached_tokens": 100, "generated_tokens": 50, "decodes": 20, "decoded_tokens": 45}
    for now, dp_rank in [(10, 0), (20, 1), (30, 1)]:  # noqa: B007
        tracked.statuses[dp_rank] = status(dp_rank, used_tokens=100, **work)
        tracked.report(kv_tokens=1000, speculating=True)
    line = "5.0 tokens/s out, 40.0 in; 0 running, 0 queued; KV {}% used; cache hits 25.0%; accept length 2.25"
    assert caplog.messages == [line.format(10.0), line.format(20.0)]
    values = {each.name: each.samples[0].value for each in tracked.families("m", 1000, drafts_per_step=5)}
    assert (values["sglang:spec_accept_rate"], values["sglang:gen_throughput"]) == (0.25, 0)


def test_names_and_labels_are_sglangs():
    """The expected names and labels are those that SGLang 1.0.1 declares."""
    scheduler = """num_running_reqs num_queue_reqs num_used_tokens max_total_num_tokens token_usage cache_hit_rate
        gen_throughput spec_accept_length spec_accept_rate num_retracted_requests_total queue_time_seconds_sum"""
    by_kind = """prompt_tokens_total generation_tokens_total num_requests_total time_to_first_token_seconds_sum
        e2e_request_latency_seconds_sum"""
    text = metrics.exposition(metrics.Metrics().families("m", 1000, drafts_per_step=0)).decode()
    labels = {each.name: each.labels for family in text_string_to_metric_families(text) for each in family.samples}
    for names, own in [
        (scheduler, {"tp_rank": "0", "pp_rank": "0", "moe_ep_rank": "0"}),
        (by_kind, {"is_streaming": "true"}),
        ("cached_tokens_total", {"cache_source": "device"}),
        ("num_aborted_requests_total inter_token_latency_seconds_sum", {}),
    ]:
        for name in names.split():
            assert labels[f"sglang:{name}"] == {"model_name": "m", "engine_type": "unified"} | own
