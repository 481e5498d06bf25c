"""Planning a model that has recurrent layers: negotiation, pins, speculation, sharding and saved plans."""

import json

import pytest
from msgspec.structs import replace

from core.api import ANY, Offer, RecurrentBackend, hookimpl
from core.api.models import ModelFamily, RecurrentSite, Sites
from core.planning.inputs.plugins.registry import discover
from tests.planning.support import DENSE, FP8, plugin

HYBRID = DENSE | {"architectures": ["AcmeForCausalLM"], "num_hidden_layers": 4}
H100, NGRAM = "--gpu h100", "--speculative-algorithm NGRAM"


def describe(config, on_disk):
    """Describe Llama with Gated DeltaNet in its first layer and Mamba-2 in its second."""
    llama, sites = discover().families["llama"].describe(config, on_disk), Sites(config)
    for layer, (variant, key_heads) in enumerate([("gated_delta", 16), ("mamba2", 8)]):
        sizes = {"heads": 32, "key_heads": key_heads, "key_dim": 128, "value_dim": 128}
        site = RecurrentSite(name=f"model.layers.{layer}.mixer", layer=layer, variant=variant, norm_eps=1e-5, **sizes)
        sites.recurrent(site)
        sections = {"in_proj": (*site.conv_sections, 32)}
        parts = {"in_proj": sum(sections["in_proj"])}
        sites.linear(layer, f"{site.name}.input", parts, sites.hidden, parallel="column", sections=sections)
    own = sites.collected(llama.factory, llama.max_context)
    return replace(
        llama,
        recurrents=own.recurrents,
        attentions=llama.attentions[2:],
        linears=llama.linears + own.linears,
        tensors=llama.tensors | own.tensors,
    )


def backend(name, priority, **traits):
    sizes = ["device", "dtype", "variant", "phase", "key_heads", "group_size", "key_dim", "value_dim", "draft_tokens"]
    offer = Offer(**{"graph": "device_lengths", **dict.fromkeys(sizes, ANY), **traits})
    return RecurrentBackend(name=name, priority=priority, offers=[offer], factory="nowhere:kernel")


@pytest.fixture
def hybrid(install, model):
    """Install the family, a backend for everything and one for decode alone, and return a folder with the model."""
    acme = plugin(ModelFamily(name="acme", architectures=HYBRID["architectures"], describe=describe))
    acme.core_recurrent_backends = hookimpl(lambda: [backend("whole", 900), backend("steps", 901, phase="decode")])
    install(acme=acme)
    return model(HYBRID)


def chosen(report, layer):
    assert report.status == 0, report.json["problems"]
    own = [each for each in report.json["bindings"] if each["kind"] == "recurrent" and layer in each["layers"]]
    return {each["phase"]: each["backend"] for each in own}


def test_each_phase_gets_its_best_backend_and_explain_says_why(plan, core, hybrid):
    assert chosen(plan(hybrid, H100), 0) == {"prefill": "whole", "decode": "steps"}
    assert chosen(plan(hybrid, H100, NGRAM), 1) == {"prefill": "whole", "verify": "whole"}
    output = " ".join(core("plan", hybrid, H100, "--explain")[1].split())
    assert "recurrent (prefill)" in output and "cannot run phase prefill (it takes decode)" in output
    assert "recurrent" in core("plan", hybrid, "--gpu all")[1].splitlines()[2].split()


@pytest.mark.parametrize(
    ("flags", "gated_delta", "mamba"),
    [
        ("--linear-attn-backend torch", "torch torch", "whole steps"),
        ("--linear-attn-backend whole --linear-attn-prefill-backend torch", "torch whole", "whole steps"),
        ("--linear-attn-decode-backend whole", "whole whole", "whole steps"),
        (f"--linear-attn-decode-backend torch {NGRAM}", "whole torch", "whole whole"),
        (
            f"--linear-attn-decode-backend steps --linear-attn-verify-backend torch {NGRAM}",
            "whole torch",
            "whole whole",
        ),
        ("--mamba-backend torch", "whole steps", "torch torch"),
    ],
)
def test_a_pin_covers_its_own_variant_and_phases(plan, hybrid, flags, gated_delta, mamba):
    report = plan(hybrid, H100, flags)
    assert [" ".join(chosen(report, layer).values()) for layer in (0, 1)] == [gated_delta, mamba]


def test_a_pin_that_does_not_fit_is_refused_but_the_mamba_pin_leaves_other_phases_to_auto(plan, hybrid):
    assert "layer 0, recurrent (prefill): --linear-attn-backend pins steps" in (
        plan(hybrid, H100, "--linear-attn-backend steps").refusal.replace("layers", "layer")
    )
    assert "--mamba-backend steps leaves prefill to auto" in plan(hybrid, H100, "--mamba-backend steps").notes
    assert "cannot run phase" in plan(hybrid, H100, "--mamba-backend steps", NGRAM).refusal


def test_the_flags_are_only_noted_on_a_model_without_recurrent_layers(plan, model):
    notes = plan(model(DENSE), H100, "--linear-attn-backend flashinfer --mamba-ssm-dtype bfloat16").notes
    assert "--linear-attn-backend flashinfer matches no layer" in notes and "--mamba-ssm-dtype has no effect" in notes


