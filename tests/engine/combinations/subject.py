"""A tiny model of the sweep, with the adapters, the updated weights and the images that a combination may need."""

import copy
from functools import cache, cached_property

import torch

from core.messages.rollouts import UpdateWeights
from core.planning.inputs.model.updates import described_tensors
from core.testing.models import generate, greedy, plan_for, read_tensors
from core.testing.models.media import MediaOracle, spelled
from core.text.frontend import Prompt
from core_deepseek_v4.tensor_names import published_name
from tests.support.adapters import write_adapter
from tests.support.qwen_vision import QwenVision
from tests.support.training import trained

ADAPTERS = {"inputs": ("q_proj", "v_proj", "q_b_proj", "down_proj"), "outputs": ("o_proj", "o_b_proj")}
"""The endings of the modules that each adapter changes, in the order of the adapters' ids."""
_NOT_ADAPTED = ("visual", "tower", "index", "expert")


class GemmaVision:
    """Gives `MediaOracle` the methods of `QwenVision`."""

    def __init__(self, folder, model):
        towers = plan_for(folder, enable_multimodal=True).towers
        self.model, self._placeholder, self._media = model, towers[0].token, MediaOracle(folder, model, towers)

    def encode(self, plan, *parts):
        parts = [spelled([20 + int(n) for n in each]) if isinstance(each, str) else each for each in parts if each]
        return self._media.prompt(plan, parts)

    def oracle(self, *parts):
        inputs = {name: self._media.processed(parts)[name] for name in ("pixel_values", "image_position_ids")}
        return None, lambda ids: self.model(ids, mm_token_type_ids=(ids == self._placeholder).int(), **inputs)


class Subject:
    """Version 0 of the weights is the checkpoint's, and version 1 is what an update brings."""

    def __init__(self, pair):
        self.pair, self._model, self._tensors = pair, cache(self._make_model), cache(self._saved_tensors)
        config, self.vision = pair.target.config, None
        if hasattr(config, "vision_start_token_id"):
            self.vision = QwenVision(pair.folder, pair.target)
        elif config.model_type == "gemma4" and config.vision_config:
            self.vision = GemmaVision(pair.folder, pair.target)
        self.hot_tokens, self.token_map = [1, 2, 3, 5, 6, 8, 11], pair.folder / "tokens.pt"
        torch.save(self.hot_tokens, self.token_map)

    @cached_property
    def lora_paths(self):
        for name in ADAPTERS:
            self._model(0, name)
        return tuple(f"{name}={self.pair.folder / name}" for name in ADAPTERS)

    def update(self, planning, version):
        """Return the operation and the tensors that bring a version."""
        tensors = self._tensors(version)
        listed = described_tensors(list(tensors), *zip(*((t.dtype, t.shape) for t in tensors.values()), strict=True))
        return UpdateWeights(planning.update_checker().pieces(listed), None), tensors

    @property
    def is_quantized(self):
        """Whether the checkpoint is, in which case it cannot take the oracle's tensors."""
        return any("quant_" in each.read_text() for each in self.pair.folder.glob("*config.json"))

    @torch.no_grad()
    def logprobs(self, asked, reply, version):
        """Return transformers' logprobs after each token of a request's prompt and reply."""
        adapter = asked.adapter_name
        model = self._model(version, adapter)
        if asked.parts:
            vision = copy.copy(self.vision)
            vision.model = model.base_model.model if adapter else model
            _, model = vision.oracle(*asked.parts)
        return model(torch.tensor([asked.request.prompt + reply])).logits[0].float().log_softmax(-1)

    def plain_logprobs(self, plan, answered):
        """Return the logprobs of each reply as a plain engine with the plan's KV dtype scores it, within a prompt."""
        flags = {"dtype": plan.dtype, "kv_cache_dtype": "fp8_e4m3", "enable_multimodal": bool(plan.towers)}
        flags |= {"model_impl": "transformers"} if plan.model.fallback else {}
        flags |= {"lora_paths": self.lora_paths} if plan.lora else {}
        replies = [(asked.request, output.token_ids) for asked, output, _ in answered if output.token_ids]
        prompts = [Prompt(it.prompt + reply, it.media, adapter=it.adapter) for it, reply in replies]
        outputs = generate(plan_for(self.pair.folder, **flags), prompts, greedy(0, prompt_logprobs_from=0))
        pairs = zip(replies, outputs, strict=True)
        return [entry.value for (_, reply), output in pairs for entry in output.prompt_logprobs[-len(reply) :]]

    def _make_model(self, version, adapter):
        if not adapter:
            return trained(self.pair.target, spread=0.02) if version else self.pair.target
        base = self._model(version, None)
        linears = [name for name, each in base.named_modules() if isinstance(each, torch.nn.Linear)]
        names = [it for it in linears if it.endswith(ADAPTERS[adapter]) and not any(n in it for n in _NOT_ADAPTED)]
        return write_adapter(self.pair.folder / adapter, base, r=4, lora_alpha=8, target_modules=names)

    def _saved_tensors(self, version):
        self._model(version, None).save_pretrained(folder := self.pair.folder / f"version-{version}")
        is_published_v4 = "embed.weight" in read_tensors(self.pair.folder)
        return {published_name(name) if is_published_v4 else name: each for name, each in read_tensors(folder).items()}
