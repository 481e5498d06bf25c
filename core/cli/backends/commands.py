"""The arguments of `core plugins`, `core new-plugin` and `core verify`, which work on backends and take no model."""

import argparse
from collections.abc import Callable
from pathlib import Path

from core.cli.argument_types import positive
from core.cli.backends.plugins import describe_plugins
from core.plan import KINDS
from core.planning.inputs.plugins.registry import Registry


def add_backend_commands(add_command: Callable[..., argparse.ArgumentParser]) -> None:
    """Register the `plugins`, `new-plugin` and `verify` subcommands."""
    plugins = add_command("plugins", help="list the installed backends and what they offer")
    _add_names(plugins)
    plugins.add_argument(
        "--gpu", metavar="NAME", help="check the backends against this kind of GPU instead of this host"
    )
    plugins.set_defaults(run=_plugins)

    new = add_command("new-plugin", help="write a working plugin to start from")
    new.add_argument("kind", choices=[*KINDS, "family", "format", "chat"])
    new.add_argument("name", metavar="NAME", help="the name of what it declares, and of the folder to write")
    new.set_defaults(run=_new_plugin)

    verify = add_command("verify", help="test backends, model families and chat formats against a reference")
    _add_names(
        verify,
        "a backend's name or KIND:NAME, format:NAME, layout:NAME, family:NAME, chat:NAME, or a plugin's distribution",
    )
    add = verify.add_argument
    add("--offer", type=int, metavar="N", help="only this offer, as `core plugins` numbers them, or this tiny config")
    add("--case", metavar="TRAIT=VALUE,...", help="only the case with these values, and typical ones otherwise")
    add("--device", choices=["auto", "cpu"], default="auto", help="where to run; auto is the GPU, if there is one")
    add("--interpret", action="store_true", help="run a GPU's Triton kernels on the CPU, in Triton's interpreter")
    add("--bench", action="store_true", help="then time each offer beside the other backends that fit")
    add("--jobs", type=positive, metavar="N", help="how many cases run at once (default: one a core, up to 16)")
    add("--time-limit", type=positive, metavar="SECONDS", help="stop after this long, report what has run, and fail")
    add("--record", type=Path, metavar="FOLDER", help="also write each report as FOLDER/DEVICE/KIND-NAME.json")
    add("--chat-template", metavar="FILE", help="check a chat format against this Jinja file, not its own template")
    verify.set_defaults(run=_verify)


def _add_names(parser: argparse.ArgumentParser, what: str = "a backend's name, or KIND:NAME") -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{what} (default: all)")


def _plugins(arguments: argparse.Namespace, registry: Registry) -> int:
    print(describe_plugins(registry, arguments.names, arguments.gpu))
    return 0


def _new_plugin(arguments: argparse.Namespace, registry: Registry) -> int:
    from core.cli.backends.new_plugin import write_plugin

    print(write_plugin(arguments.kind, arguments.name, registry))
    return 0


def _verify(arguments: argparse.Namespace, registry: Registry) -> int:
    from core.cli.backends.verify import verify  # Imported late, because it imports torch.

    return verify(arguments)
