"""What an operator asks for. To add a flag, add a field to `Settings` in `fields.py`."""

from core.planning.settings.fields import (
    DEFAULT_SWA_RATIO,
    DISAGGREGATION_SETTINGS,
    HICACHE_SETTINGS,
    LIST_SETTINGS,
    LORA_SETTINGS,
    PLAN_ONLY,
    PRIORITY_SETTINGS,
    Settings,
    given_settings,
    setting_infos,
)
from core.planning.settings.flags import (
    ADMIN_KEY_VARIABLE,
    COMMAND_FLAGS,
    KEY_VARIABLE,
    KEY_VARIABLES,
    core_flags,
    flag,
    to_arguments,
)
from core.planning.settings.validation import make_settings

__all__ = [
    "ADMIN_KEY_VARIABLE",
    "COMMAND_FLAGS",
    "DEFAULT_SWA_RATIO",
    "DISAGGREGATION_SETTINGS",
    "HICACHE_SETTINGS",
    "KEY_VARIABLE",
    "KEY_VARIABLES",
    "LIST_SETTINGS",
    "LORA_SETTINGS",
    "PLAN_ONLY",
    "PRIORITY_SETTINGS",
    "Settings",
    "core_flags",
    "flag",
    "given_settings",
    "make_settings",
    "setting_infos",
    "to_arguments",
]
