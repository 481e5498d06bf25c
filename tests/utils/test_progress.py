import os
import subprocess
import sys

from core.utils.progress import progress


def test_a_log_gets_whole_lines(capsys):
    assert list(progress("Counting", iterable=range(1000))) == list(range(1000))
    first, last, nothing = capsys.readouterr().err.split("\n")
    assert first.startswith("Counting: 0%, 0/1000 ") and last.startswith("Counting: 100%, 1000/1000 ") and not nothing


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    list(progress("Counting", iterable=range(3)))
    assert "\rCounting: 100%|" in capsys.readouterr().err


def test_a_quiet_rank_writes_nothing():
    program = "from core.utils.progress import progress; list(progress('Counting', iterable=range(3)))"
    done = subprocess.run([sys.executable, "-c", program], env=os.environ | {"TQDM_DISABLE": "1"}, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