def test_a_backend_that_omits_the_state_dtype_is_not_given_a_16_bit_state(plan, hybrid):
    report = plan(hybrid, H100, "--mamba-ssm-dtype bfloat16 --mamba-backend whole")
    assert "cannot run state dtype bfloat16 (it takes float32)" in report.refusal and report.fixes


def test_a_kernel_that_reads_the_host_costs_only_the_decode_graphs(plan, hybrid):
    assert "cannot capture recurrent:torch; prefill keeps" in plan(hybrid, H100, "--mamba-backend torch").notes


def test_a_tree_of_draft_tokens_is_refused(plan, hybrid):
    report = plan(hybrid, H100, NGRAM, "--speculative-eagle-topk 2")
    assert "recurrent (verify)" in report.refusal and "mask tree" in report.refusal and report.fixes


def test_key_heads_must_divide_among_the_ranks_of_a_dp_attention_group(plan, hybrid):
    refusal = plan(hybrid, H100, "--tp 16 --nnodes 2").refusal
    assert "8 Mamba groups do not divide among 16 ranks" in refusal and "in_proj" not in refusal
    assert plan(hybrid, H100, "--tp 16 --nnodes 2 --dp 2 --enable-dp-attention").status == 0


def test_a_section_may_not_cut_a_scale_block(plan, hybrid, model):
    assert plan(model(HYBRID | FP8), H100).status == 0
    assert "the 32 output features of model.layers.0.mixer.in_proj" in plan(model(HYBRID | FP8), H100, "--tp 2").refusal


def test_expect_holds_a_recurrent_backend_unless_the_saved_plan_predates_the_kind(plan, hybrid, tmp_path):
    saved, record = tmp_path / "plan.json", plan(hybrid, H100, "--exclude-backend recurrent:steps").json
    saved.write_text(json.dumps(record))
    report = plan(hybrid, H100, "--expect", saved)
    assert "recurrent (decode)" in report.refusal and "recurrent:steps" in report.fixes[0]
    saved.write_text(json.dumps(record | {"bindings": [b for b in record["bindings"] if b["kind"] != "recurrent"]}))
    assert plan(hybrid, H100, "--expect", saved).status == 0


def slot_bytes(draft_tokens=1, ssm_bytes=4):
    """Return the size of a state in both layers: the matrices, the convolutions' inputs and the draft tokens' gates."""
    channels = (2 * 16 + 32) * 128 + (2 * 8 + 32) * 128
    return 2 * 32 * 128 * 128 * ssm_bytes + (3 + draft_tokens) * channels * 2 + 2 * draft_tokens * 2 * 32 * 4


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", slot_bytes()),
        (f"{NGRAM} --speculative-num-steps 3", slot_bytes(draft_tokens=4)),
        ("--mamba-ssm-dtype bfloat16 --mamba-backend torch --linear-attn-backend torch", slot_bytes(ssm_bytes=2)),
        ("--tp-size 2", slot_bytes() // 2),
    ],
)
def test_the_state_takes_its_memory_from_the_kv_pool(plan, hybrid, flags, expected):
    few, many = (plan(hybrid, H100, flags, f"--max-mamba-cache-size {slots}").json for slots in (1000, 5000))
    assert few["kv"]["state"]["bytes_per_slot"] == expected and few["memory"]["state"] == 1001 * expected
    assert few["memory"]["kv"] - many["memory"]["kv"] == pytest.approx(4000 * expected, rel=1e-3)
    used = sum(many["memory"][each] for each in ("weights", "kv", "state", "reserve"))
    assert 0.999 * many["memory"]["total"] < used <= many["memory"]["total"]


@pytest.mark.parametrize("flags", ["", "--mem-fraction-static 0.5"])
def test_the_memory_ratio_divides_what_is_left_between_state_and_kv(plan, hybrid, flags):
    memory = plan(hybrid, H100, flags, "--mamba-full-memory-ratio 0.2").json["memory"]
    assert memory["state"] / memory["kv"] == pytest.approx(0.2, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "requests"),
    [("", 20), ("--max-running-requests 64", 29), ("--max-running-requests 8", 8), ("--disable-radix-cache", 30)],
)
def test_the_slots_limit_the_running_requests_and_the_plan_says_so(plan, core, hybrid, flags, requests):
    report = plan(hybrid, H100, "--max-mamba-cache-size 30", flags)
    assert report.json["max_running_requests"] == report.json["full_length_requests"] == requests
    assert (f"limit the running requests to {requests}," in report.notes) == (requests != 8)
    assert f"for up to {requests} requests" in core("plan", hybrid, H100, "--max-mamba-cache-size 30", flags)[1]


def test_too_many_slots_are_refused_with_a_fix(plan, hybrid):
    report = plan(hybrid, H100, "--max-mamba-cache-size 100000")
    assert "recurrent state" in report.refusal and report.fixes


def test_each_mamba_flag_has_its_effect_or_a_note(plan, model, hybrid):
    flags = "--mamba-track-interval 100 --max-mamba-cache-size 999 --mamba-full-memory-ratio .5"
    report = plan(hybrid, H100, flags, "--mamba-radix-cache-strategy extra_buffer --mamba-max-states-per-path 2")
    assert report.json["kv"]["state"]["track_interval"] == 128 and "rounded up to 128" in report.notes
    for name in ("full-memory-ratio", "radix-cache-strategy", "max-states-per-path"):
        assert f"--mamba-{name}" in report.notes
    assert plan(model(DENSE), H100, flags).notes.count("has no effect on a model without recurrent layers") == 3
