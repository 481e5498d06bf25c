import pytest

from core.planning.inputs.machine.hardware import GIB
from tests.planning.support import DEEPSEEK, DENSE, FP8, NVFP4, SMALL, attention, plugin

# Qwen3-8B's published count, and the part of it that is in the layers' matrices.
PARAMETERS = 8_190_735_360
IN_MATRICES = 36 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288)
PLAIN_BYTES = 2 * (PARAMETERS - IN_MATRICES)


@pytest.fixture(autouse=True)
def built_in_plugins(install):
    install()


@pytest.mark.parametrize(
    ("config", "exported", "flags", "expected"),
    [
        (DENSE, None, "", 2 * PARAMETERS),
        (DENSE, None, "--dtype float32", 4 * PARAMETERS),
        (DENSE | {"tie_word_embeddings": True}, None, "", 2 * (PARAMETERS - 151936 * 4096)),
        (DENSE | FP8, None, "", PLAIN_BYTES + IN_MATRICES * (1 + 4 / 128**2)),
        (DENSE, None, "--quantization fp8", pytest.approx(PLAIN_BYTES + IN_MATRICES, rel=1e-3)),
        (DENSE, NVFP4, "", pytest.approx(PLAIN_BYTES + IN_MATRICES * (1 / 2 + 1 / 16), rel=3e-3)),
    ],
)
def test_weights_are_counted_in_their_formats(plan, model, config, exported, flags, expected):
    assert plan(model(config, exported), "--gpu h100", flags).json["memory"]["weights"] == expected


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        (DENSE, "", 36 * 2 * 8 * 128 * 2),
        (DENSE, "--kv-cache-dtype fp8_e4m3", 36 * 2 * 8 * 128),
        (DEEPSEEK, "", 6 * (512 + 64) * 2),
    ],
)
def test_the_pool_takes_what_weights_and_the_reserve_leave(plan, model, config, flags, expected):
    report = plan(model(config), "--gpu h200", flags).json
    kv, memory = report["kv"], report["memory"]
    left = memory["total"] - memory["weights"] - memory["reserve"] - kv["tokens"] * expected
    assert kv["bytes_per_token"] == expected and 0 <= left < kv["page_size"] * expected


def test_a_backends_workspace_is_reserved_for_each_instance(install, plan, model):
    reserves = []
    for workspace in (0, GIB):
        install(acme=plugin(attention(workspace_bytes=workspace)))
        reserves.append(plan(model(DENSE), "--gpu h100").json["memory"]["reserve"])
    assert reserves[1] - reserves[0] == 2 * GIB  # Prefill and decode.


def test_a_default_context_that_does_not_fit_shrinks_with_a_note(plan, model):
    roomy, tight = plan(model(DENSE), "--gpu h100"), plan(model(DENSE), "--gpu a10")
    assert roomy.json["context_length"] == 40960 and "the context is" not in roomy.notes
    context, tokens = tight.json["context_length"], tight.json["kv"]["tokens"]
    assert 0.85 * tokens < context < tokens < 40960
    assert f"the context is {context} tokens, not the model's 40960" in tight.notes


def test_a_given_context_that_does_not_fit_is_refused(plan, model):
    longest = plan(model(DENSE), "--gpu a10").json["context_length"]
    report = plan(model(DENSE), "--gpu a10 --context-length 40960")
    assert "a context of 40960 tokens needs 5.6 GiB of KV cache" in report.refusal
    assert report.fixes == ["use --tp-size 2", f"use --context-length {longest}"]


@pytest.mark.parametrize(("context", "status"), [(1024, 0), (1025, 3)])
def test_a_context_may_fill_the_pool_to_its_last_page(plan, model, context, status):
    assert plan(model(DENSE), "--gpu h100 --max-total-tokens 1030 --context-length", context).status == status


def test_mem_fraction_static_bounds_weights_and_pool_together(plan, model):
    report = plan(model(DENSE), "--gpu h100 --mem-fraction-static 0.5").json
    used = report["memory"]["weights"] + report["kv"]["tokens"] * report["kv"]["bytes_per_token"]
    assert 0.499 < used / report["memory"]["total"] <= 0.5
    refused = plan(model(DENSE), "--gpu h100 --mem-fraction-static 0.1")
    assert "weights take 15.3 GiB" in refused.refusal and "allows 8.0 GiB" in refused.refusal
    assert refused.fixes == ["drop --mem-fraction-static", "use --tp-size 2"]


def test_a_pool_that_cannot_be_as_large_as_asked_gets_a_note(plan, model):
    report = plan(model(DENSE), "--gpu h100 --max-total-tokens 9000000")
    assert f"but there is memory for {report.json['kv']['tokens']}" in report.notes


def test_a_pool_smaller_than_a_page_is_refused(plan, model):
    assert "holds no request in pages of 16" in plan(model(DENSE), "--gpu h100 --max-total-tokens 8").refusal


def test_an_unchunked_prefill_reserves_for_a_whole_context(plan, model):
    usual, whole = (plan(model(DENSE), "--gpu h100", flags).json for flags in ("", "--chunked-prefill-size -1"))
    assert whole["chunked_prefill_size"] == 40960 and whole["memory"]["reserve"] > usual["memory"]["reserve"]


def test_a_cpu_pool_is_modest_unless_a_flag_asks_for_more(plan, model, monkeypatch):
    monkeypatch.setattr("core.planning.inputs.machine.host._own_memory", lambda: 64 * GIB)
    folder = model(SMALL | {"max_position_embeddings": 2**24})

    def pool(flags=""):
        return plan(folder, "--device cpu", flags).json["kv"]["tokens"]

    assert pool() == 2 * GIB // (2 * 2 * 2 * 16 * 4)
    assert pool(f"--context-length {2**23}") == pool(f"--max-total-tokens {2**23}") == 2**23
