"""From `core tune` to a running engine: two plugins, with fixed costs in place of measured times, share their sites."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import pytest

from core import Engine
from core.backends.storage.paged import PagedCache
from core.testing.models import assert_matches, greedy, random_prompt

STORED = 'graph="device_lengths",', 'packing="stored", graph="device_lengths",'
PREPARE = "return weights.dequantize(weights.tensors).to(self.context.dtype), weights.bias"
KEEPS = PREPARE, 'return weights.tensors["weight"], weights.bias'
RUN = "return linear(x, matrix, bias)"
LOGS = RUN, f"builtins.LINEAR_CALLS.append((__name__, len(x), matrix.data_ptr()))\n        {RUN}"
IMPORTS = "from torch import Tensor", "import builtins\nfrom torch import Tensor"
CALLS = []


@pytest.fixture
def tune(core, tiny, tmp_path, monkeypatch):
    def run(*flags):
        monkeypatch.setattr("core.cli.tune._jobs", lambda _: 1)
        monkeypatch.setattr("core.tuning.workers._pool", ThreadPoolExecutor)
        limits = "--chunked-prefill-size 32 --max-running-requests 2 --context-length 64"
        status, output, errors = core(
            "tune --device cpu", limits, tiny("qwen3")[0], *flags, "--tuning-table", run.table
        )
        assert status == 0, errors
        return output

    run.table = str(tmp_path / "table.json")
    return run


def test_tuned_backends_run_their_own_steps_on_one_copy_of_the_weights(scaffold, tune, tiny, monkeypatch):
    monkeypatch.setattr("builtins.LINEAR_CALLS", CALLS, raising=False)
    small, large = (scaffold("quant", *STORED, *KEEPS, *LOGS, *IMPORTS) for _ in range(2))
    wrong = scaffold("quant", *STORED, *KEEPS, RUN, "return -linear(x, matrix, bias)")

    def cost(calls, *_):
        calls[0]()
        module, tokens, _ = CALLS[-1]
        return 1e-6 * (tokens if small.replace("-", "_") + "." in module else 6)

    monkeypatch.setattr("core.tuning.trials.seconds_a_call", cost)
    output = tune("--exclude-backend quant:torch")
    assert f"quant:{wrong} is left out for AssertionError" in output

    folder, model = tiny("qwen3")
    flags = {"exclude_backend": ("quant:torch", f"quant:{wrong}"), "tuning_table": tune.table, "max_total_tokens": 256}
    engine = Engine(folder, device="cpu", skip_tokenizer_init=True, **flags)
    CALLS.clear()
    prompts = [random_prompt(length) for length in (4, 5)]
    for prompt in prompts:
        assert_matches(model, prompt, *engine.generate([prompt], greedy()))
    used = {name: [each for each in CALLS if name.replace("-", "_") + "." in each[0]] for name in (small, large)}
    assert {tokens for _, tokens, _ in used[small]} == {1, 4} and {tokens for _, tokens, _ in used[large]} == {5}
    assert {address for *_, address in used[large]} < {address for *_, address in used[small]}


def test_attention_backends_are_timed_in_each_phase(scaffold, tune):
    name = scaffold("attention")
    tune()
    table = json.loads(Path(tune.table).read_text())
    timings = [each for each in table["timings"] if each["backend"] == f"attention:{name}"]
    assert {each["site"].split()[3]: list(each["microseconds"]) for each in timings} == {
        "prefill": ["32"],
        "decode": ["1", "2"],
    }


def test_prefill_attention_is_planned_and_run_by_the_backend_of_each_steps_size(scaffold, tune, tiny, monkeypatch):
    monkeypatch.setattr("builtins.PLANNED", planned := [], raising=False)
    lengths = "self._lengths, self._starts ="
    logs = f"builtins.PLANNED.append(int(batch.query_starts[-1]))\n        {lengths}"
    name = scaffold("attention", lengths, logs, *IMPORTS)
    tune()
    table = json.loads(Path(tune.table).read_text())
    for each in table["timings"]:
        is_new = each["backend"] == f"attention:{name}"
        each["microseconds"] = {"8": 1 + is_new, "32": 2 - is_new if "prefill" in each["site"] else 1 + is_new}
    Path(tune.table).write_text(json.dumps(table))

    folder, model = tiny("qwen3")
    with patch.object(PagedCache, "__init__", autospec=True, side_effect=PagedCache.__init__) as made:
        engine = Engine(folder, device="cpu", skip_tokenizer_init=True, tuning_table=tune.table, max_total_tokens=4096)
    whole_caches = [each for each in made.call_args_list if each.args[3] * engine.plan.kv.page_size > 4096]
    assert len(whole_caches) == model.config.num_hidden_layers
    planned.clear()
    for prompt in (random_prompt(length, length) for length in (8, 9, 3, 40)):
        assert_matches(model, prompt, *engine.generate([prompt], greedy()))
    assert planned == [9, 40]


@pytest.mark.parametrize(
    ("prepare", "cause"),
    [
        ('return weights.tensors["weight"].clone(), weights.bias', "reads a copy of the weights"),
        ('return weights.tensors["weight"].neg_().neg(), weights.bias', "prepare changed the stored weight"),
    ],
)
def test_verify_fails_a_false_claim_to_the_stored_packing(scaffold, core, prepare, cause):
    unquantized = "weight_format=ANY", 'weight_format="unquantized"'
    status, output, _ = core("verify", scaffold("quant", *STORED, *unquantized, PREPARE, prepare))
    assert status == 1 and cause in " ".join(output.split())
