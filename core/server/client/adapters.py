"""Loads and unloads LoRA adapters on every rank while the server runs."""

import asyncio
import logging
from contextlib import suppress

from core.checkpoint.fingerprint import adapter_fingerprint
from core.checkpoint.source import fetch
from core.errors import CheckpointError, RequestError
from core.messages.control import LoadAdapter, UnloadAdapter
from core.plan import Plan
from core.planning.inputs.model.adapters import AdapterSpec, checked_adapter
from core.planning.settings import Settings
from core.server.client.detached import detach, to_completion
from core.server.client.dispatcher import Dispatcher
from core.text.adapters import AdapterNames

logger = logging.getLogger(__name__)

_POLL_S = 0.2


class AdapterLoader:
    """Changes the set of adapters, one at a time. A change that has begun is completed even if its client leaves."""

    def __init__(self, plan: Plan, names: AdapterNames, dispatcher: Dispatcher, settings: Settings) -> None:
        self._plan = plan
        self._names = names
        self._dispatcher = dispatcher
        self._cache_dir = settings.download_dir
        self._base_name = settings.served_model_name or settings.model_path
        self._loading = asyncio.Lock()
        self.fingerprints = {each.id: adapter_fingerprint(each) for each in names.loaded.values()}
        """By id, taken as each adapter is loaded. A prefill and a decode worker compare them."""

    async def load(self, spec: AdapterSpec) -> None:
        """Check an adapter and load it. Raises `RequestError`, and changes nothing, if it is refused."""
        await to_completion(self._load(spec))

    def unload(self, name: str) -> None:
        """Refuse new requests for an adapter, and free it once the open ones have finished."""
        adapter = self._names.find(name, "lora_name")
        del self._names.loaded[name]
        self._dispatcher.unloaded_adapters.add(adapter.id)
        logger.info("Unloaded the LoRA adapter %r", name)
        detach(self._retire(adapter.id))

    async def _load(self, spec: AdapterSpec) -> None:
        async with self._loading:
            if spec.lora_name == self._base_name:
                raise RequestError("an adapter cannot have the base model's name", "lora_name")
            loaded = list(self._names.loaded.values())
            arguments = self._names.new_id(), spec, self._plan, self._names.limits, loaded, self._cache_dir
            try:
                adapter = await asyncio.to_thread(checked_adapter, *arguments)
                # Download here, so that steps go on meanwhile.
                await asyncio.to_thread(fetch, adapter.source, [adapter.file])
            except CheckpointError as error:
                raise RequestError(f"the LoRA adapter {spec.lora_name}: {error}", "lora_path") from error
            try:
                await self._dispatcher.controls.run(LoadAdapter(adapter))
            except RequestError:
                await self._retire(adapter.id)  # Other ranks may have loaded it.
                raise
            self.fingerprints[adapter.id] = await asyncio.to_thread(adapter_fingerprint, adapter)
            self._names.loaded[adapter.name] = adapter
            logger.info("Loaded the LoRA adapter %r from %r", adapter.name, adapter.path)

    async def _retire(self, adapter_id: int) -> None:
        while self._dispatcher.uses_adapter(adapter_id):
            await asyncio.sleep(_POLL_S)
        self.fingerprints.pop(adapter_id, None)
        with suppress(RequestError):  # The engine has failed, which open requests report.
            await self._dispatcher.controls.run(UnloadAdapter(adapter_id))
