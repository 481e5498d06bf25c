"""`core tune`, on a plugin whose candidates have fixed costs in place of measured times."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from core import Engine
from core.testing.models import assert_matches, greedy, random_prompt
from core.tuning.workers import Workers

LINEAR = "class Linear(LinearKernel[Prepared]):\n"
WAYS = """
from dataclasses import dataclass

@dataclass
class Way:
    number: int

USED = []

class Linear(LinearKernel[Prepared]):
    def __init__(self, need, context):
        super().__init__(need, context)
        shape = f"{need.rows}x{need.columns}"
        self._ways = [context.choose(shape, tokens, map(Way, range(4))) for tokens in (1, 2)]

    def prepare(self, weights):
        return weights.tensors["weight"], weights.bias

    def run(self, weights, x):
        USED.append(way := (len(x), self._ways[len(x) > 1].number))
        return linear(x, *weights) * (-1 if way[1] == 3 else 1)

class Unused:
"""
# Keyed by token count and candidate. Candidate 3 is the fastest, but wrong. For two tokens, 1 gains too little.
COSTS = {(1, 0): 100, (1, 1): 120, (1, 2): 50, (1, 3): 1, (2, 0): 100, (2, 1): 99, (2, 2): 150, (2, 3): 1}
OTHER_MODELS = {"backend": "quant:other", "shape": "8x8", "tokens": 1, "knobs": {"rows": 8}}


@pytest.fixture
def tuning(scaffold, core, tiny, tmp_path, monkeypatch):
    name, costs = scaffold("quant", LINEAR, WAYS), dict(COSTS)
    flags = f"--device cpu --gemm-backend {name} --tuning-table"

    def used():
        (module,) = [each for each in sys.modules if each.startswith(f"core_{name.replace('-', '_')}.")]
        return sys.modules[module].USED

    def cost(calls, *_):
        calls[0]()
        return costs[used()[-1]]

    def tune(file="table.json", apart=False):
        monkeypatch.setattr("core.cli.tune._jobs", lambda _: 1)
        if not apart:
            monkeypatch.setattr("core.tuning.workers._pool", ThreadPoolExecutor)
        return core("tune", tiny("qwen3")[0], flags, tmp_path / file)

    monkeypatch.setattr("core.tuning.trials.seconds_a_call", cost)
    tune.name, tune.costs, tune.used = name, costs, used
    return tune


def test_the_fastest_right_candidate_is_kept_and_then_serves(tuning, tiny, tmp_path):
    status, output, _ = tuning(apart=True)
    choices = json.loads((tmp_path / "table.json").read_text())["choices"]
    assert status == 0 and {(each["tokens"], each["knobs"]["number"]) for each in choices} == {(1, 2)}
    assert output.count("2.00 x  number=2") == output.count("2 left out") == len(choices) > 1

    folder, model = tiny("qwen3")
    options = {"gemm_backend": tuning.name, "tuning_table": str(tmp_path / "table.json"), "max_total_tokens": 256}
    engine = Engine(folder, device="cpu", skip_tokenizer_init=True, **options)
    tuning.used().clear()
    assert_matches(model, random_prompt(21), *engine.generate([random_prompt(21)], greedy()))
    assert {(tokens > 1, way) for tokens, way in tuning.used()} == {(False, 2), (True, 0)}


class Crowded:
    """A trial that fails a given number of times, as a real one does while other trials hold the GPU's memory."""

    def __init__(self, failures):
        self.failures = failures

    def __len__(self):
        return 2

    def faults(self):
        self.failures -= 1
        if self.failures >= 0:
            raise RuntimeError("out of memory")
        return [None, "wrong"]


def test_a_trial_is_blamed_for_a_crash_only_if_it_crashes_alone(monkeypatch):
    monkeypatch.setattr("core.tuning.workers._pool", ThreadPoolExecutor)
    faults = Workers(4).faults([Crowded(1), Crowded(0), Crowded(99), Crowded(1), Crowded(1)])
    assert faults.pop(2) == ["RuntimeError: out of memory"] * 2 and faults == [[None, "wrong"]] * 4


def test_a_wide_layer_is_not_tried_at_sizes_whose_check_would_fill_the_gpu(tuning, tiny, tmp_path, monkeypatch):
    vocabulary = tiny("qwen3")[1].config.vocab_size
    monkeypatch.setattr("core.tuning.trials._MAX_OUTPUTS", 2 * vocabulary - 1)
    output = tuning()[1]
    assert re.search(rf" {vocabulary}x\d+: 4 candidates over 1 size\n", output) and "over 2 sizes" in output


def test_tuning_again_replaces_its_own_choices_and_keeps_the_others(tuning, tmp_path):
    assert tuning()[0] == 0
    table = json.loads((path := tmp_path / "table.json").read_text())
    path.write_text(json.dumps(table | {"choices": [OTHER_MODELS, *table["choices"]]}, indent=2), "utf-16")
    tuning.costs[1, 2] = 200
    assert tuning()[0] == 0 and json.loads(path.read_text())["choices"] == [OTHER_MODELS]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("my notes", "is not a table"),
        ('{"schema": 1, "ok": true}', "is not a table"),
        ('{"schema": 2}', "from a later core"),
        ('{"schema": 1, "architecture": "sm90", "device": "H200", "choices": []}', "was made on 'H200'"),
    ],
)
def test_a_file_that_tune_cannot_add_to_is_left_alone(tuning, tmp_path, content, cause):
    (tmp_path / "table.json").write_text(content)
    status, _, errors = tuning()
    assert status == 2 and cause in errors and (tmp_path / "table.json").read_text() == content


def test_tune_says_at_once_why_it_cannot_start(tuning, core, tiny, tmp_path):
    assert "cannot write" in tuning("absent/table.json")[2] and not tuning.used()
    assert "name the file" in core("tune", tiny("qwen3")[0])[2]
    alone = f"tune --device cpu --exclude-backend quant:{tuning.name} --tuning-table"
    assert "anything to tune" in core(alone, tmp_path / "t.json", tiny("qwen3")[0])[2]


def test_candidates_that_a_table_cannot_hold_are_refused_before_it_is_written(scaffold, core, tiny, tmp_path):
    name = scaffold("quant", LINEAR, WAYS.replace("range(4)", "['wide', 'narrow']"))
    status, _, errors = core("tune --device cpu --tuning-table t.json --gemm-backend", name, tiny("qwen3")[0])
    assert status == 1 and "lists Way(number='wide'), not a dataclass of integers" in errors
    assert not (tmp_path / "t.json").exists()


def test_another_architectures_table_is_refused_with_a_fix(plan, tiny, tmp_path):
    table = {"schema": 1, "architecture": "sm90", "device": "H200", "choices": [OTHER_MODELS]}
    (path := tmp_path / "table.json").write_text(json.dumps(table))
    report = plan(tiny("qwen3")[0], "--gpu h100 --tuning-table", path)
    assert report.status == 0 and "--tuning-table has no effect" in report.notes
    refusal = plan(tiny("qwen3")[0], "--gpu a100 --tuning-table", path).json
    assert "made on sm90, and this is sm80" in refusal["problems"][0]["message"]
    assert "--tuning-table" not in refusal["fixes"][0]["args"]
