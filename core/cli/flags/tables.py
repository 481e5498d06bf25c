"""`core flags`: how core treats each of SGLang's flags and variables. It prints docs/reference/sglang-flags.md."""

from collections.abc import Iterable, Iterator, Sequence

from core.cli.flags.sglang_flags import GROUPS, SGLANG_ONLY_FLAGS, UNSUPPORTED_VALUES, SGLangOnlyFlag
from core.cli.flags.translation import IGNORED_VARIABLES, SETTING_VARIABLES, flag_for
from core.planning.inputs.plugins.shipped_plugins import SHIPPED_PLUGINS
from core.planning.settings import COMMAND_FLAGS, flag, setting_infos

_INTRODUCTION = """\
# SGLang's flags

`core serve` and `core plan` take the flags of SGLang 0.5 and 1.0. Each has its effect, is refused with a fix, or gets a
note in the report. Any other flag is a usage error, with the nearest spelling. `core flags` prints this page.

A flag can be shortened to any prefix that is not ambiguous, as in `--mem-frac`, and a prefix keeps its meaning when
later releases add flags. A count of tokens can end in `k`, `M` or `G` (powers of 1000) or in `Ki`, `Mi` or `Gi` (powers
of 1024). Below, `*` stands for any text."""


def flag_tables() -> str:
    """Return the Markdown page that lists SGLang's flags and variables by how core treats them."""
    refused = [
        (_names(f for f in SGLANG_ONLY_FLAGS if f.group is g and f.refused), g.reason) for g in GROUPS if g.refused
    ]
    for name, (_, values) in UNSUPPORTED_VALUES.items():
        refused.append(
            (f"`{flag(name)}` with {_code(values.split())}", f"it takes {_code(setting_infos()[name].choices)}")
        )
    noted = [
        (_names(f for f in SGLANG_ONLY_FLAGS if f.group is g and not f.refused), g.reason) for g in GROUPS if g.noted
    ]
    variables = [(f"`{name}`", f"read as `{flag_for(name)}`") for name in SETTING_VARIABLES]
    variables += [(f"`{name}`", f"a note: {reason}") for name, reason in IGNORED_VARIABLES.items()]
    variables.append(("Any other `SGLANG_*` or `SGL_*`", "a note: core is configured by flags alone"))
    variables.append(("`TRTLLM_ENABLE_PDL`, `NCCL_*`, `CUDA_*` and the like", "left to the libraries that read them"))
    sections = [
        _section("With an effect", ["Flag", "Meaning"], _effective()),
        _section("Refused", ["Flags", "Because"], refused),
        _section("Without effect", ["Flags", "Because"], noted),
        _section("Variables", ["Variable", "Becomes"], variables),
    ]
    return "\n\n".join([_INTRODUCTION, *sections])


def _effective() -> Iterator[tuple[str, str]]:
    for name, info in setting_infos().items():
        choices = f" ({_code(info.choices)})" if info.choices else ""
        yield _code([flag(name), *info.help.aliases]), info.help.text + choices
    yield _code(["--cuda-graph-bs", "--cuda-graph-bs-decode"]), "the largest is taken as `--cuda-graph-max-bs`"
    for each in SHIPPED_PLUGINS:
        if each.flags:
            yield _code(map(flag, each.flags)), f"see [{each.distribution}](../../plugins/{each.folder}/README.md)"
    yield from ((f"`{flag(name)}`", each.help) for name, each in COMMAND_FLAGS.items())


def _code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def _names(flags: Iterable[SGLangOnlyFlag]) -> str:
    return ", ".join(f"`--{f.name}`" + (f" (unless {' or '.join(f.neutral)})" if f.neutral else "") for f in flags)


def _section(heading: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]]
    return "\n".join([f"## {heading}", "", *lines])
