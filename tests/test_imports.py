"""Rules for imports that import-linter's contracts cannot state."""

import graphlib
import importlib
from pathlib import Path

import pytest

import core

ROOT = Path(__file__).parents[1]
PACKAGES = ["core", *(each.parent.name for each in ROOT.glob("plugins/*/core_*/__init__.py"))]


def test_no_modules_import_each_other_not_even_for_types_or_inside_functions():
    graph = pytest.importorskip("grimp").build_graph(*PACKAGES, cache_dir=None)
    graphlib.TopologicalSorter(
        {each: graph.find_modules_directly_imported_by(each) for each in graph.modules}
    ).prepare()


def test_modules_that_defined_public_classes_in_the_first_release_still_import():
    assert importlib.import_module("core.sampling").SamplingParams is core.SamplingParams
    assert importlib.import_module("core.description").ModelDescription.__struct_fields__
    assert importlib.import_module("core.plan").Plan and importlib.import_module("core.messages").Logprob
