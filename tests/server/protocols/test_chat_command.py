"""`core chat`, against the scripted model."""

import io

import pytest

from core.cli.main import main
from tests.support.scripted import KEY, last_prompt


@pytest.fixture
def chat(scripted, capsys, monkeypatch):
    def run(*words, typed="", is_terminal=False):
        stdin = io.StringIO(typed)
        stdin.isatty = lambda: is_terminal
        monkeypatch.setattr("sys.stdin", stdin)
        monkeypatch.setenv("CORE_API_KEY", KEY)
        return main(["chat", str(scripted.http.base_url), "--temperature", "0", *words]), *capsys.readouterr()

    return run


def test_a_pipe_gets_the_answer_without_the_reasoning(chat):
    status, out, err = chat("-q", "Weather?", "--max-tokens", "5")
    assert (status, out) == (0, "I will look.\n")
    assert err.startswith("One city at a time.") and "cut off" in err


def test_each_line_continues_the_conversation(chat, scripted):
    typed = "\ufeff/clear\r\nWeather?\r\n\nAgain\n/exit\nUnsent\n"
    status, out, _ = chat("--system-prompt", "Be brief.", "--max-tokens", "5", typed=typed)
    assert (status, out) == (0, "I will look.\n" * 2)
    assert last_prompt(scripted).startswith("<system>Be brief.<user>Weather?<assistant>I will look.<user>Again<")


def test_a_terminal_session_survives_a_refusal_and_can_start_over(chat, scripted):
    typed = f"Patch!\n/clear\n{'x' * 3000}\nWeather?\n/exit\nUnsent\n"
    status, out, err = chat("--max-tokens", "5", typed=typed, is_terminal=True)
    assert status == 0 and "Talking to tiny" in err and "HTTP 400" in err and "I will look." in out
    assert last_prompt(scripted).startswith("<user>Weather?<assistant><cue")


def test_a_wrong_argument_is_named(chat):
    for words, cause in [
        (["--api-key", "wrong"], "HTTP 401: send the API key"),
        (["--model", "x"], "not served here"),
        (["--system-prompt", "caf\udce9"], "convert it to UTF-8"),
        (["--temperature", "nan"], "must be a finite number"),
    ]:
        status, out, err = chat("-q", "Hi", *words)
        assert (status, out) == (1, "") and cause in err
