"""The names by which requests choose a LoRA adapter."""

from core.errors import RequestError
from core.plan import Adapter, LoRAPlan

_OFF = "LoRA is off; start with --enable-lora or --lora-paths"


class AdapterNames:
    """The adapters that new requests may use. The engine knows them only by id."""

    def __init__(self, lora: LoRAPlan | None) -> None:
        self._lora = lora
        self.loaded: dict[str, Adapter] = {each.name: each for each in lora.adapters} if lora else {}
        self._last_id = max((each.id for each in self.loaded.values()), default=0)

    @property
    def limits(self) -> LoRAPlan:
        """The plan for LoRA. Raises `RequestError` if there is none."""
        if self._lora is None:
            raise RequestError(_OFF)
        return self._lora

    def new_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def find(self, name: str, param: str, status: int = 400) -> Adapter:
        """Return the adapter of this name, or raise a `RequestError` for the field `param`."""
        if name in self.loaded:
            return self.loaded[name]
        hint = "/v1/models lists those that are" if self._lora else _OFF
        raise RequestError(f"the LoRA adapter {name!r} is not loaded; {hint}", param, status)
