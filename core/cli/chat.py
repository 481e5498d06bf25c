"""`core chat`: holds a conversation with an OpenAI-compatible server, in the terminal or through a pipe."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from core.cli.argument_types import amount, positive
from core.cli.arguments import usable_key
from core.errors import CoreError
from core.planning.settings import KEY_VARIABLE
from core.utils.logs import escape_controls

if TYPE_CHECKING:
    from core.bench.conversation import Conversation

_HINT = "/clear starts over, Ctrl-C stops a reply, and /exit or Ctrl-D leaves."


def add_chat_command(add_command: Callable[..., argparse.ArgumentParser]) -> None:
    """Register the `chat` subcommand."""
    parser = add_command("chat", help="talk to a running server from the terminal")
    parser.set_defaults(run=lambda arguments, _: _chat(arguments))
    add = parser.add_argument
    add("url", nargs="?", default="127.0.0.1:30000", metavar="URL", help="the server (default: %(default)s)")
    add("--model", help="the model or adapter to request (default: the first that the server lists)")
    add("--api-key", metavar="KEY", help=f"the server's API key (default: {KEY_VARIABLE})")
    add("--system-prompt", metavar="TEXT", help="start each conversation with this system message")
    add("--quick", "-q", metavar="TEXT", help="send this one message, print the reply and exit")
    add("--temperature", type=float, metavar="T", help="the sampling temperature (default: the server's)")
    add("--max-tokens", type=positive, metavar="N", help="the most tokens in a reply (default: the server's)")
    add("--timeout", type=amount, default=600, metavar="SECONDS", help="fail a request after this long without data")


def _chat(arguments: argparse.Namespace) -> int:
    from core.bench.client import Target  # aiohttp takes longer to import than a whole plan.
    from core.bench.conversation import Conversation

    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # `Conversation` then refuses the line, in any locale.
    key = usable_key(os.environ.get(KEY_VARIABLE) if arguments.api_key is None else arguments.api_key)
    sampling = {name: value for name in ("temperature", "max_tokens") if (value := vars(arguments)[name]) is not None}
    target = Target(arguments.url, arguments.model, key, arguments.timeout)
    conversation = Conversation(target, arguments.system_prompt, sampling)
    if arguments.quick is not None:
        _answer(conversation, arguments.quick)
    elif sys.stdin.isatty():
        _converse(conversation)
    else:
        for message in _messages(sys.stdin, conversation):
            _answer(conversation, message)
    return 0


def _converse(conversation: "Conversation") -> None:
    """Answer what is typed. A turn that fails or is interrupted is left out of the conversation, which goes on."""
    _aside(f"Talking to {conversation.model}. {_HINT}\n")
    for message in _messages(_typed_lines(), conversation):
        try:
            _answer(conversation, message)
        except CoreError as error:
            _aside(f"core: {error}\n")
        except KeyboardInterrupt:
            _aside("(stopped)\n")


def _messages(lines: Iterable[str], conversation: "Conversation") -> Iterator[str]:
    """Yield the lines that are messages, and carry out those that are commands."""
    for line in (each.removeprefix("\N{BYTE ORDER MARK}").strip() for each in lines):
        if line == "/exit":
            return
        if line == "/clear":
            conversation.clear()
        elif line:
            yield line


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  # It gives `input` editing and history.
    try:
        while True:
            yield input("> ")
    except EOFError:
        print()


def _answer(conversation: "Conversation", message: str) -> None:
    """Print a reply as it arrives. Reasoning goes to stderr, so that a pipe gets only the answer."""
    last_shown = None

    def show(text: str, is_reasoning: bool) -> None:
        nonlocal last_shown
        if last_shown == "reasoning" and not is_reasoning:
            _aside("\n")
        last_shown = "reasoning" if is_reasoning else "answer"
        if is_reasoning:
            _aside(text)
        else:
            print(escape_controls(text) if sys.stdout.isatty() else text, end="", flush=True)

    try:
        finish_reason = conversation.say(message, show)
    finally:
        if last_shown:
            print(file=sys.stderr if last_shown == "reasoning" else sys.stdout, flush=True)
    if finish_reason == "length":
        _aside("(cut off by --max-tokens, or by the end of the context)\n")


def _aside(text: str) -> None:
    """Print to stderr, dimmed on a colour terminal."""
    text = escape_controls(text)
    is_dimmed = sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    print(f"\x1b[2m{text}\x1b[0m" if is_dimmed else text, end="", file=sys.stderr, flush=True)
