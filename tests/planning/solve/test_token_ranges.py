"""How timings decide among the backends that fit, and split a site by token count."""

import json

import pytest

from core.api import ANY, Offer, QuantBackend
from tests.planning.support import DENSE, attention, attention_offer, plugin

COUNTS = (1, 16, 256, 4096)
GATE_UP = {"rows": 24576, "columns": 4096}


def linear(name, priority, **fields):
    shapes = dict.fromkeys(["device", "dtype", "weight_format", "rows", "columns"], ANY)
    offer = Offer(**shapes, **{"graph": "device_lengths", "packing": "stored"} | fields)
    return QuantBackend(name=name, priority=priority, offers=[offer], factory="nowhere:kernel")


@pytest.fixture
def timed(plan, model, tmp_path):
    """Plans Qwen3-8B with a table of the given times, by backend, for one shape."""

    def run(times, *flags, site="quant bfloat16 unquantized", sizes=GATE_UP):
        kind = site.split()[0]
        timings = [
            {
                "backend": f"{kind}:{name}",
                "site": site,
                "sizes": sizes,
                "microseconds": dict(zip(COUNTS, own, strict=True)),
            }
            for name, own in times.items()
        ]
        table = {"schema": 1, "architecture": "sm80", "device": "A100", "choices": [], "timings": timings}
        (tmp_path / "table.json").write_text(json.dumps(table))
        return plan(model(DENSE), "--gpu a100 --explain --tuning-table", tmp_path / "table.json", *flags)

    run.table = tmp_path / "table.json"
    return run


def ranges(report):
    """Return the token ranges of each backend that was chosen for the timed site."""
    (site,) = [each for each in report.json["explanation"] if each["timed_at"]]
    return {each["backend"]: each["tokens"] for each in site["candidates"] if not each["lost_because"]}


def lost_because(report, name):
    (site,) = [each for each in report.json["explanation"] if each["timed_at"]]
    return next(each["lost_because"] for each in site["candidates"] if each["backend"] == name)


def test_each_backend_gets_the_token_counts_that_it_wins(timed, install, core, model):
    install(acme=plugin(linear("acme", 10)))
    report = timed({"triton": (10, 20, 200, 2000), "acme": (30, 30, 100, 1000)})
    assert ranges(report) == {"triton": [[1, 16]], "acme": [[17, None]]}
    assert [each["tokens"] for each in report.json["bindings"] if each["backend"] == "acme"] == [[17, None]]
    assert "no effect" not in report.notes

    text = core("plan", model(DENSE), "--gpu a100 --explain --tuning-table", timed.table)[1]
    assert "quant unquantized, from 17 tokens" in text and "is chosen: up to 16 tokens" in text
    assert "timed with columns 4096, rows 24576" in text and "4,096   2,000.0  1,000.0" in text


def test_a_backend_can_win_the_middle(timed, install):
    install(acme=plugin(linear("acme", 10)))
    report = timed({"triton": (10, 20, 200, 2000), "acme": (30, 10, 300, 3000)})
    assert ranges(report) == {"triton": [[1, 1], [17, None]], "acme": [[2, 16]]}


def test_a_gain_within_noise_changes_nothing(timed, install):
    install(acme=plugin(linear("acme", 10)))
    report = timed({"triton": (100, 100, 100, 100), "acme": (98, 98, 98, 98)})
    assert (
        ranges(report) == {"triton": [[1, None]]} and lost_because(report, "acme") == "fits, but was not timed faster"
    )


@pytest.mark.parametrize(("times", "winner"), [((30, 30, 100, 1000), "triton"), ((11, 22, 100, 1000), "acme")])
def test_a_backend_that_repacks_takes_the_whole_site_or_nothing(timed, install, times, winner):
    install(acme=plugin(linear("acme", 10, packing=None)))
    assert ranges(timed({"triton": (10, 20, 200, 2000), "acme": times})) == {winner: [[1, None]]}


def test_a_pin_covers_every_token_count(timed, install):
    install(acme=plugin(linear("acme", 10)))
    report = timed({"triton": (10, 20, 200, 2000), "acme": (30, 30, 100, 1000)}, "--gemm-backend acme")
    assert ranges(report) == {"acme": [[1, None]]} and report.backends("quant") == {"acme"}


def test_old_timings_do_not_outrank_a_new_backend_of_higher_priority(timed, install):
    install(acme=plugin(linear("acme", 10)), new=plugin(linear("new", 1000)))
    assert timed({"triton": (10, 20, 200, 2000), "acme": (30, 30, 100, 1000)}).backends("quant") == {"new"}


def test_timings_never_cost_the_graphs(timed, install):
    install(acme=plugin(linear("acme", 10, graph="none")), new=plugin(linear("new", 10)))
    report = timed({"triton": (10, 20, 200, 2000), "acme": (1, 1, 1, 1)})
    assert report.backends("quant") == {"triton"} and "CUDA graphs" in lost_because(report, "acme")
    assert "core tune" in lost_because(report, "new")


@pytest.mark.parametrize(
    ("site", "sizes", "applies"),
    [
        ("quant bfloat16 unquantized", {"rows": 16384, "columns": 2048}, True),
        ("quant bfloat16 unquantized", {"rows": 256, "columns": 256}, False),
        ("quant bfloat16 fp8_block", GATE_UP, False),
        ("quant float16 unquantized", GATE_UP, False),
    ],
)
def test_timings_apply_to_near_shapes_of_the_same_kind(timed, install, site, sizes, applies):
    install(acme=plugin(linear("acme", 10)))
    report = timed({"triton": (2, 2, 2, 2), "acme": (1, 1, 1, 1)}, site=site, sizes=sizes)
    assert ("acme" in report.backends("quant")) == applies == ("has no effect" not in report.notes)


def test_attention_backends_share_prefill_but_take_decode_whole(timed, install):
    install(acme=plugin(attention(priority=10, offers=[attention_offer(graph="device_lengths")])))
    times, sizes = {"triton": (10, 20, 200, 2000), "acme": (11, 20, 100, 1000)}, {"kv_heads": 8, "group_size": 4}
    site = "attention bfloat16 gqa {} bfloat16 paged 128 chain"
    report = timed(times, site=site.format("prefill"), sizes=sizes)
    assert ranges(report) == {"triton": [[1, 16]], "acme": [[17, None]]}
    assert report.backends("attention", phase="decode") == {"triton"}
    assert ranges(timed(times, site=site.format("decode"), sizes=sizes)) == {"acme": [[1, None]]}


def test_a_time_of_zero_is_refused(timed, core, model):
    timed({"triton": (1, 1, 1, 1)})
    timed.table.write_text(timed.table.read_text().replace('"16": 1', '"16": 0'))
    status, _, errors = core("plan", model(DENSE), "--gpu a100 --tuning-table", timed.table)
    assert status == 2 and "must be positive" in errors
