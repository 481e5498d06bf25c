import json
import os
import re
import runpy
import signal
import socket
import subprocess
import sysconfig
import venv
from contextlib import suppress
from pathlib import Path

import pytest

from core.testing.models import write_checkpoint
from tests.support.published import SMOLLM2

DOCS = Path(__file__).parents[2] / "docs"


def test_the_generated_pages_are_current():
    stale = [
        path.name for path, text in runpy.run_path(DOCS / "generate.py")["pages"]().items() if path.read_text() != text
    ]
    assert not stale, "run `make docs`"


def test_the_source_paths_that_the_manual_cites_exist():
    root = DOCS.parent
    text = "".join(page.read_text() for page in [*root.glob("*.md"), *DOCS.rglob("*.md")])
    cited = set(re.findall(r"(?<![\w/.~-])(?:core|tests|plugins|benchmarks|constraints)/[\w/.*]*[\w/]", text))
    missing = [path for path in cited if not any(root.glob(path.replace("VERSION", "*")))]
    assert cited and not missing


def environment_over_this_one(folder):
    """It sees all that is installed here, and keeps what is installed in it to itself. Pip stays off the network."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "outer.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    for name in ("core", "pip"):
        (folder / "bin" / name).write_text(f'#!/bin/sh\nexec python -m {name} "$@"\n')
        (folder / "bin" / name).chmod(0o755)
    offline = {"PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1", "PIP_NO_BUILD_ISOLATION": "0", "no_proxy": "*"}
    return os.environ | offline | {"PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}


def follow(page, hub_id, folder, tmp_path):
    """Run a tutorial's commands with `folder` in place of its model, and return their output.

    They must print what the page shows, and get a completion from the server.
    """
    guide = (DOCS / "plugin-authors" / page).read_text()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = "".join(re.findall(r"```sh\n(.*?)```", guide, re.DOTALL))
    script = script.replace("30000", str(port)).replace(hub_id, str(folder))
    with (tmp_path / "log").open("w") as log:
        environment = environment_over_this_one(tmp_path / "environment")
        shell = subprocess.Popen(
            ["bash", "-ec", f"{script}wait"],
            cwd=tmp_path,
            env=environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        status = shell.wait(timeout=600)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    output = (tmp_path / "log").read_text()
    assert status == 0, output
    shown = "".join(re.findall(r"```text\n(.*?)```", guide, re.DOTALL))
    assert set(shown.splitlines()) <= set(output.splitlines())
    assert json.loads(re.search(r'\{"id".*\}', output)[0])["usage"]["completion_tokens"] > 0
    return output


def test_the_guides_commands_lead_from_nothing_to_a_served_backend(tiny, tmp_path):
    # This model has a window, so only the mended backend can serve it.
    output = follow("writing-a-plugin.md", SMOLLM2, tiny("mistral")[0], tmp_path)
    results = re.findall(r"^attention:acme: .*(passed|failed)$", output, re.MULTILINE)
    assert results == ["passed", "failed", "passed"] and "\ncaught\n" in output
    planned, served = re.findall(r"target +attention .*", output)
    assert re.search(r"core-serve .*acme", planned) and re.search(r" acme +core-acme", served)


@pytest.mark.slow
def test_the_guides_commands_lead_to_a_served_family(tmp_path):
    write_checkpoint(tmp_path / "model", {"model_type": "exaone4", "sliding_window": 9, "sliding_window_pattern": 2})
    output = follow("adding-a-family.md", "LGAI-EXAONE/EXAONE-4.0-1.2B", tmp_path / "model", tmp_path)
    assert re.findall(r"^family:exaone: .*(passed|failed)$", output, re.MULTILINE) == ["passed", "failed"]


@pytest.mark.slow
def test_the_guides_commands_lead_to_a_served_format(tiny, tmp_path):
    output = follow("adding-a-format.md", SMOLLM2, tiny("mistral")[0], tmp_path)
    assert re.search(r"^format:int8: .*passed$", output, re.MULTILINE) and re.search(r"int8.* torch", output)


@pytest.mark.slow
def test_the_guides_commands_lead_to_a_served_chat_format(tmp_path):
    write_checkpoint(tmp_path / "model", {"model_type": "llama", "max_position_embeddings": 2048})
    output = follow("adding-a-chat-format.md", SMOLLM2, tmp_path / "model", tmp_path)
    assert re.findall(r"^chat:acme: .*(passed|failed)$", output, re.MULTILINE) == ["passed", "failed", "passed"]
    (call,) = json.loads(re.search(r'\{"id".*\}', output)[0])["choices"][0]["message"]["tool_calls"]
    assert call["function"]["name"] == "now" and json.loads(call["function"]["arguments"]) == {}
