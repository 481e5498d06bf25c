"""Finds the launch commands in pasted text, whether it is a shell script or describes containers."""

from core.cli.pasted.containers import Container, read_containers
from core.cli.pasted.copying import after_root_prompts, plain_text
from core.cli.pasted.launch import LAUNCHER, Launch
from core.cli.pasted.script import Script
from core.errors import UsageError

_DEFAULT_LAUNCHER = "core serve"


def find_launches(text: str) -> list[Launch]:
    """Return the launch commands in the order in which they would run. Prose that names a launcher is left out."""
    text = plain_text(text)
    try:
        if containers := read_containers(text):
            launches = [launch for each in containers for launch in _in_container(each)]
            # An image's own entrypoint may be the launcher.
            flags_only = [each for each in containers if "".join(each.words[:1]).startswith("--")]
            return launches or [Launch(tuple(each.words), each.environment) for each in flags_only]
        if not LAUNCHER.search(text):
            return _in_script(f"{_DEFAULT_LAUNCHER} {text.lstrip()}") if text.lstrip().startswith("--") else []
        launches = _in_script(text) or _in_script(after_root_prompts(text))
    except RecursionError:
        raise UsageError("--command is too deeply nested to follow; paste the launch line itself") from None
    return [each for each in launches if any(word.startswith("--") for word in each.words)] or launches


def _in_script(text: str) -> list[Launch]:
    script = Script()
    script.read(text, {})
    return script.launches


def _in_container(container: Container) -> list[Launch]:
    script = Script()
    script.command(container.words, {name: (each,) for name, each in container.environment.items()})
    if script.launches:
        # Only the words after a script are in question: those before it are a wrapper's.
        start = next((index for index, word in enumerate(container.words) if LAUNCHER.search(word)), 0)
        flags = [each for each in container.words[start + 1 :] if each.startswith("--") and each != "--"]
        if lost := [each for each in flags if each not in script.launches[0].words and " " in container.words[start]]:
            name = lost[0].partition("=")[0]
            raise UsageError(f"in --command, the launcher would miss {name}, which is passed to the script around it")
    return script.launches
