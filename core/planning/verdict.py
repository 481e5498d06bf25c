"""Planning from end to end: read the metadata and the host, negotiate, and look for fixes if refused."""

from dataclasses import dataclass

from core.checkpoint.metadata import read_metadata
from core.errors import CheckpointError
from core.plan import Plan
from core.planning.fixes import Fix, find_fixes
from core.planning.host import Device, find_host
from core.planning.planner import make_plan
from core.planning.problems import Problem
from core.planning.registry import Registry
from core.planning.settings import Settings
from core.planning.stored import read_model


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
    host = find_host(settings, registry.requirements)
    loads = settings.load_format != "dummy"
    try:
        metadata = read_metadata(
            settings.model_path, revision=settings.revision, cache_dir=settings.download_dir, weights=loads
        )
        if to_serve and loads and not metadata.headers:
            raise CheckpointError(
                f"{settings.model_path} has no safetensors weights; --load-format dummy serves random ones"
            )
        stored = read_model(metadata, settings.json_model_override_args, registry)
    except CheckpointError as error:
        return Verdict(settings, host.device, None, (Problem(str(error)),), (), registry.failures)

    def problems_of(edited: Settings) -> tuple[Problem, ...]:
        model = stored
        if edited.json_model_override_args != settings.json_model_override_args:
            try:
                model = read_model(metadata, edited.json_model_override_args, registry)
            except CheckpointError as error:
                return (Problem(str(error)),)
        return make_plan(edited, model, registry, host).problems

    outcome = make_plan(settings, stored, registry, host)
    fixes = find_fixes(settings, outcome.problems, problems_of)
    return Verdict(settings, host.device, outcome.plan, outcome.problems, tuple(fixes), outcome.notes)
