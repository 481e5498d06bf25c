"""Checks the files that the server's frontend loads, so that `core plan` refuses whatever `core serve` would."""

from functools import cache
from pathlib import Path

from core.checkpoint import generation_config
from core.checkpoint.tokenizer_files import check_tokenizer, has_vocabulary, locate_tokenizer
from core.errors import CheckpointError
from core.plan import Source
from core.planning.inputs.model.checkpoint import StoredModel
from core.planning.problems import Edit, Problem
from core.planning.settings import Settings
from core.utils.paths import typed_path

Findings = tuple[tuple[Problem, ...], tuple[str, ...]]
"""The problems that refuse a command, and the notes that accompany its plan."""


class TextFiles:
    """Checks the tokenizer and `generation_config.json` for a command and its variations, reading a tokenizer once."""

    def __init__(self, original: Settings) -> None:
        self._is_for_another_host = bool(original.gpu or original.env_report)
        self._original, self._builds = original, False
        self._tokenizer = cache(self._check_tokenizer)

    def check(self, settings: Settings, target: StoredModel, *, is_refused: bool) -> Findings:
        """Return the problems and notes for these settings. `is_refused` says that they have other problems.

        Building the vocabulary is slow, so it waits until nothing else stands in the way of the original command.
        """
        self._builds |= not is_refused and settings == self._original
        source, problems = target.metadata.source, []
        try:
            generation_config.eos_tokens(source, target.description.config)
        except CheckpointError as error:
            problems.append(Problem(str(error)))
        try:
            if settings.sampling_defaults == "model" and not problems:
                generation_config.sampling_defaults(source)
        except CheckpointError as error:
            problems.append(Problem(str(error), (Edit("sampling_defaults", "openai"),)))
        if settings.skip_tokenizer_init:
            return tuple(problems), ()
        of_tokenizer, notes = self._tokenizer(
            source, settings.tokenizer_path, bool(target.metadata.files), self._builds
        )
        return (*problems, *of_tokenizer), notes

    def _check_tokenizer(self, model: Source, path: str | None, has_weights: bool, build: bool) -> Findings:
        if path and self._is_for_another_host and not typed_path(path).exists():
            return (), ("--tokenizer-path is not a folder on this host, so it was not checked",)
        try:
            folder = Path(locate_tokenizer(model, path).folder)
            is_elsewhere = path and folder != Path(model.folder)
            if not (is_elsewhere or has_weights or has_vocabulary(folder)):
                return (), ("there are no tokenizer files; serving needs them, or else --skip-tokenizer-init",)
            check_tokenizer(folder, build=build)
        except CheckpointError as error:
            edits = *[Edit.drop("tokenizer_path")] * bool(path), Edit("skip_tokenizer_init", True)
            return (Problem(str(error), edits),), ()
        return (), ()
