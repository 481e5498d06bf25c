"""`core verify` passes a sound transfer backend, and finds each fault that is planted in one."""

import pytest

from core.testing import assert_verified
from core.testing.conformance import transfers
from tests.testing.planted import failures

SEND = "connection.sendall(self.buffer.numpy().data[:size])"
RECEIVE = "receive_into(connection, self.buffer.numpy().data[:size])"
LATE = f"__import__('threading').Timer(0.3, lambda: {SEND}).start()"
ENDS_QUIETLY = f"with __import__('contextlib').suppress(ConnectionError):\n            {RECEIVE}"
OWN_ERROR = f"try:\n            {SEND}\n        except OSError:\n            raise RuntimeError('lost') from None"
FIRST_BUFFER = SEND.replace("self.buffer", "globals().setdefault('first', self.buffer)")


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    find = transfers.Machine.find
    monkeypatch.setattr(transfers.Machine, "find", lambda interpret=False, cpu=False: find(interpret, cpu=True))


def test_the_built_in_backend():
    assert_verified("tcp")


@pytest.mark.parametrize(
    ("old", "new", "check", "cause"),
    [
        ("[:size])", "[: size - 1])", "the bytes arrive", "1 of 70,001 bytes are wrong, from offset 70,000"),
        (SEND, LATE, "the bytes arrive", "send returned before they had left"),
        (SEND, FIRST_BUFFER, "4 copies", "wrong"),
        (RECEIVE, ENDS_QUIETLY, "the other end hangs up", "receive must raise OSError when the other end hangs up"),
        (SEND, OWN_ERROR, "the other end hangs up", "it raised RuntimeError('lost')"),
    ],
    ids=["short", "late", "shared buffer", "ends quietly", "own error"],
)
def test_a_planted_fault(one_file_plugin, old, new, check, cause):
    name = one_file_plugin("transport.py", old, new)
    _, first = failures(f"core-{name}")
    assert first.check.startswith(check) and cause in first.message
    assert first.command == f"core verify transfer:{name} --device cpu"


@pytest.mark.slow
def test_a_transport_that_ignores_the_timeout(one_file_plugin, monkeypatch):
    monkeypatch.setattr(transfers, "_PATIENCE_S", 3)
    _, first = failures(one_file_plugin("transport.py", RECEIVE, f"connection.settimeout(None)\n        {RECEIVE}"))
    assert first.message.startswith("receive hangs when the other end is silent")


@pytest.mark.slow
def test_the_command_outlives_a_transport_that_crashes(one_file_plugin, core):
    status, output, _ = core("verify transfer:tcp", one_file_plugin("transport.py", SEND, "__import__('os')._exit(1)"))
    assert status == 1 and "its process ended" in output and "transfer:tcp: 1 case passed" in output


def test_a_backend_whose_library_is_absent_has_not_run(one_file_plugin, core):
    edits = "priority=-1", "priority=-1, requires=[Library('acme-rdma')]", "import Tr", "import Library, Tr"
    status, output, _ = core("verify", one_file_plugin("transport.py", *edits))
    assert status == 1 and "acme-rdma" in output and "nothing ran" in output


@pytest.mark.parametrize(
    ("arguments", "cause"), [("transfer:tpc", "did you mean transfer:tcp?"), ("tcp --offer 2", "has no offers")]
)
def test_a_mistaken_command_says_what_is_wrong(core, arguments, cause):
    status, _, errors = core("verify", arguments)
    assert status == 2 and cause in errors
