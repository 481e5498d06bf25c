"""Why a stack is refused, and the changes that might mend it."""

import json
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from core.planning.settings import Settings, flag, setting_infos


@dataclass(frozen=True, slots=True)
class Edit:
    """A guess at a way out. It reaches the operator only after it has been negotiated again."""

    setting: str
    value: Any
    along: tuple["Edit", ...] = ()
    """Others, without which it makes no sense."""
    is_option: bool = False
    """The flag is no setting of core's, even if one has the same name."""
    index_url: str | None = None
    """For an install, the package index that has the distribution, if PyPI does not."""

    @classmethod
    def drop(cls, setting: str) -> "Edit":
        return cls(setting, setting_infos()[setting].default)

    @classmethod
    def drop_option(cls, name: str) -> "Edit":
        """Of a flag that is no setting: a backend's own, or one of SGLang's."""
        return cls(name, None, is_option=True)

    @classmethod
    def if_valid(cls, setting: str, value: Any) -> tuple["Edit", ...]:
        """For a value from a file."""
        try:
            return (cls(setting, msgspec.convert(value, setting_infos()[setting].type)),)
        except msgspec.ValidationError:
            return ()

    @property
    def subject(self) -> str:
        """A later edit of the same subject replaces this one."""
        entry = self.value[0].partition("==")[0] if isinstance(self.value, tuple) and self.value else ""
        return f"{self.setting} {entry}"

    @property
    def installs(self) -> tuple[str, ...]:
        return tuple(self.value) if self.setting == "assume" else ()

    def applied_to(self, settings: Settings) -> Settings:
        for edit in self.along:
            settings = edit.applied_to(settings)
        if self.is_option or self.setting not in setting_infos():
            options = settings.options | {self.setting: self.value}
            return replace(settings, options={name: value for name, value in options.items() if value is not None})
        if self.setting == "speculative_algorithm" and self.value is None:  # Its other flags would have no effect.
            idle = {name: info.default for name, info in setting_infos().items() if name.startswith("speculative_")}
            return replace(settings, **idle)
        adds = isinstance(self.value, tuple) and self.value
        value = getattr(settings, self.setting) + self.value if adds else self.value
        return replace(settings, **{self.setting: value})

    def __str__(self) -> str:
        info = None if self.is_option else setting_infos().get(self.setting)
        if self.value == (info.default if info else None):
            return f"drop {flag(self.setting)}"
        if self.value is True:
            return f"add {flag(self.setting)}"
        value = " ".join(self.value) if isinstance(self.value, tuple) else self.value
        value = json.dumps(value) if isinstance(value, dict) else value
        others = "".join(f" {flag(edit.setting)} {edit.value}" for edit in self.along)
        return f"install {value}" if self.installs else f"use {flag(self.setting)} {value}{others}"


@dataclass(frozen=True, slots=True)
class Problem:
    message: str
    edits: tuple[Edit, ...] = ()
    """Alternatives, the likeliest first."""
    outline: tuple[str, ...] = ()
    """The message in parts, for a report to lay out: where it is (if anywhere), a lead, and then the reasons."""
