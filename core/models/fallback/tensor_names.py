"""Maps a checkpoint's tensor names to the names of a transformers model's modules, by transformers' own rules."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from msgspec import structs
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from core.api.models import ModelDescription
from core.models.fallback.graph import UnsupportedError

_STACKED = re.compile(r"(.+\.(?:gate_up|down)_proj)(_\w+)?")
_EXPERT = re.compile(r"\.(\d+)\.[^.]+\.weight$")
_FORMER_BUFFERS = r"\.(masked_bias|position_ids)$"
"""Constants that older versions of transformers saved with the weights."""
_STACKING = {("MergeModulelist",): ("down_proj",), ("MergeModulelist", "Concatenate"): ("gate_proj", "up_proj")}
"""The conversions that stack a layer's experts, with the names that their inputs get."""


class TensorNames:
    """The tensors of a checkpoint, under the names that the fallback's description uses."""

    def __init__(self, skeleton: Any, on_disk: Collection[str]) -> None:
        self._skeleton = skeleton
        self._state = skeleton.state_dict(keep_vars=True)
        self._buffers = dict(skeleton.named_buffers(remove_duplicate=False))
        rules = get_model_conversion_mapping(skeleton)
        self._renamings = [each for each in rules if isinstance(each, WeightRenaming)]
        self._converters = [each for each in rules if isinstance(each, WeightConverter)]
        self._converted: dict[str, str] = {}
        """The model's tensors that transformers computes from the checkpoint's, with the operations that it uses."""
        self._on_disk = {self._described(name): name for name in on_disk}

    def has(self, name: str) -> bool:
        return name in self._on_disk

    def head_module(self, tied: str) -> str:
        """Return the module whose weight the LM head reads: its own if the checkpoint has both, or else `tied`."""
        head = self._skeleton.get_output_embeddings()
        own = next((name for name, module in self._skeleton.named_modules() if module is head), tied)
        is_tied = self._state.get(f"{own}.weight") is self._state[f"{tied}.weight"]
        return own if is_tied and self.has(f"{own}.weight") and self.has(f"{tied}.weight") else tied

    def applied_to(self, model: ModelDescription) -> ModelDescription:
        """Complete a description with its tensors' names on disk, and with those on disk that it does not load."""
        modules = {
            part.module(expert)
            for site in model.weighted_sites
            for matrix in site.matrices
            for part in matrix.parts
            for expert in range(matrix.experts or 1)
        }
        loaded = {*model.tensors, *(f"{each}.weight" for each in modules)}
        for name, operations in self._converted.items():
            if name in loaded or name.rpartition(".")[0] in {site.name for site in model.experts}:
                raise UnsupportedError(f"transformers rearranges {name} as it loads ({operations}), and core cannot")
        on_disk, tied = dict(self._on_disk), defaultdict(list)
        for name, tensor in self._state.items():
            tied[id(tensor)].append(name)
        for first, *others in tied.values():
            if first not in on_disk and (saved := next((each for each in others if each in on_disk), None)):
                on_disk[first] = on_disk.pop(saved)
        used = {name: at for name, at in on_disk.items() if name in loaded or name.rpartition(".")[0] in modules}
        unused = [at for name, at in on_disk.items() if name not in used and self._is_known(name, at)]
        kept = {*used, *on_disk.values()}.difference(unused)
        return structs.replace(
            model,
            names_on_disk={name: at for name, at in used.items() if name != at},
            unused_prefixes=tuple(_shortest_prefixes(unused, kept)),
        )

    def _is_known(self, name: str, on_disk: str) -> bool:
        """Whether transformers has a place for a tensor, as for a vision encoder's, or knows to skip it."""
        skipped = self._skeleton._keys_to_ignore_on_load_unexpected or ()
        skipped = (*skipped, _FORMER_BUFFERS)
        has_place = name in self._buffers or name in self._state or f"{name.rpartition('.')[0]}.weight" in self._state
        return has_place or name in self._converted or any(re.search(p, n) for p in skipped for n in (name, on_disk))

    def _described(self, on_disk: str) -> str:
        """Return a tensor's name in the description. A scale or a packed weight goes with its module's `weight`."""
        module, _, suffix = on_disk.rpartition(".")
        if (stacked := _STACKED.fullmatch(on_disk)) and (name := self._renamed(stacked[1])):
            return f"{name}.weight{stacked[2] or ''}"
        if name := self._renamed(on_disk):
            return f"{name}.weight" if _STACKED.fullmatch(name) else name
        name = self._renamed(f"{module}.weight")
        name = f"{name}.weight" if name and _STACKED.fullmatch(name) else name
        return f"{name.removesuffix('weight')}{suffix}" if name and name.endswith(".weight") else on_disk

    def _renamed(self, on_disk: str) -> str | None:
        prefix, known = self._skeleton.base_model_prefix, self._state
        name, pattern = rename_source_key(on_disk, self._renamings, self._converters, prefix, known)
        if name not in known:
            return next(
                (each for each in (on_disk, name, f"{prefix}.{name}") if each in known or each in self._buffers), None
            )
        if pattern is None:
            return str(name)
        converter = next(each for each in self._converters if pattern in each.source_patterns)
        operations = tuple(type(each).__name__ for each in converter.operations)
        if (expert := _EXPERT.search(on_disk)) and len(_STACKING.get(operations, ())) == len(converter.source_patterns):
            matrix = _STACKING[operations][converter.source_patterns.index(pattern)]
            return f"{name.rpartition('.')[0]}.{expert[1]}.{matrix}.weight"
        self._converted[name] = ", ".join(operations)
        return str(name)


def _shortest_prefixes(names: Collection[str], others: Collection[str]) -> list[str]:
    """Return few prefixes that cover `names`, and none of `others`."""

    def prefixes(name: str) -> Iterator[str]:
        return (name[: found.end()] for found in re.finditer(r"\.", name))

    taken = {prefix for name in others for prefix in prefixes(name)}
    return sorted({next((each for each in prefixes(name) if each not in taken), name) for name in names})
