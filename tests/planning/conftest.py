import json
from importlib.metadata import entry_points
from itertools import count

import pytest

from core.cli.main import main
from core.planning.inputs.plugins.registry import CORE_DISTRIBUTION, GROUP, collect
from tests.planning.support import Report, words, write_model


@pytest.fixture
def model(tmp_path):
    """`model(config, exported)` is a new folder with a `config.json`, and perhaps an `hf_quant_config.json`."""
    numbers = count()
    return lambda config, exported=None: write_model(tmp_path / f"model{next(numbers)}", config, exported)


@pytest.fixture
def install(monkeypatch):
    """`install(name=plugin)` leaves the built-in plugins and these, in place of whatever is installed."""
    built_in = [(CORE_DISTRIBUTION, each) for each in entry_points(group=GROUP) if each.dist.name == CORE_DISTRIBUTION]
    return lambda **plugins: monkeypatch.setattr(
        "core.cli.main.discover", lambda: collect([*built_in, *plugins.items()])
    )


@pytest.fixture
def core(capsys, monkeypatch):
    """Runs the command, and returns its exit status, its output and its errors."""
    monkeypatch.setattr("core.cli.serve.run_server", lambda *_: pytest.fail("it would serve for ever"))

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main(words(arguments))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def plan(core, capsys):
    """Runs `core plan --json`. Whatever a test is about, each fix that it is offered must be accepted."""

    def run(*arguments):
        status, output, errors = core("plan", *arguments, "--json")
        assert status in (0, 3), errors
        report = Report(status, json.loads(output))
        assert report.json["ok"] == (status == 0)
        for fix in report.json["fixes"]:
            assert main(["plan", *fix["args"]]) == 0, fix
        assert all(each["message"] in report.json["notes"] for each in report.json["warnings"])
        capsys.readouterr()
        return report

    return run
