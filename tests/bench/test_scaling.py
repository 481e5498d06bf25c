"""The two scaling benchmarks drive the server's insides with no model, so a change there can break them unseen."""

import asyncio
from importlib import import_module
from pathlib import Path

import pytest
from tokenizers.pre_tokenizers import ByteLevel


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return import_module


def test_the_http_benchmark_runs_every_route(benchmark_module):
    http = benchmark_module("http_scaling")
    load = http.Load(prompt=40, stream=120, queued=2)
    with http.tiny_model(2000, sorted(ByteLevel.alphabet())) as model:
        for kind in http.KINDS:
            assert min(asyncio.run(http.run(model, kind, load, traced=True))) > 0


def test_the_engine_benchmark_reports_every_load(benchmark_module, monkeypatch, capsys):
    engine = benchmark_module("engine_scaling")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(engine, "LOADS", {"short": engine.Load(prompt=20, stream=8, queued=2)})
    engine.main()
    name, *figures = capsys.readouterr().out.splitlines()[-1].split()
    assert name == "short"
    assert min(map(float, figures)) > 0
