"""Planning from end to end: read the metadata and the host, negotiate, and look for fixes if refused."""

from dataclasses import dataclass
from functools import cache

from core.checkpoint.metadata import Metadata, read_metadata
from core.errors import CheckpointError
from core.plan import Plan
from core.planning.fixes import Fix, find_fixes
from core.planning.host import Device, find_host
from core.planning.planner import Outcome, make_plan
from core.planning.problems import Edit, Problem
from core.planning.registry import Registry
from core.planning.settings import Settings
from core.planning.stored import read_draft, read_model


@dataclass(frozen=True, slots=True)
class Verdict:
    settings: Settings
    device: Device
    plan: Plan | None
    problems: tuple[Problem, ...]
    fixes: tuple[Fix, ...]
    notes: tuple[str, ...]


def judge(settings: Settings, registry: Registry, *, to_serve: bool) -> Verdict:
    """A folder that has only a config can be planned, but not served."""
    host = find_host(settings, registry.requirements, {each.plugin for each in registry.backends})
    loads = settings.load_format != "dummy"

    @cache
    def metadata_of(path: str, is_draft: bool) -> Metadata:
        revision = None if is_draft else settings.revision
        metadata = read_metadata(
            path, revision=revision, cache_dir=settings.download_dir, weights=loads, is_draft=is_draft
        )
        if to_serve and loads and not metadata.headers:
            raise CheckpointError(f"{path} has no safetensors weights; --load-format dummy serves random ones")
        return metadata

    try:
        metadata = metadata_of(settings.model_path, False)
        stored = read_model(metadata, settings.json_model_override_args, registry)
    except CheckpointError as error:
        return Verdict(settings, host.device, None, (Problem(str(error)),), (), registry.failures)

    def outcome_of(edited: Settings) -> Outcome:
        target, draft, path = stored, None, edited.speculative_draft_model_path
        try:
            if edited.json_model_override_args != settings.json_model_override_args:
                target = read_model(metadata, edited.json_model_override_args, registry)
        except CheckpointError as error:
            return Outcome(None, (Problem(str(error)),), ())
        try:
            if edited.speculative_algorithm:
                own = metadata_of(path, True) if path and path != edited.model_path else None
                draft = read_draft(target, own, registry)
        except CheckpointError as error:
            give_up = Edit.drop("speculative_algorithm")
            problems = outcome_of(give_up.applied_to(edited)).problems
            return Outcome(None, (*problems, Problem(f"the draft: {error}", (give_up,))), registry.failures)
        return make_plan(edited, target, draft, registry, host)

    outcome = outcome_of(settings)
    fixes = find_fixes(settings, outcome.problems, lambda edited: outcome_of(edited).problems)
    return Verdict(settings, host.device, outcome.plan, outcome.problems, tuple(fixes), outcome.notes)
