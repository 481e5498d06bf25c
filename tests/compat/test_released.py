"""Whatever a release offered must still work. CONTRIBUTING.md has the rules; these checks are not edited to pass."""

import ast
import hashlib
import json
import re
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import pytest

import core.api
from tests.compat import embedded, flags, http_api, python_api, saved_files, support
from tests.compat.compare import breaks
from tests.compat.support import assert_none, needs_triton, read, write_model


def test_the_snapshots_are_as_the_release_left_them(release):
    saved = dict(line.split()[::-1] for line in (release / "SHA256SUMS").read_text().splitlines())
    assert {name: hashlib.sha256((release / name).read_bytes()).hexdigest() for name in saved} == saved


def test_these_checks_import_only_the_public_interface():
    allowed = ("core", "core.api", "core.testing", "core.cli.main", "tests.compat")
    for path in Path(__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            modules = [each.name for each in node.names] if isinstance(node, ast.Import) else []
            for module in [node.module] if isinstance(node, ast.ImportFrom) else modules:
                is_ours = module.partition(".")[0] in ("core", "tests") or module.startswith("core_")
                assert not is_ours or module in allowed or module.startswith("tests.compat."), (path.name, module)


def test_names_and_signatures(release):
    released = read(release, "python.json")
    if not find_spec("triton"):
        released = {module: each for module, each in released.items() if not module.startswith("core.api.kernels")}
    assert_none(breaks(released, python_api.describe_modules(released, released)))


def test_a_transform_gains_no_field_until_layouts_make_offers(release):
    """A released `KVLayout` would ignore the field, and answer wrongly. Offers let the planner refuse it instead."""
    released = read(release, "python.json")["core.api"]
    if ".offers" not in python_api.describe(core.api.KVLayout, None, {}):
        for name in (name for name in released if name.endswith("Transform")):
            today = python_api.describe(getattr(core.api, name), None, {})["()"]
            added = [each for each, _, _ in today[len(released[name]["()"]) :] if f".{each}" not in released[name]]
            assert not added, f"{name} gained {', '.join(added)}, but KVLayout has no offers"


def test_attribute_paths_of_plans_and_outputs(release, tmp_path):
    released = read(release, "engine.json")
    assert_none(breaks(released, embedded.describe_engines(tmp_path, released)))


def test_flags(release):
    released = read(release, "flags.json")["commands"]
    assert_none(breaks(released, flags.describe_commands([name[len("core ") :] for name in released])))


def spellings(described):
    return {name: facts["same as"] for name, facts in described.items() if name.startswith("--")}


def test_abbreviations_and_sglangs_flags(release, tmp_path):
    released = read(release, "flags.json")
    own = spellings(released["commands"]["core plan"]) | dict.fromkeys(released["unlisted"], released["unlisted"])
    del own["--help"]
    run = partial(support.core, "plan", write_model(tmp_path, "tiny-moe"), "--gpu=h100", "--json")
    prefixes = flags.abbreviations(own, released["foreign"])
    assert_none(islice(flags.changed_abbreviations(lambda words: run(*words), prefixes), 3))
    # Asked about a flag that it lacks, core repeats the word as it was typed. Underscores tell that from its own name.
    typed = ["--" + each[2:].replace("-", "_") for each in [*released["unlisted"], *released["foreign"]]]
    complaints = run(*typed).errors.replace(";", " ").split()
    assert_none(f"{each} is no longer recognised" for each in typed if "_" in each and each in complaints)


def test_abbreviations_under_argparse(release):
    """Given no value where it takes one, and one where it takes none, a flag is named in an error, and nothing runs."""
    for command, described in read(release, "flags.json")["commands"].items():
        if command.endswith(flags.MODEL_COMMANDS):
            continue
        run, today = partial(support.core, *command.split()[1:]), flags.parser_of(command[len("core ") :])
        shortest = {}
        for prefix, (spelling, *_) in flags.abbreviations(spellings(described)).items():
            assert prefix not in flags.describe_parser(today), f"{command} {prefix} meant {spelling}"
            shortest.setdefault(spelling, prefix)  # A flag that made a longer one ambiguous would do so to this too.
        for spelling, prefix in shortest.items():
            errors = run(prefix + ("=x" if described[spelling]["values"] == "0" else "")).errors
            assert re.search(rf"error: argument \S*{spelling}[:/]", errors), f"{command} {prefix}: {errors}"


@pytest.fixture(scope="module")
def served(release, tmp_path_factory):
    return http_api.describe_server(tmp_path_factory.mktemp("server"), list(read(release, "http.json")["routes"]))


@pytest.mark.parametrize("part", ["routes", "metrics", "defaults"])
def test_server(release, served, part):
    assert_none(breaks(read(release, "http.json")[part], served[part]))


def test_saved_plans(release, tmp_path):
    names = read(release, "plans.json")["commands"]
    assert_none(fault for name in names for fault in saved_files.replay_faults(release, name, tmp_path))


def test_the_saved_tuning_table_opens(release, tmp_path):
    arguments = "plan", write_model(tmp_path, "deepseek-fp8"), "--gpu=h200", "--tp=8", "--json"
    done = support.core(*arguments, "--tuning-table", release / "tuning_table.json")
    assert done.status == 0, done.errors or done.output
    assert not [note for note in json.loads(done.output)["notes"] if "--tuning-table" in note]


@needs_triton
def test_kernels_spell_their_tuning_keys_as_saved_tables_do(release):
    released, today = read(release, "tuning_keys.json"), saved_files.describe_tuning_keys()
    assert_none(breaks(released, today))
    for choice in read(release, "tuning_table.json")["choices"]:
        asked = today[choice["backend"]][choice["shape"]]
        assert choice["tokens"] in asked["tokens"] and " ".join(sorted(choice["knobs"])) in asked["knobs"]
