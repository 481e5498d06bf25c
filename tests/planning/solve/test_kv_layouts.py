"""Tests that a KV layout gets only the kinds of RoPE that it offers."""

import pytest
from msgspec.structs import replace

from core.api import ANY, KVLayout, MultipleOf, Offer
from core.api.models import ModelFamily
from core.models.llama.description import describe
from tests.planning.support import DENSE, attention, attention_offer, plugin

PARTIAL, NONE = {"rope": "partial", "rotary_dim": 32}, {"rope": "none"}


@pytest.fixture
def plan_with(install, model, plan):
    """Plans a model whose attention sites have these fields, beside a top-ranked backend with a layout of its own."""

    def run(site, offers, *flags, backend_offer=None):
        def describe_changed(config, on_disk):
            described = describe(config, on_disk)
            return replace(described, attentions=tuple(replace(each, **site) for each in described.attentions))

        family = ModelFamily(name="acme", architectures=["Acme"], describe=describe_changed)
        layout = KVLayout(name="joined", variants={"gqa"}, bytes_per_token=lambda _: 4096, factory="a:b", offers=offers)
        backend = attention(offers=[attention_offer(kv_layout="joined", **backend_offer or {})])
        install(family=plugin(family), acme=plugin(layout, backend))
        return plan(model(DENSE | {"architectures": ["Acme"]}), "--gpu h100", *flags)

    return run


@pytest.mark.parametrize(
    ("site", "offers", "layout"),
    [
        ({}, [], "joined"),
        ({}, [Offer(rope="none")], "joined"),
        (PARTIAL, [], "paged"),
        (NONE, [], "paged"),
        (PARTIAL, [Offer(rope="partial", rotary_dim=MultipleOf(32))], "joined"),
        (PARTIAL, [Offer(rope="partial", rotary_dim=MultipleOf(64))], "paged"),
        (NONE, [Offer(rope="partial", rotary_dim=ANY)], "paged"),
        (NONE, [Offer(rope=ANY)], "joined"),
        (PARTIAL, [Offer(rope="none")], "joined"),
        (NONE, [Offer(rope="none", check=lambda need: 1 / 0)], "paged"),
    ],
)
def test_a_layout_is_passed_over_for_rope_that_it_does_not_offer(plan_with, site, offers, layout):
    report = plan_with(site, offers)
    assert report.json["kv"]["layout"] == layout
    assert report.backends("attention") == {"acme" if layout == "joined" else "triton"}


def test_a_pinned_backend_is_refused_for_its_layout(plan_with):
    report = plan_with(NONE, [], "--attention-backend acme")
    assert "pins acme, which reads the KV layout joined, which cannot run rope none (it takes full)" in report.refusal
    assert "drop --attention-backend" in report.fixes


def test_a_trait_on_the_wrong_declaration_is_named(plan_with):
    assert (
        "layout joined offers head_dim, but its traits are batch_invariant, index_rope, kv_scaled, rope, rotary_dim"
        in plan_with({}, [Offer(head_dim=8)]).notes
    )
    assert "rope, which belongs in the offers of a KVLayout" in plan_with({}, [], backend_offer={"rope": ANY}).notes


@pytest.mark.parametrize(
    ("site", "cause"),
    [
        ({"rope": "half"}, "is 'half', not 'full' or 'partial' or 'none'"),
        ({"rope": "partial", "rotary_dim": 7}, "its rotary_dim must be even and below its head_dim of 128, not 7"),
        ({"rotary_dim": 64}, "has full rope, so its rotary_dim must be 0, not 64"),
    ],
)
def test_a_site_with_inconsistent_rope_is_refused(plan_with, site, cause):
    assert cause in plan_with(site, []).refusal
