"""Why a stack is refused, and the changes that might mend it."""

import json
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from core.planning.settings import Settings, flag, setting_infos


@dataclass(frozen=True, slots=True)
class Edit:
    """A guess at a way out. It reaches the operator only after it has been negotiated again."""

    setting: str
    value: Any

    @classmethod
    def drop(cls, setting: str) -> "Edit":
        return cls(setting, setting_infos()[setting].default)

    @classmethod
    def drop_option(cls, name: str) -> "Edit":
        """Of one of the backends' own flags."""
        return cls(name, None)

    def applied_to(self, settings: Settings) -> Settings:
        if self.setting not in setting_infos():
            return replace(settings, options={k: v for k, v in settings.options.items() if k != self.setting})
        adds = isinstance(self.value, tuple) and self.value
        value = getattr(settings, self.setting) + self.value if adds else self.value
        return replace(settings, **{self.setting: value})

    def __str__(self) -> str:
        if self.setting not in setting_infos() or self.value == setting_infos()[self.setting].default:
            return f"drop {flag(self.setting)}"
        if self.value is True:
            return f"add {flag(self.setting)}"
        value = " ".join(self.value) if isinstance(self.value, tuple) else self.value
        value = json.dumps(value) if isinstance(value, dict) else value
        return f"install {value}" if self.setting == "assume" else f"use {flag(self.setting)} {value}"


@dataclass(frozen=True, slots=True)
class Problem:
    message: str
    edits: tuple[Edit, ...] = ()
    """Alternatives, the likeliest first."""
