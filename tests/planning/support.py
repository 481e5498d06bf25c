"""Shared by the planning tests: model configs, plugins as plain objects, and a wrapper for the JSON report."""

import json
import shlex
from dataclasses import dataclass
from types import SimpleNamespace

from core.api import (
    ANY,
    PAGED,
    AttentionBackend,
    ChatFormat,
    DispatchBackend,
    GPUProfile,
    KVLayout,
    MoEBackend,
    Offer,
    QuantBackend,
    WeightFormat,
    hookimpl,
)
from core.api.models import DraftFamily, ModelFamily
from core.planning.inputs.plugins.registry import discover

PROFILES = discover().gpus

# The dimensions of Qwen3-8B, Qwen3-30B-A3B and DeepSeek-V3, the last with few enough layers for one GPU.
DENSE = {
    "architectures": ["Qwen3ForCausalLM"],
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "torch_dtype": "bfloat16",
}
MOE = DENSE | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
DEEPSEEK = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 6,
    "first_k_dense_replace": 3,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "vocab_size": 129280,
    "max_position_embeddings": 163840,
}
SPARSE = {"architectures": ["DeepseekV32ForCausalLM"], "index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}
GLM_5 = SPARSE | {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "num_attention_heads": 64,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
}
SMALL = DENSE | {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 256,
    "max_position_embeddings": 512,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
FP8 = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}}
NVFP4 = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}


def write_model(folder, config, exported=None):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if exported is not None:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": exported}))
    return folder


def write_tokenizer(folder, **changes):
    """Write the smallest valid `tokenizer.json`."""
    fields = {"added_tokens": [], "model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}}
    (folder / "tokenizer.json").write_text(json.dumps(fields | changes))


@dataclass
class Report:
    status: int
    json: dict

    def backends(self, kind, **fields):
        assert self.status == 0, self.json["problems"]
        wanted = {"kind": kind, **fields}.items()
        return {each["backend"] for each in self.json["bindings"] if wanted <= each.items()}

    @property
    def refusal(self):
        assert self.status == 3, self.json
        return "\n".join(each["message"] for each in self.json["problems"])

    @property
    def fixes(self):
        return [each["summary"] for each in self.json["fixes"]]

    @property
    def notes(self):
        return "\n".join(self.json["notes"])


def words(arguments):
    """Flatten arguments into words. Strings are split as a shell would split them, and anything else is one word."""
    return [word for each in arguments for word in (shlex.split(each) if isinstance(each, str) else [str(each)])]


def plugin(*declarations):
    def hook(*types):
        return hookimpl(lambda: [each for each in declarations if isinstance(each, types)])

    return SimpleNamespace(
        core_quant_methods=hook(QuantBackend, WeightFormat),
        core_moe_runners=hook(MoEBackend),
        core_moe_dispatchers=hook(DispatchBackend),
        core_attention_backends=hook(AttentionBackend, KVLayout),
        core_model_families=hook(ModelFamily),
        core_draft_families=hook(DraftFamily),
        core_gpu_profiles=hook(GPUProfile),
        core_chat_formats=hook(ChatFormat),
    )


def attention_offer(**changes):
    required = dict.fromkeys(["device", "dtype", "phase", "kv_heads", "group_size", "head_dim", "kv_dtype"], ANY)
    return Offer(**required | {"kv_layout": PAGED, "page_size": ANY, "graph": "device_lengths"} | changes)


def attention(name="acme", priority=1000, offers=None, **fields):
    """Declare an attention backend that outranks every built-in one.

    Its factory is fake: planning must not import it.
    """
    offers = [attention_offer()] if offers is None else offers
    return AttentionBackend(name=name, priority=priority, offers=offers, factory="nowhere:kernel", **fields)
