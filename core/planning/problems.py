"""`Problem`, one reason for refusing a command, and `Edit`, a change to the command that might fix it.

Each message is written beside the check that finds the problem. To reword a refusal, look in:

- `solve/backends/refusals.py`: no backend fits a layer, or a pinned backend does not fit or is not installed.
- `solve/backends/matching.py`: each backend's reasons within such a refusal (a trait, a library or a known defect). A
  trait mismatch is spelled by `core.api.Mismatch`.
- `solve/sizing/shortages.py`: the weights or the context do not fit in memory.
- `solve/sizing/host_tier.py`, `solve/backends/buffers.py`: the host tier does not fit, or a KV layout's pages cannot be
  copied.
- `solve/ranks/parallelism.py`: the TP, DP, EP and node flags disagree with each other or with the visible GPUs.
- `solve/sizing/stages.py`: the model cannot be cut into `--pp-size` stages, or another feature rules them out.
- `solve/features/dispatch.py`: the EP size does not suit all-to-all dispatch.
- `solve/ranks/sharding.py`: the TP size does not divide the model's heads, experts or matrices. The lead-in of that
  message is in `solve/make_plan.py`.
- `solve/model_flags.py`: the model rules out the requested dtype, quantization or context length.
- `solve/features/speculation.py`, `explain/planner.py`: the speculative algorithm or its draft model.
- `solve/features/lora.py`, `inputs/model/adapters.py`, `core/checkpoint/adapter.py`: a LoRA adapter, or the limits on
  adapters.
- `solve/features/determinism.py`: something other than a backend is not batch-invariant.
- `solve/features/pooling.py`, `inputs/model/pooling.py`: the flags and the sentence-transformers files of an embedding
  model.
- `solve/features/disaggregation.py`, `solve/features/pairing.py`: the transfer backend, or a worker that does not match
  its `--peer`.
- `solve/features/towers.py`: a vision or audio encoder cannot be loaded.
- `inputs/model/checkpoint.py`, `inputs/model/tensors.py`: the checkpoint's quantization and tensors. An unreadable file
  or an unsupported config is a `CheckpointError` from `core.checkpoint` or a model family, whose text is passed on.
- `inputs/model/text_files.py`: the tokenizer and `generation_config.json`.
- `inputs/model/overrides.py`, `inputs/plugins/flag_validation.py`, `inputs/tuning.py`: the value of one flag.
- `inputs/plugins/shipped_plugins.py`: a missing plugin, and the command that installs it.
- `explain/remedies.py`: nothing of its own. It passes warnings to the search for fixes as if they were problems.
- `explain/changes.py`: the plan differs from the one given to `--expect`.
- `core/cli/flags/translation.py`: an SGLang flag that core lacks. Its reason is in
  `core/cli/flags/sglang_flags.py`.

`explain/report.py` lays out the whole refusal, and `Edit.__str__` words each fix. Most notes, which accompany a plan
without refusing it, are in `solve/notes.py`. Each `Shortfall` is worded where it is found, and what a fix gives up in
`explain/caveats.py`.
"""

import json
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from core.planning.settings import Settings, flag, setting_infos


@dataclass(frozen=True, slots=True)
class Edit:
    """A change to one flag that might fix a problem. It is shown only after planning with it has succeeded."""

    setting: str
    value: Any
    along: tuple["Edit", ...] = ()
    """Other edits that must be made together with this one."""
    is_option: bool = False
    """Whether the flag belongs to a plugin or to SGLang, even if a field of `Settings` has the same name."""
    index_url: str | None = None
    """For an install, the package index that has the distribution, if PyPI does not."""
    caveat: str = ""
    """What is no longer served after the edit, where `explain/caveats.py` cannot tell that from the settings."""

    @classmethod
    def drop(cls, setting: str) -> "Edit":
        """Return the edit that resets a setting to its default."""
        return cls(setting, setting_infos()[setting].default)

    @classmethod
    def drop_option(cls, name: str, caveat: str = "") -> "Edit":
        """Return the edit that removes a flag that is not in `Settings`: a backend's own, or one of SGLang's."""
        return cls(name, None, is_option=True, caveat=caveat)

    @classmethod
    def if_valid(cls, setting: str, value: Any) -> tuple["Edit", ...]:
        """Return the edit that sets a value read from a file, or no edit if the setting does not accept that value."""
        try:
            return (cls(setting, msgspec.convert(value, setting_infos()[setting].type)),)
        except msgspec.ValidationError:
            return ()

    @property
    def subject(self) -> str:
        """What the edit changes: a setting, or one entry of a repeatable one. A later edit of the same subject wins."""
        entry = self.value[0].partition("==")[0] if isinstance(self.value, tuple) and self.value else ""
        return f"{self.setting} {entry}"

    @property
    def installs(self) -> tuple[str, ...]:
        """The `DIST==VERSION` requirements that the operator must install, if the edit is an install."""
        return tuple(self.value) if self.setting == "assume" else ()

    def applied_to(self, settings: Settings) -> Settings:
        """Return a copy of the settings with this edit made. A tuple value is appended to a repeatable setting."""
        for edit in self.along:
            settings = edit.applied_to(settings)
        if self.is_option or self.setting not in setting_infos():
            options = settings.options | {self.setting: self.value}
            return replace(settings, options={name: value for name, value in options.items() if value is not None})
        # The other speculative flags would have no effect, so they are dropped too.
        if self.setting == "speculative_algorithm" and self.value is None:
            idle = {name: info.default for name, info in setting_infos().items() if name.startswith("speculative_")}
            return replace(settings, **idle)
        adds = isinstance(self.value, tuple) and self.value
        value = getattr(settings, self.setting) + self.value if adds else self.value
        return replace(settings, **{self.setting: value})

    def __str__(self) -> str:
        """Word the edit as the summary of a fix shows it, such as `drop --page-size` or `use --tp-size 4`."""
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
    """One reason for refusing a command, with the edits that might fix it."""

    message: str
    edits: tuple[Edit, ...] = ()
    """Alternative edits that might fix the problem, the most promising first."""
    outline: tuple[str, ...] = ()
    """The message split up for the text report: the location (or ""), a lead-in, and then each reason."""
    comes_first: bool = False
    """Whether the model itself cannot be read, as with an unknown architecture. No flag matters until it can."""


@dataclass(frozen=True, slots=True)
class Shortfall:
    """A way in which a servable plan gives much less than its command suggests. Reports show it as a warning."""

    subject: Literal["context", "draft context", "graphs", "requests"]
    """What falls short. It identifies the shortfall in variations of the command, where the message may differ."""
    message: str
    edits: tuple[Edit, ...]
    """Alternative edits that might avoid it, the most promising first."""
