"""Checks a weight update's names, shapes and dtypes against the served model, before any rank sees it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from core.api import E4M3, E8M0, UNQUANTIZED, dtype_bytes
from core.api.models import LM_HEAD, Tower
from core.checkpoint.headers import TensorHeader
from core.checkpoint.metadata import read_metadata
from core.checkpoint.source import fetch
from core.errors import CheckpointError, RequestError
from core.messages.rollouts import FromFiles, FromGroup, Piece, UpdateWeights
from core.planning.inputs.model.checkpoint import StoredModel
from core.planning.inputs.model.tensor_names import outside_the_model, spellings, stack_experts
from core.planning.inputs.model.tensors import Expected, Headers, expected_tensors, never_read
from core.planning.wording import some

_FLOAT8 = {"float8_e4m3fn": E4M3, "float8_e8m0fnu": E8M0}


def described_tensors(names: Sequence[str], dtypes: Sequence[object], shapes: Sequence[Sequence[int]]) -> Headers:
    """Check and join the three lists that describe a trainer's tensors. A dtype may start with `torch.`."""
    if not 0 < len(names) == len(dtypes) == len(shapes):
        raise RequestError(f"there are {len(names)} names, {len(dtypes)} dtypes and {len(shapes)} shapes", "names")
    headers: dict[str, TensorHeader] = {}
    for name, given, shape in zip(names, dtypes, shapes, strict=True):
        dtype = _FLOAT8.get(plain := str(given).removeprefix("torch."), plain)
        try:
            dtype_bytes(dtype)
        except KeyError:
            raise RequestError(f"{name} has the dtype {given}, which no weights have", "dtypes") from None
        if name in headers:
            raise RequestError(f"the update has {name} twice", "names")
        if not all(0 <= size < 2**31 for size in shape):
            raise RequestError(f"{name} cannot have the shape {list(shape)}", "shapes")
        headers[name] = TensorHeader(dtype, tuple(map(int, shape)))
    return headers


@dataclass(frozen=True, slots=True)
class _Accepted:
    """A tensor that an update may hold, and the described tensors that it supplies, with their place in it."""

    expected: Expected
    supplies: tuple[tuple[str, int | None, tuple[int, int]], ...]


