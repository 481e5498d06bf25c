import re
import sys
from importlib import import_module
from pathlib import Path

import pytest

from core.bench.workload import Workload


@pytest.fixture
def steps(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return import_module("steps")


def test_time_that_kernels_share_is_charged_once(steps):
    spans = [("norm", 10, 12), ("matrix", 11, 30), ("norm", 13, 31), ("sample", 35, 40)]
    assert steps.charges(steps.Ran(*each) for each in spans) == {"norm": 3, "matrix": 18, "sample": 5, steps.IDLE: 4}


def test_every_step_of_a_workload_is_counted_by_its_kind(steps, tiny, monkeypatch, capsys):
    workload = Workload(requests=6, concurrency=3, input_tokens=(20, 20), output_tokens=(8, 8))
    monkeypatch.setitem(steps.WORKLOADS, "batch", workload)
    flags = "--flags=--device cpu --max-total-tokens 256"
    monkeypatch.setattr(sys, "argv", ["steps.py", str(tiny("qwen3")[0]), flags, "--workloads", "batch"])
    steps.main()
    printed = capsys.readouterr().out
    assert "batch: 48 output tokens" in printed
    counted = dict(re.findall(r"^  up to (.+?)  +(\d+) ", printed, re.MULTILINE))
    assert counted == {"64 prompt tokens": "2", "4 decoding": "14"}
    assert len(re.findall(r"aten::rms_norm +9 ", printed)) == 2  # Four in each of two layers, and the last.
