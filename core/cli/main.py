import argparse
import json
import sys
from collections.abc import Sequence

from core import __version__
from core.cli.arguments import add_settings, read_settings, reject_unknown
from core.cli.backends import add_backend_commands
from core.errors import CoreError, RefusedError, UsageError
from core.planning.registry import Registry, discover
from core.planning.report import to_json, to_text
from core.planning.verdict import judge

EXIT_FAILED, EXIT_USAGE, EXIT_REFUSED, EXIT_INTERRUPTED = 1, 2, 3, 130


def main(argv: Sequence[str] | None = None) -> int:
    registry = discover()
    arguments, unknown = _parser(registry).parse_known_args(argv)
    unknown += getattr(arguments, "plan_only", [])
    try:
        reject_unknown(unknown, registry)
        status: int = arguments.run(arguments, registry)
    except RefusedError as error:
        print(error, file=sys.stderr)
        return EXIT_REFUSED
    except CoreError as error:
        print(f"core: {error}", file=sys.stderr)
        return EXIT_USAGE if isinstance(error, UsageError) else EXIT_FAILED
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    return status


def _parser(registry: Registry) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="core", description="An LLM inference server.")
    parser.add_argument("--version", action="version", version=f"core {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    serve = commands.add_parser("serve", usage="core serve MODEL [flags]", help="serve a model over HTTP")
    add_settings(serve, registry, to_serve=True)
    serve.set_defaults(run=_serve)

    plan = commands.add_parser("plan", usage="core plan MODEL [flags]", help="say what serve would choose or refuse")
    add_settings(plan, registry, to_serve=False)
    plan.add_argument("--json", action="store_true", help="print the report as JSON")
    plan.set_defaults(run=_plan)

    add_backend_commands(commands.add_parser)
    return parser


def _serve(arguments: argparse.Namespace, registry: Registry) -> int:
    from core.cli.serve import serve  # The web stack takes longer to import than a whole plan.

    serve(read_settings(arguments, registry), registry)
    return 0


def _plan(arguments: argparse.Namespace, registry: Registry) -> int:
    verdict = judge(read_settings(arguments, registry), registry, to_serve=False)
    print(json.dumps(to_json(verdict)) if arguments.json else to_text(verdict))
    return 0 if verdict.plan else EXIT_REFUSED
