"""`core new-plugin lora` gives a backend that passes `core verify` and serves, and faults in it are found."""

import pytest

from core import Engine
from core.testing import assert_verified
from core.testing.models import assert_matches, greedy, random_prompt
from tests.support.adapters import KINDS, write_adapter
from tests.testing.planted import NARROW, failures

RUN = "        for slot, (start"
CACHED = f'        weights = self.__dict__.setdefault("kept", __import__("copy").deepcopy(weights))\n{RUN}'


def test_the_scaffold_is_verified_and_serves_an_adapter(scaffold, tiny, tmp_path):
    name, (folder, model) = scaffold("lora", *NARROW), tiny("qwen3")
    assert_verified(name, case="")
    oracle = write_adapter(tmp_path / "a", model, **KINDS["all"])
    flags = {"device": "cpu", "skip_tokenizer_init": True, "max_total_tokens": 256}
    engine = Engine(folder, lora_paths={"a": tmp_path / "a"}, lora_backend=name, **flags)
    assert {each.backend for each in engine.plan.bindings if each.kind == "lora"} == {name}
    assert_matches(oracle, random_prompt(21), *engine.generate([random_prompt(21)], greedy(), lora_path="a"))


@pytest.mark.parametrize(
    ("old", "new", "check"),
    [
        ("out[tokens] +=", "out[tokens] =", "one token"),
        ("a.T @ b", "weights.a[slot, 0].T @ b", "one token"),
        ("order[start:stop]", "order[start : stop + 1]", "17 tokens"),
        ('graph="none"', 'graph="device_lengths"', "graph replay"),
        (RUN, CACHED, "adapters swapped in place"),
    ],
)
def test_a_planted_fault_is_found(scaffold, old, new, check):
    failed, _ = failures(scaffold("lora", old, new), case="")
    assert any(claim.startswith(check) for claim in failed), failed
