"""The entry point of the `core` command: dispatches to a subcommand, and turns errors into exit statuses."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence
from pkgutil import resolve_name

from core.cli.arguments import help_parser, read_invocation
from core.cli.backends.commands import add_backend_commands
from core.cli.bench import add_bench_command
from core.cli.chat import add_chat_command
from core.cli.flags.abbreviations import spelt_out
from core.cli.flags.tables import flag_tables
from core.cli.plan import describe_host, plan
from core.errors import CoreError, RefusedError, UsageError
from core.planning.inputs.plugins.registry import Registry, discover
from core.utils import logs
from core.utils.disk import reporting_full_disk
from core.utils.paths import add_scripts_to_path
from core.utils.version import __version__

EXIT_FAILED, EXIT_USAGE, EXIT_REFUSED, EXIT_INTERRUPTED = 1, 2, 3, 130
MODEL_COMMANDS = {
    "serve": "serve a model over HTTP",
    "plan": "show what `core serve` would choose or refuse, without loading weights",
    "tune": "find the fastest kernel tiles for a model on this GPU, and write them to --tuning-table",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `core` command, and return its exit status: 1 for a failure, 2 for a usage error, 3 for a refusal."""
    add_scripts_to_path()
    words, registry = list(sys.argv[1:] if argv is None else argv), discover()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A report may hold characters that the locale cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with reporting_full_disk():
            status = _run(words, registry)
            print(end="", flush=True)  # Unlike `sys.stdout.flush`, this allows for a closed standard output.
    except RefusedError as error:
        _complain(str(error))
        return EXIT_REFUSED
    except CoreError as error:
        _complain(f"core: {error}")
        _flush_or_discard_output()
        return EXIT_USAGE if isinstance(error, UsageError) else EXIT_FAILED
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except BrokenPipeError:  # As after `| head`.
        _flush_or_discard_output()
        return EXIT_FAILED
    return status


def _flush_or_discard_output() -> None:
    """Flush standard output, or drop what it cannot take. Python would fail again when it flushes on the way out."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _run(words: Sequence[str], registry: Registry) -> int:
    if words and words[0] in MODEL_COMMANDS:
        return _run_on_model(words[0], words[1:], registry)
    arguments = command_parser().parse_args(spelt_out(words))
    status: int = arguments.run(arguments, registry)
    return status


def _run_on_model(command: str, words: Sequence[str], registry: Registry) -> int:
    """Run `serve`, `plan` or `tune`, whose arguments `read_invocation` parses.

    argparse cannot match wildcard families of flags or merge several sources, and its errors would repeat an API key.
    """
    if "--help" in words or "-h" in words:
        return _print(help_parser(command, MODEL_COMMANDS[command], registry).format_help().rstrip())
    invocation = read_invocation(words, os.environ, registry, to_serve=command != "plan")
    if command == "plan":
        return 0 if plan(invocation, registry) else EXIT_REFUSED
    # `serve` and `tune` are imported on demand: either takes longer to import than a whole plan takes to make.
    resolve_name(f"core.cli.{command}:{command}")(invocation, registry)
    return 0


def command_parser() -> argparse.ArgumentParser:
    """Build the argparse parser for `core` and for the subcommands that take no model."""
    parser = argparse.ArgumentParser(prog="core", description="An LLM inference server.")
    parser.add_argument("--version", action="version", version=f"core {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in MODEL_COMMANDS.items():
        commands.add_parser(name, help=summary)
    env = commands.add_parser("env", help="describe this host, for `core plan --env-report` on another")
    env.set_defaults(run=lambda _, registry: _print(describe_host(registry)))
    flags = commands.add_parser("flags", help="list how each of SGLang's flags is treated")
    flags.set_defaults(run=lambda *_: _print(flag_tables()))
    add_chat_command(commands.add_parser)
    add_bench_command(commands.add_parser)
    add_backend_commands(commands.add_parser)
    return parser


def _complain(text: str) -> None:
    if logs.current_format() == "json":
        logs.always(text, logging.ERROR)
    else:
        print(text, file=sys.stderr)


def _print(text: str) -> int:
    print(text, flush=True)
    return 0
