"""Turns the keywords of `Engine` into settings, and refuses those that only a command has a use for."""

from collections.abc import Mapping
from typing import Any

from core.chat.template_file import read_template
from core.errors import UsageError
from core.planning.inputs.plugins.declarations import flag_objection
from core.planning.inputs.plugins.registry import Registry
from core.planning.settings import DISAGGREGATION_SETTINGS, PLAN_ONLY, PRIORITY_SETTINGS, Settings, make_settings

_SERVER_ONLY = frozenset(
    {
        "host",
        "port",
        "served_model_name",
        "max_queued_requests",
        "response_store_mb",
        "max_connections",
        "request_read_timeout",
        "drain_timeout",
        "disaggregation_mode",
        *DISAGGREGATION_SETTINGS,
        "log_requests",
        "log_format",
        "metrics_port",
        "cors_allowed_origins",
        "incremental_streaming_output",
        "return_original_logprob",
        "enable_priority_scheduling",
        *PRIORITY_SETTINGS,
    }
)


def engine_settings(model_path: str, keywords: Mapping[str, Any], registry: Registry) -> Settings:
    """Raises `UsageError` for a keyword that is unknown, invalid, or not for an engine."""
    options = {name: keywords[name] for name in registry.flags if name in keywords}
    flags = {name: value for name, value in keywords.items() if name not in options}
    if hypothetical := PLAN_ONLY & flags.keys():
        raise UsageError(f"{min(hypothetical)} is for `core plan`; an engine runs on this host as it is")
    if unused := _SERVER_ONLY & flags.keys():
        raise UsageError(f"{min(unused)} is for `core serve`; an engine has no HTTP server")
    for name, value in options.items():
        if objection := flag_objection(registry.flags[name], value):
            raise UsageError(f"{name} cannot be {value!r}; {objection}")
    settings = make_settings({"model_path": model_path, **flags}, options, registry.unknown_flag_hint)
    if settings.chat_template:
        read_template(settings.chat_template)  # A bad file is a `UsageError` here, not one more reason to refuse.
    return settings
