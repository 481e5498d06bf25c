"""`core verify` passes the torch dispatcher and the scaffold of `core new-plugin dispatch`, and finds faults."""

import pytest

from core.backends.torch.dispatch import TorchDispatcher
from core.errors import ProbeError
from core.testing import assert_verified, verify
from core.testing.models import assert_matches, greedy, random_prompt, ranks
from tests.testing.planted import NARROW, failures


@pytest.mark.parametrize("case", ["", "nodes=2,dtype=bfloat16", pytest.param(None, marks=pytest.mark.slow)])
def test_the_torch_dispatcher_is_verified(case):
    assert_verified("dispatch:torch", case=case)


def test_the_scaffold_is_verified_and_serves(scaffold, tiny):
    name, (folder, oracle) = scaffold("dispatch", *NARROW), tiny("qwen3-moe")
    assert_verified(name, case="")
    plan = ranks.plan_for(folder, tp_size=2, moe_a2a_backend=name)
    assert {each.backend for each in plan.bindings if each.kind == "dispatch"} == {name}
    assert_matches(oracle, random_prompt(21), *ranks.generate(plan, [random_prompt(21)], greedy(3)))


@pytest.mark.parametrize(
    ("old", "new", "check"),
    [
        ("index_add_", "index_copy_", "17 tokens"),
        ("self.global_ids(ids)", "ids.int()", "one token"),
        ("output, routes.received, routes.sent", "output.flip(0), routes.received, routes.sent", "17 tokens"),
        ('graph="none"', 'graph="device_lengths"', "graph replay"),
    ],
)
def test_a_planted_fault_is_found(scaffold, old, new, check):
    failed, _ = failures(scaffold("dispatch", old, new), case="")
    assert any(claim.startswith(check) for claim in failed), failed


def test_a_graph_that_keeps_its_first_routing_is_found(monkeypatch):
    dispatch = TorchDispatcher.dispatch

    def through_the_host(self, x, ids, weights, *, fixed):
        return dispatch(self, x, ids.new_tensor(ids.numpy().tolist()), weights, fixed=fixed)

    monkeypatch.setattr(TorchDispatcher, "dispatch", through_the_host)
    failed, _ = failures("dispatch:torch", case="")
    assert "graph replay, emulated" in failed and "fixed shapes" not in failed


def test_a_backend_that_needs_real_ranks_is_reported_as_not_run(scaffold):
    name = scaffold("dispatch", "local = self.need.local_experts", "local = self.group.process_group")
    ((offer,),) = [report.offers for report in verify(name, case="")]
    assert {claim.status for claim in offer.claims} == {"not run"}


def test_the_probe_stops_a_wrong_dispatcher_on_every_start(scaffold, tiny):
    """Its steps are never cached, and this fault shows only when a rank receives nothing."""
    name = scaffold("dispatch", "routes = dispatched.handle", "routes, _ = dispatched.handle, output[0]")
    plan = ranks.plan_for(tiny("qwen3-moe")[0], tp_size=2, moe_a2a_backend=name)
    with pytest.raises(ProbeError, match=f"{name} failed its probe"):
        ranks.generate(plan, [], greedy())
