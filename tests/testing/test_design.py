"""Which cases `core verify` generates for an offer."""

import pytest

from core.api import ANY, E4M3, Between, MoEBackend, MultipleOf, Offer, OneOf
from core.planning.inputs.machine.host import find_host
from core.planning.inputs.plugins.registry import Installed, discover
from core.planning.settings import Settings
from core.testing.conformance.cases.design import Design
from core.testing.conformance.cases.machine import Machine
from core.testing.conformance.verification import Selection, select
from tests.planning.support import attention, attention_offer


@pytest.fixture(scope="module")
def h200():
    registry = discover()
    return Machine(registry, find_host(Settings(model_path="", gpu="h200"), registry), interprets=False)


def needs(machine, backend):
    return [case.need for case in Design(machine, Installed(backend, "acme"), 1).cases]


def test_every_named_value_of_every_shipped_offer_is_in_a_case_that_the_offer_takes(h200):
    designs = {design: cases for design, cases in select(h200, Selection()).items() if not isinstance(cases, str)}
    missed = set()
    for design, cases in designs.items():
        assert not any(design.offer.objections(case.need) for case in cases)
        assert all(design.parse(case.differences) == case for case in cases)
        named = {name: each.values for name, each in design.offer.traits.items() if isinstance(each, OneOf)}
        assert len(cases) <= max(8, len({getattr(case.need, "weight_format", None) for case in cases}))
        for name in named.keys() - {"device"}:
            missed |= {(name, each) for each in named[name] - {getattr(case.need, name) for case in cases}}
    # No prefill has a tree, and no index key is narrower than its rotary part.
    assert len(designs) > 30 and missed == {("mask", "tree"), ("index_dim", 32)}


def test_both_edges_of_a_bound_are_tried_or_else_the_nearest_that_a_layer_can_have(h200):
    offer = attention_offer(group_size=Between(3, 11), head_dim=MultipleOf(3, up_to=100), page_size=MultipleOf(48))
    tried = needs(h200, attention(offers=[offer]))
    assert {3, 11} <= {each.group_size for each in tried} and 48 in {each.page_size for each in tried}
    assert {6, 96} <= {each.head_dim for each in tried}  # RoPE needs an even head_dim.


def test_each_feature_is_tried_in_each_phase(h200):
    tried = needs(h200, attention(offers=[attention_offer(window=ANY, soft_cap=ANY, mask=ANY)]))
    for has_it in (lambda need: need.window, lambda need: need.soft_cap, lambda need: need.kv_dtype == E4M3):
        assert {each.phase for each in tried if has_it(each)} == {"prefill", "decode", "verify"}
    assert {each.phase for each in tried if each.mask == "tree"} == {"verify"}


def test_each_routing_method_is_tried_where_it_matters_with_and_without_groups(h200):
    sizes = dict.fromkeys(
        ["device", "dtype", "hidden", "intermediate", "top_k", "groups", "kept_groups", "routing"], ANY
    )
    offer = Offer(**sizes, weight_format="unquantized", experts=Between(1, 64))
    tried = needs(h200, MoEBackend(name="acme", priority=0, offers=[offer], factory="nowhere:kernel"))
    revealing = [each for each in tried if 1 < each.top_k < each.experts * each.kept_groups // each.groups]
    assert len({(each.routing, each.kept_groups < each.groups) for each in revealing}) == 6
