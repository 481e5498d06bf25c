"""The entry point of planning: reads the checkpoint's metadata and the host, makes a plan, and looks for fixes."""

import json
import os
from dataclasses import replace
from functools import cache
from typing import Any

from core.checkpoint.adapter import StoredAdapter, read_adapter
from core.checkpoint.metadata import Metadata, read_metadata
from core.errors import CheckpointError, UsageError
from core.plan import Plan
from core.planning.explain.changes import Change, causes_among, changes_since
from core.planning.explain.fixes import Fix, find_fixes
from core.planning.explain.record import read_saved, record_of
from core.planning.explain.remedies import PlanWarning, with_remedies
from core.planning.explain.result import CommandExtras, PlanningResult
from core.planning.inputs.machine.host import Host, find_host
from core.planning.inputs.model.checkpoint import StoredModel, read_draft, read_model
from core.planning.inputs.model.overrides import pixel_limits
from core.planning.inputs.model.text_files import TextFiles
from core.planning.inputs.plugins.flag_validation import flag_notes, flag_problems, without_refused_options
from core.planning.inputs.plugins.registry import Registry
from core.planning.inputs.tuning import read_table
from core.planning.problems import Edit, Problem
from core.planning.settings import KEY_VARIABLES, Settings
from core.planning.solve.backends.matching import Matcher
from core.planning.solve.backends.selections import BackendSelection, explain_selections
from core.planning.solve.features.pairing import peer_problems
from core.planning.solve.features.speculation import may_take_a_draft
from core.planning.solve.make_plan import Outcome, make_plan
from core.planning.solve.shard_cache import ShardCache


def run_planner(
    settings: Settings,
    registry: Registry,
    *,
    to_serve: bool,
    extras: CommandExtras | None = None,
    remedies: bool = False,
) -> PlanningResult:
    """Plan one command, and search for fixes if it is refused.

    With `to_serve`, the checkpoint must have weight files, unless the load format is `dummy`. Without it, a folder that
    has only a config can be planned, and the tokenizer's files are checked, since nothing is going to load them.
    With `remedies`, each warning comes with the flags that would avoid it, which takes a few more plans.
    """
    planner = Planner(settings, registry, to_serve=to_serve, extras=extras, checks_text=not to_serve)
    return planner.plan(settings, remedies=remedies)


def _is_same_place(first: str, second: str) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)


