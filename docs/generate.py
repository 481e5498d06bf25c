"""Writes the generated pages of reference/: flags, support tables, verified claims and the performance chart."""

import sys
import tomllib
from collections.abc import Iterator, Set
from pathlib import Path

import msgspec

from core.api import CPU, GPUS, OneOf
from core.cli.backends.plugins import listed
from core.cli.flags.tables import flag_tables
from core.plan import KINDS
from core.planning.inputs.plugins.registry import Installed, discover
from core.testing.conformance.reports import Claim, Report
from docs import chart, command_line
from docs.tables import table

DOCS = Path(__file__).parent
REFERENCE = DOCS / "reference"
NOTICE = "<!-- Written by `make docs`. Change what it is made from, not this file. -->"


def pages() -> dict[Path, str]:
    """Returns the text that each generated file should have."""
    texts = {
        "command-line.md": command_line.page(),
        "support.md": _support(),
        "transformers-models.md": _transformers_models(),
        "verified.md": _verified(),
        "performance.svg": chart.draw(chart.read_ratios((REFERENCE / "performance.md").read_text())),
    }
    marked = {REFERENCE / name: "\n".join([NOTICE, "", *lines, ""]) for name, lines in texts.items()}
    return marked | {REFERENCE / "sglang-flags.md": f"{flag_tables()}\n"}  # Exactly what `core flags` prints.


def _support() -> Iterator[str]:
    yield "# What each backend supports\n"
    yield "Each row is one [offer](glossary.md), and `core plugins` prints all of its traits."
    yield "[Choosing backends](../operators/backends.md) explains how core picks among them."
    yield "**An offer is untried on hardware except where its last column says.**"
    yield "[Verified claims](verified.md) has the details."
    files = [DOCS.parent / "pyproject.toml", *DOCS.parent.glob("plugins/*/pyproject.toml")]
    folders = {tomllib.loads(each.read_text())["project"]["name"]: each.parent for each in files}
    registry = discover()
    shipped = [each for each in registry.backends if each.plugin in folders]
    packages = (each.describe.__module__.partition(".")[0] for each in registry.families.values())
    with_families = {package.replace("_", "-") for package in packages}  # Such a plugin may have no backend.
    if (
        missing := folders.keys()
        - {each.plugin for each in shipped}
        - with_families
        - {*registry.transfer_plugins.values()}
    ):
        sys.exit("\n".join([f"not installed, or not loaded: {', '.join(sorted(missing))}", *registry.failures]))
    for kind, spec in KINDS.items():
        yield f"\n## {spec.title}\n"
        ranked = sorted((each for each in shipped if each.kind == kind), key=lambda each: -each.backend.priority)
        rows = (row for each in ranked for row in _offer_rows(each, folders[each.plugin]))
        yield from table(["Backend", "Offer", "Priority", "Runs", "Needs", "Offered on", "Has run on"], rows)


def _offer_rows(installed: Installed, folder: Path) -> Iterator[list[str]]:
    backend = installed.backend
    name = f"`{backend.name}`"
    if folder != DOCS.parent:
        name = f"[{name}](../../plugins/{folder.name}/README.md)"
    for number, offer in enumerate(backend.offers, 1):
        runs = [
            offer.summary,
            *(f"{each} {offer.traits[each]}" for each in ("dtype", "kv_dtype") if each in offer.traits),
        ]
        runs += [] if offer.activation_quant == "none" else [f"activations in {offer.activation_quant}"]
        proven = offer.devices & (backend.has_run_on if offer.has_run_on is None else offer.has_run_on)
        yield [
            name if number == 1 else "",
            str(number),
            str(backend.priority if offer.priority is None else offer.priority),
            "; ".join(runs),
            listed([*backend.requires, *offer.requires]),
            _devices(offer.devices) + ("" if backend.auto_on_gpu else " (a GPU only if pinned)"),
            _devices(proven) or "**Never**",
        ]


def _transformers_models() -> Iterator[str]:
    swept = msgspec.json.decode((DOCS / "verified" / "transformers.json").read_bytes())
    refused = {name: each for name, each in swept["models"].items() if each["refusal"]}
    matching = {name: each for name, each in swept["models"].items() if name not in refused}
    yield "# Models through transformers\n"
    yield "What [the fallback](../operators/fallback.md) does with each causal LM of transformers"
    yield f"{swept['transformers']}, as `python -m tests.support.sweep` found on a CPU."
    yield "Each is a tiny random model, shrunk from its default config."
    yield "A published checkpoint's config may add something that is refused, or lack it: `core plan` decides for each."
    yield "A [native family](../operators/models.md#families) may serve a model that the fallback refuses.\n"
    yield f"## {len(matching)} match transformers\n"
    yield "Their logprobs are within 0.001 in float32, on one rank and on two: packed, chunked, after a prefix hit, and"
    yield "beyond any window. In bfloat16 they stray from float32 at most twice as far as transformers', or by 0.01.\n"
    yield ", ".join(f"`{name}`" for name in matching)
    yield f"\n## {len(refused)} are refused when planning\n"
    rows = ([f"`{name}`", each["architecture"], each["refusal"].replace("|", "/")] for name, each in refused.items())
    yield from table(["`model_type`", "Architecture", "Reason"], rows)


def _verified() -> Iterator[str]:
    yield "# Verified claims\n"
    yield "What `core verify --record docs/verified` found. An offer that is not listed under a device has not been"
    yield "verified there. Values share cases, so a row vouches for each of its values, but not for every combination."
    yield "[Support](support.md) says what each offer is."
    for folder in sorted(DOCS.glob("verified/*/")):
        reports = [msgspec.json.decode(each.read_bytes(), type=Report) for each in sorted(folder.glob("*.json"))]
        libraries = sorted({f"{name} {version}" for each in reports for name, version in each.libraries.items()})
        yield f"\n## {' and '.join(sorted({each.hardware for each in reports}))}\n\nWith {', '.join(libraries)}.\n"
        yield from table(["Backend", "Offer", "Cases passed", "Passed", "Failed or not run"], _claim_rows(reports))


def _claim_rows(reports: list[Report]) -> Iterator[list[str]]:
    for report in reports:
        for offer in (each for each in report.offers if not each.obstacle):
            passed = "; ".join(_claim(each) for each in offer.claims if each.status == "passed")
            rest = "; ".join(
                f"{_claim(each)}: {each.reason or '**failed**'}" for each in offer.claims if each.status != "passed"
            )
            count = f"{offer.passed} of {offer.passed + len(offer.failures)}"
            yield [f"`{report.backend}`", str(offer.number), count, passed, rest]


def _claim(claim: Claim) -> str:
    return f"`{claim.name}` {', '.join(claim.values)}" if claim.values else claim.name


def _devices(devices: Set[str]) -> str:
    gpus = "every GPU" if devices >= GPUS else str(OneOf(frozenset(devices - {CPU})))
    return ", ".join(filter(None, ["CPU" if CPU in devices else "", gpus]))


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
