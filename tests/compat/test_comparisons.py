"""Each comparison fails on what breaks a program, and passes what does not."""

import argparse
import json
from abc import ABC, abstractmethod
from dataclasses import InitVar, dataclass, make_dataclass
from functools import wraps
from types import SimpleNamespace
from typing import Literal

import pytest

from tests.compat import flags, outlines, python_api, saved_files
from tests.compat.compare import breaks
from tests.compat.support import RELEASES, Finished, read


def python_breaks(old, new):
    released = python_api.describe(old, None, {})
    return "\n".join(breaks(released, python_api.describe(new, released, {})))


def taking(old, new):
    """Makes a function accept an old keyword for a parameter that was renamed."""

    def decorate(function):
        @wraps(function)
        def translating(*arguments, **keywords):
            return function(*arguments, **{new if name == old else name: each for name, each in keywords.items()})

        return translating

    return decorate


def released_function(x, features, top_k=1): ...


@pytest.mark.parametrize(
    ("today", "message"),
    [
        (lambda x, features, top_k=1, added=None, *, more=0: None, ""),
        (lambda x, hidden=None, top_k=1, *, features=None: None, ""),
        (taking("features", "hidden")(lambda x, hidden, top_k=1: None), ""),
        (lambda x, hidden, top_k=1: None, "(features): parameter was removed"),
        (lambda features, x, top_k=1: None, "(x): positional parameter was moved"),
        (lambda x, features, top_k=2: None, "(top_k): parameter default was changed from 1 to 2"),
        (lambda x, features, top_k: None, "(top_k): parameter is now required"),
        (lambda x, features, *, top_k=1: None, "(top_k): parameter kind was changed"),
        (lambda x, features, top_k=1, *, added: None, "(added): parameter was added as required"),
    ],
)
def test_signatures(today, message):
    found = python_breaks(released_function, today)
    assert message in found and bool(found) == bool(message)


def test_keywords_that_were_open_already_hide_no_loss():
    assert not python_breaks(lambda *, graph=None, **traits: None, lambda *, graph=None, **others: None)
    assert "(graph): parameter was removed" in python_breaks(
        lambda *, graph=None, **traits: None, lambda **traits: None
    )
    assert "(**): parameter was removed" in python_breaks(lambda **flags: None, lambda: None)


@dataclass
class Released:
    tokens: int
    guesses: int = 0


@dataclass
class WithProperty:
    tokens: "list[int]"
    drafts: int = 0
    guesses = property(lambda self: self.drafts)


@dataclass
class WithTranslatingConstructor(WithProperty):
    pass


WithTranslatingConstructor.__init__ = taking("guesses", "drafts")(WithTranslatingConstructor.__init__)


@dataclass
class WithIgnoredKeyword:
    tokens: int
    guesses: InitVar[int] = 1


@pytest.mark.parametrize(
    ("today", "message"),
    [
        (make_dataclass("Renamed", [("tokens", str), ("guesses", int, 0), ("added", int, 0)]), ""),
        (WithTranslatingConstructor, ""),
        (WithProperty, "(guesses): parameter was removed"),
        (WithIgnoredKeyword, "default was changed"),
        (make_dataclass("Released", ["tokens", ("added", int, 0), ("guesses", int, 0)]), "was moved"),
        (make_dataclass("Released", ["tokens"]), ".guesses is gone"),
    ],
)
def test_records(today, message):
    found = python_breaks(Released, today)
    assert message in found and bool(found) == bool(message)


def test_abstract_methods_and_attributes_that_a_constructor_sets():
    class Kernel(ABC):
        def __init__(self, need):
            self.need = need

        @abstractmethod
        def run(self): ...

    class Optional(Kernel):
        def warm_up(self): ...

    class Required(Kernel):
        @abstractmethod
        def warm_up(self): ...

    class Private:
        def __init__(self, need):
            self._need = need

        def run(self): ...

    assert not python_breaks(Kernel, Optional)
    assert "has the new abstract method warm_up" in python_breaks(Kernel, Required)
    assert python_breaks(Kernel, Private) == ".need is gone"


def test_constants_literals_and_names():
    assert not python_breaks(frozenset({"sm90"}), frozenset({"sm90", "sm100"}))
    assert "has lost 'sm90'" in python_breaks(frozenset({"sm90"}), frozenset({"sm100"}))
    assert "was 'a', and is 'a b'" in python_breaks(Literal["a"], Literal["a", "b"])
    assert "value was" in python_breaks("paged", "pages")
    released = {"core.api": {"Absent": {}}, "core.absent": {}}
    found = breaks(released, python_api.describe_modules(released, released))
    assert list(found) == ["core.api Absent is gone", "core.absent is gone"]


def test_attribute_paths_and_replies():
    def plan(**matrix):
        return SimpleNamespace(linears=(SimpleNamespace(**matrix),))

    def found(today):
        return list(breaks(released, outlines.of_objects([today], released)))

    released = outlines.of_objects([plan(cut="rows", rows=4)])
    assert found(plan(cut="rows", rows=8, parallel="column")) == []
    assert found(plan(cut="column", size=4)) == [".linears [] .cut holds has lost 'rows'", ".linears [] .rows is gone"]
    replies = (outlines.of_json([{"usage": {key: 1}}]) for key in ("tokens", "count"))
    assert list(breaks(*replies)) == [".usage .tokens is gone"]


@pytest.mark.parametrize(
    ("spellings", "changes", "message"),
    [
        (["--api", "--protocol"], {"choices": ["a", "b", "c"]}, ""),
        (["--protocol"], {}, "--api is gone"),
        (["--api"], {"choices": ["a"]}, "--api choices has lost 'b'"),
        (["--api"], {"default": "b"}, "--api default was"),
        (["--api"], {"nargs": 2}, "--api values was '1', and is '2'"),
        (["--api"], {"required": True}, "required was '', and is '--api'"),
    ],
)
def test_flags(spellings, changes, message):
    def described(spellings, **changes):
        parser = argparse.ArgumentParser()
        parser.add_argument(*spellings, **{"choices": ["a", "b"], "default": "a"} | changes)
        return flags.describe_parser(parser)

    found = "\n".join(breaks(described(["--api"]), described(spellings, **changes)))
    assert message in found and bool(found) == bool(message)


def test_abbreviations():
    def parser(*known):
        return lambda words: Finished(0, str([[each for each in known if each.startswith(w)] for w in words]), "")

    prefixes = flags.abbreviations({"--port": ["--port"], "--pad": ["--pad"]}, foreign=["--pool"])
    assert prefixes == {"--poo": ("--pool",), "--po": ("--port",), "--por": ("--port",), "--pa": ("--pad",)}
    del prefixes["--poo"]
    assert not list(flags.changed_abbreviations(parser("--port", "--pad"), prefixes))
    found = flags.changed_abbreviations(parser("--port", "--pad", "--page"), prefixes)
    assert list(found) == ["--pa no longer means --pad: it has another effect"]


def test_saved_plans(tmp_path):
    saved = read(RELEASES[0], "plans/cpu.json")
    saved["bindings"][0]["backend"] = "other"
    (path := tmp_path / "plan.json").write_text(json.dumps(saved))
    (fault,) = saved_files.replay_faults(RELEASES[0], "cpu", tmp_path, saved=path)
    assert "has other from core-serve" in fault
    path.write_text(json.dumps(saved | {"schema": 0}))
    assert "has schema 0" in saved_files.replay_faults(RELEASES[0], "cpu", tmp_path, saved=path)[0]