class Planner:
    """Plans a command and variations of it, such as candidate fixes, reading each file only once."""

    def __init__(
        self,
        original: Settings,
        registry: Registry,
        *,
        to_serve: bool,
        extras: CommandExtras | None,
        counts_gpus: bool = True,
        checks_text: bool = False,
    ) -> None:
        """Prepare to plan variations of `original`, from which the target's path and the files to read are taken.

        If `counts_gpus` is false, the host is assumed to have as many GPUs like its first as the flags ask for. If
        `checks_text` is set, the tokenizer and `generation_config.json` are checked too.
        """
        self._counts_gpus = counts_gpus
        self._original = original
        self._registry = registry
        self._to_serve = to_serve
        self._extras = extras or CommandExtras()
        self._expected = read_saved(original.expect, "--expect") if original.expect is not None else None
        if self._expected and not self._expected.ok:
            raise UsageError(f"--expect {original.expect} is a refusal, which has no stack to expect")
        self._table = read_table(original.tuning_table) if original.tuning_table is not None else None
        self._hosts: dict[tuple[str | None, int], Host] = {}
        self._matchers: dict[tuple[object, ...], Matcher] = {}
        self._shard_cache = ShardCache()
        self._metadata = cache(self._read_metadata)
        self._target = cache(self._read_target)
        self._draft = cache(self._read_draft)
        self._adapter = cache(self._read_adapter)
        self._text_files = TextFiles(original) if checks_text else None

    def plan(self, settings: Settings, *, with_fixes: bool = True, remedies: bool = False) -> PlanningResult:
        """Plan these settings, and return the full result: the JSON record, the notes and, if refused, the fixes."""
        outcome, extras = self.outcome(settings), self._extras
        problems = tuple(sorted((*extras.problems, *outcome.problems), key=lambda each: not each.comes_first))
        needed = [edit for problem in extras.problems for edit in problem.edits]
        fixes = []
        if problems and with_fixes:
            fixes = find_fixes(settings, needed, outcome.problems, lambda edited: self.outcome(edited).problems)
            fixes = list(map(self._with_warnings, fixes))
        variables = " and ".join(KEY_VARIABLES[name] for name in extras.keys)
        keyless = f"fixes take the API key from {variables}, and their JSON leaves it out"
        plan = None if problems else outcome.plan
        short = outcome.shortfalls if plan else ()
        warnings = [
            with_remedies(it, short, settings, self.outcome) if remedies else PlanWarning(it.subject, it.message)
            for it in short
        ]
        return PlanningResult(
            settings=settings,
            extras=extras,
            device=self._host(settings).device,
            plan=plan,
            record=self._record(settings, plan, outcome) if plan else {},
            selections=self._selections(settings, outcome),
            problems=problems,
            fixes=tuple(fixes),
            notes=(
                *extras.notes,
                *[keyless] * bool(fixes and extras.keys),
                *flag_notes(settings, self._registry),
                *outcome.notes,
                *(each.message for each in outcome.shortfalls),
            ),
            stored=outcome.stored,
            warnings=tuple(warnings),
        )

    def outcome(self, settings: Settings) -> Outcome:
        """Return just the plan or the problems for these settings. The search for fixes calls this for each attempt."""
        outcome, changes = self._nearest_to_expected(settings)
        problems = [*flag_problems(settings, self._registry), *outcome.problems]
        problems += [each.as_problem(str(settings.expect)) for each in causes_among(changes)]
        notes = [f"since --expect {settings.expect}, {each}" for each in changes if not each.of_stack]
        if peer := self._extras.peer:
            problems += peer_problems(settings, outcome.plan, peer)
            notes += (
                [] if problems else [f"this worker and the {peer.settings.disaggregation_mode} worker of --peer match"]
            )
        return replace(outcome, problems=tuple(problems), notes=(*outcome.notes, *notes))

    def stored(self, settings: Settings) -> StoredModel | None:
        """Return the target as its checkpoint stores it, or None if that cannot be read."""
        target = self._target(json.dumps(settings.json_model_override_args))
        return None if isinstance(target, str) else target

    def _with_warnings(self, fix: Fix) -> Fix:
        return replace(fix, warnings=tuple(each.message for each in self.outcome(fix.settings).shortfalls))

    def _nearest_to_expected(self, settings: Settings) -> tuple[Outcome, list[Change]]:
        """Plan, and compare with `--expect`. A stack that priorities alone chose still holds once core has timings."""
        accepted = without_refused_options(settings, self._registry)
        changes = self._changes_from_expected(settings, outcome := self._negotiated(accepted))
        if causes_among(changes):
            untimed = self._negotiated(accepted, with_built_in_timings=False)
            fewer = self._changes_from_expected(settings, untimed)
            if untimed.plan and len(causes_among(fewer)) < len(causes_among(changes)):
                note = f"--expect {settings.expect} keeps backends that were timed slower; a new plan may be faster"
                return replace(untimed, notes=(*untimed.notes, note)), fewer
        return outcome, changes

    def _negotiated(self, settings: Settings, with_built_in_timings: bool = True) -> Outcome:
        """Read the target and the draft and call `make_plan`. A checkpoint that cannot be read becomes a problem."""
        matcher, overrides = self._matcher(settings), json.dumps(settings.json_model_override_args)
        target = self._target(overrides)
        # Reading the model again for every value of --quantization is worthwhile only if there is a choice to make.
        preferred = settings.quantization if not isinstance(target, str) and target.format_conflicts else None
        if isinstance(target := self._target(overrides, preferred) if preferred else target, str):
            undo = (Edit.drop("json_model_override_args"),) if not isinstance(self._target("{}"), str) else ()
            blame = "with --json-model-override-args, " if undo else ""
            return Outcome(None, (Problem(blame + target, undo, comes_first=True),), self._registry.failures)
        path = settings.speculative_draft_model_path
        own = path if path and not _is_same_place(path, settings.model_path) else None
        draft = self._draft(target, own) if may_take_a_draft(settings, self._registry) else None
        if isinstance(draft, str):
            give_up = Edit.drop("speculative_algorithm")
            problems = self._negotiated(give_up.applied_to(settings)).problems
            edits = Edit.drop("speculative_draft_model_path"), give_up  # The target may have an MTP layer.
            return Outcome(None, (*problems, Problem(f"the draft: {draft}", edits)), self._registry.failures)
        table, text = self._table if settings.tuning_table else None, self._text_files
        outcome = make_plan(
            settings, target, draft, table, matcher, self._shard_cache, self._adapter, with_built_in_timings
        )
        problems, notes = text.check(settings, target, is_refused=bool(outcome.problems)) if text else ((), ())
        notes = () if outcome.problems else notes  # A refusal reads the same from `core plan` and `core serve`.
        return replace(outcome, problems=(*outcome.problems, *problems), notes=(*outcome.notes, *notes))

    def _changes_from_expected(self, settings: Settings, outcome: Outcome) -> list[Change]:
        if not (self._expected and settings.expect and outcome.plan):
            return []
        return changes_since(self._expected, {"ok": True} | self._record(settings, outcome.plan, outcome))

    def _record(self, settings: Settings, plan: Plan, outcome: Outcome) -> dict[str, Any]:
        chosen = {binding.id for binding in plan.bindings}
        flags = [own for each in self._registry.backends if each.id in chosen for own in each.backend.flags]
        options = {each.name: plan.options[each.name] for each in flags if plan.options[each.name] != each.default}
        return record_of(plan, self._host(settings).device, self._selections(settings, outcome), options)

    def _selections(self, settings: Settings, outcome: Outcome) -> tuple[BackendSelection, ...]:
        negotiated = without_refused_options(settings, self._registry)
        return tuple(explain_selections(outcome.groups, negotiated, self._matcher(settings), outcome.timings))

    def _matcher(self, settings: Settings) -> Matcher:
        if (key := (settings.gpu, settings.base_gpu_id, settings.assume)) not in self._matchers:
            self._matchers[key] = Matcher(self._registry, self._host(settings).assuming(settings.assume))
        return self._matchers[key]

    def _host(self, settings: Settings) -> Host:
        if (key := (settings.gpu, settings.base_gpu_id)) not in self._hosts:
            visible = self._extras.variables.get("CUDA_VISIBLE_DEVICES")
            host = find_host(settings, self._registry, visible)
            self._hosts[key] = host if self._counts_gpus else replace(host, gpus=())
        return self._hosts[key]

    # The readers below return an error's message instead of raising it, so that failures are cached too.

    def _read_metadata(self, path: str, is_draft: bool, weights: bool = True) -> Metadata | str:
        settings, loads = self._original, weights and self._original.load_format != "dummy"
        revision = None if is_draft else settings.revision
        try:
            found = read_metadata(
                path, revision=revision, cache_dir=settings.download_dir, weights=loads, is_draft=is_draft
            )
        except CheckpointError as error:
            return str(error)
        if self._to_serve and loads and not found.headers:
            return f"{path} has no safetensors weights; --load-format dummy serves random ones"
        return found

    def _read_target(self, overrides: str, preferred: str | None = None) -> StoredModel | str:
        path = self._original.model_path
        found = self._metadata(path, False)
        # An unknown architecture or format is reported before a fault in the weight files.
        if isinstance(metadata := self._metadata(path, False, False) if isinstance(found, str) else found, str):
            return metadata
        try:
            model_impl, limits = self._original.model_impl, pixel_limits(self._original.mm_process_config)
            values, embeds = json.loads(overrides), self._original.is_embedding
            stored = read_model(metadata, values, self._registry, preferred, model_impl, limits, embeds)
        except CheckpointError as error:
            return str(error)
        return found if isinstance(found, str) and not any(each.comes_first for each in stored.problems) else stored

    def _read_adapter(self, path: str) -> StoredAdapter | str:
        try:
            return read_adapter(path, self._original.download_dir)
        except CheckpointError as error:
            return str(error)

    def _read_draft(self, target: StoredModel, path: str | None) -> StoredModel | str | None:
        metadata = self._metadata(path, True) if path else None
        try:
            return metadata if isinstance(metadata, str) else read_draft(target, metadata, self._registry)
        except CheckpointError as error:
            return str(error)