class UpdateChecker:
    """Matches an update's tensors to the model. They may be named as in its checkpoint, or as transformers has them."""

    def __init__(self, stored: StoredModel, towers: Sequence[Tower]) -> None:
        """`towers` are those that were loaded."""
        self._model = model = stored.description
        self._formats = stored.formats
        self._described_as = {name: described for described, name in stored.names_on_disk.items()}
        self._required = [
            (tuple(module + suffix for suffix in each.suffixes), each)
            for module, each in expected_tensors(model, stored.formats)
        ]
        self._required += [
            ((tower.prefix + name,), Expected(("",), (shape,), None))
            for tower in towers
            for name, shape in tower.tensors.items()
        ]
        self._unlisted_towers = tuple(tower.prefix for tower in towers if not tower.tensors)
        scales = [((name,), Expected(("",), ((), (1,)), None)) for site in model.attentions for name in site.kv_scales]
        self._accepted = {name: _whole(name, each) for names, each in (*self._required, *scales) for name in names}
        self._accepted |= dict(self._stacked_experts())
        self._tied = self._tied_names()

    def pieces(self, headers: Headers) -> dict[str, Piece]:
        """Return what an update with these tensors replaces. Raises `RequestError` if any of them does not fit."""
        return self._match(headers, skips_others=False)

    def from_group(self, group_name: str, headers: Headers, flushes_cache: bool) -> UpdateWeights:
        """Check the tensors that a trainer is about to broadcast, and return the operation that receives them."""
        tensors = [(name, each.dtype, each.shape) for name, each in headers.items()]
        return UpdateWeights(self.pieces(headers), FromGroup(group_name, tensors), flushes_cache)

    def from_disk(self, model_path: str, download_dir: str | None, flushes_cache: bool) -> UpdateWeights:
        """Check a whole checkpoint, download it if it is on the hub, and return the operation that loads it."""
        try:
            metadata = read_metadata(model_path, revision=None, cache_dir=download_dir, weights=True)
            if not metadata.headers:
                raise CheckpointError(f"{model_path} has no safetensors weights")
            pieces = self._match(metadata.headers, skips_others=True)
            if lacking := [names[0] for names, _ in self._required if pieces.keys().isdisjoint(names)]:
                raise CheckpointError(f"the weight files lack {some(list(dict.fromkeys(lacking)))}")
            fetch(metadata.source, metadata.files)
        except CheckpointError as error:
            raise RequestError(str(error), "model_path") from error
        return UpdateWeights(pieces, FromFiles(metadata.source, metadata.files), flushes_cache)

    def _match(self, headers: Headers, skips_others: bool) -> dict[str, Piece]:
        """With `skips_others`, modules that the model does not have at all are skipped, as they are at start-up."""
        pieces: dict[str, Piece] = {}
        unknown, misshapen, mistyped, repeated = {}, [], [], []
        for name, header in headers.items():
            if (accepted := self._find(name)) is None:
                if name.startswith(self._unlisted_towers):
                    pieces[name] = Piece(name)
                elif not self._is_unused(name):
                    unknown[name] = header
                continue
            expected = accepted.expected
            if header.shape not in expected.shapes:
                misshapen.append(f"{name} ({list(header.shape)}, not {list(expected.shapes[0])})")
            if not expected.takes_dtype(header.dtype):
                mistyped.append(f"{name} ({header.dtype}, not {expected.dtype or 'a plain float'})")
            for described, expert, rows in accepted.supplies:
                repeated += [f"{name} and {pieces[described].name}"] if described in pieces else []
                pieces[described] = Piece(name, expert, rows)
        skipped = set(outside_the_model(self._model, unknown)) if skips_others else set()
        faults = {
            "holds tensors that the model does not have:": [name for name in unknown if name not in skipped],
            "has the wrong shape for": misshapen,
            "has the wrong dtype for": mistyped,
            "has one tensor under two names:": list(dict.fromkeys(repeated)),
        }
        if found := [f"the update {fault} {some(names)}" for fault, names in faults.items() if names]:
            raise RequestError("; ".join(found))
        if given := next((pieces[name] for name in self._tied if name in pieces), None):
            pieces |= {name: given for name in self._tied if name not in pieces}
        return pieces

    def _find(self, name: str) -> _Accepted | None:
        if found := self._accepted.get(self._described_as.get(name, name)):
            return found
        return next(filter(None, map(self._accepted.get, spellings(name, self._model.checkpoint_prefix))), None)

    def _is_unused(self, name: str) -> bool:
        """Whether a tensor is one that start-up skips too, such as an MTP layer's or that of a tower that is off."""
        return name.endswith(never_read(self._formats)) or name.startswith(self._model.unused_prefixes)

    def _stacked_experts(self) -> Iterator[tuple[str, _Accepted]]:
        """Accept the stacked experts that transformers holds in memory, where the checkpoint has another layout."""
        for site in self._model.experts:
            if site.down.transposed or site.bias or self._formats[site.name].name != UNQUANTIZED:
                continue
            for matrix, stacked in zip(site.matrices, stack_experts(site).matrices, strict=True):
                name = f"{stacked.parts[0].name}.weight"
                if matrix.stacked_on_disk:
                    yield name, self._accepted[f"{matrix.parts[0].name}.weight"]
                    continue
                supplies, top = [], 0
                for part in matrix.parts:
                    rows = top, (top := top + part.rows)
                    supplies += [(expert, f"{part.module(expert)}.weight", rows) for expert in range(matrix.experts)]
                expected = Expected(("",), ((matrix.experts, matrix.rows, matrix.columns),), None)
                in_order = tuple((own, expert, rows) for expert, own, rows in sorted(supplies))
                yield name, _Accepted(expected, in_order)

    def _tied_names(self) -> tuple[str, ...]:
        """Return the names of the embedding and the LM head if they are tied, so that either one updates both."""
        model = self._model
        if (head := next((site.matrix for site in model.linears if site.name == LM_HEAD), None)) is None:
            return ()
        own, shape = f"{head.parts[0].name}.weight", (head.rows, head.columns)
        if own in model.tensors:
            self._accepted[f"{LM_HEAD}.weight"] = _whole(f"{LM_HEAD}.weight", self._accepted[own].expected)
            return own, f"{LM_HEAD}.weight"
        # Some checkpoints store a tied head anyway. It is then loaded by itself, but a trainer sends it only once.
        is_tied = any(each.get("tie_word_embeddings") for each in (model.config, model.config.get("text_config") or {}))
        embedding = next((name for name, each in model.tensors.items() if each.shape == shape), None)
        return (embedding, own) if is_tied and embedding and self._formats[LM_HEAD].name == UNQUANTIZED else ()


def _whole(name: str, expected: Expected) -> _Accepted:
    return _Accepted(expected, ((name, None, (0, 0)),))
