"""Compare core with transformers on a cut of GLM-5.2: four layers at the real widths, with random BF16 weights.

The layers are of all three kinds: dense with an indexer, and MoE with and without one. There are 16 experts of 256,
and 32,768 tokens of 154,880. Core samples continuations of prompts that are longer than `index_topk`, and transformers
scores them in one pass. They agree if the mean gap between those logprobs is at most twice the gap between that pass
and transformers' own cached decoding. Nothing is downloaded.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from core import Engine, SamplingParams
from core.testing.models.checkpoints import bfloat16_model

CUT: dict[str, Any] = {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "dtype": "bfloat16",
    "num_hidden_layers": 4,
    "first_k_dense_replace": 1,
    "indexer_types": ["full", "shared", "full", "shared"],
    "vocab_size": 32768,
    "n_routed_experts": 16,
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "moe_intermediate_size": 2048,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 2048,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "index_topk": 2048,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 8192,
    "rope_parameters": {"rope_type": "default", "rope_theta": 8_000_000},
}
TINY: dict[str, Any] = CUT | {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "moe_intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 48,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
    "index_topk": 64,
    "index_head_dim": 32,
}
SEQUENCES = 4


def random_model(config: dict[str, Any], device: str) -> Any:
    """Build the cut in transformers. The weights are scaled so that every block counts in the output."""
    model = bfloat16_model(config, device)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            tensor.normal_(float(name.endswith("norm.weight")), 0.1)
        else:
            tensor.normal_(0, 1 if "embed_tokens" in name else tensor.shape[-1] ** -0.5)
        if "o_proj" in name:  # Attention averages `index_topk` random values, which would leave too little to see.
            tensor.mul_(config["index_topk"] ** 0.5 / 16)
    return model.eval()


def write(model: Any, config: dict[str, Any], folder: Path) -> None:
    """Write the model as GLM-5.2 is published, with a module for each expert."""
    tensors = {}
    for name, tensor in model.state_dict().items():
        parent, _, stacked = name.rpartition(".")
        if not parent.endswith(".experts"):
            tensors[name] = tensor
            continue
        parts = ["gate_proj", "up_proj"] if stacked == "gate_up_proj" else [stacked]
        for expert, joined in enumerate(tensor):
            own = zip(parts, joined.chunk(len(parts)), strict=True)
            tensors |= {f"{parent}.{expert}.{part}.weight": matrix for part, matrix in own}
    save_file({name: each.to("cpu", copy=True) for name, each in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def sample(folder: Path, prompts: Tensor, count: int, chunk: int) -> tuple[Tensor, Tensor]:
    """Have core continue each prompt by `count` tokens. Returns those tokens and their logprobs."""
    length = prompts.shape[1] + count + 16
    engine = Engine(
        folder,
        device=prompts.device.type,
        dtype="bfloat16",
        skip_tokenizer_init=True,
        context_length=length,
        max_total_tokens=2 * SEQUENCES * length,
        max_running_requests=SEQUENCES,
        chunked_prefill_size=chunk,
    )
    plan, bound = engine.plan, sorted({f"{each.kind}:{each.backend}" for each in engine.plan.bindings})
    print(f"{', '.join(bound)}; graphs for batches {plan.graph_batch_sizes} and prefills {plan.graph_token_counts}")
    params = [SamplingParams(max_tokens=count, ignore_eos=True, logprobs=0, seed=seed) for seed in range(SEQUENCES)]
    outputs = engine.generate(prompts.tolist(), params)
    logprobs = [[entry.value for entry in each.logprobs] for each in outputs]
    return prompts.new_tensor([each.token_ids for each in outputs]), torch.tensor(logprobs, device=prompts.device)


def _logprobs(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def prefilled(model: Any, prompts: Tensor, tokens: Tensor) -> Tensor:
    """Return the tokens' logprobs from one pass of transformers over each whole sequence."""
    whole = torch.cat([prompts, tokens[:, :-1]], dim=1)
    logits = [model(each, use_cache=False, logits_to_keep=tokens.shape[1]).logits for each in whole.split(1)]
    return _logprobs(torch.cat(logits), tokens)


def decoded(model: Any, prompts: Tensor, tokens: Tensor) -> Tensor:
    """Return the tokens' logprobs from transformers' cached decoding of each sequence.

    The sequences run one at a time, because eager attention over the whole batch takes more than 70 GiB.
    """
    logits = []
    for prompt, following in zip(prompts.split(1), tokens[:, :-1].split(1), strict=True):
        cache = transformers.DynamicCache(config=model.config)
        steps = [
            model(inputs, past_key_values=cache, use_cache=True, logits_to_keep=1).logits
            for inputs in (prompt, *following.split(1, dim=1))
        ]
        logits.append(torch.cat(steps, dim=1))
    return _logprobs(torch.cat(logits), tokens)


def select_at_most(model: Any, topk: int) -> None:
    for layer in model.model.layers:
        if layer.self_attn.indexer is not None:
            layer.self_attn.indexer.index_topk = topk


def compare(config: dict[str, Any], device: str, count: int) -> bool:
    """Print the gaps, and return whether core agrees with transformers, by a measure that dense attention fails."""
    started, topk = time.monotonic(), config["index_topk"]

    def report(what: str, first: Tensor, second: Tensor) -> float:
        gaps = (first - second).abs()
        figures = f"mean {gaps.mean():.4f}, median {gaps.median():.4f}, most {gaps.max():.4f}"
        print(f"[{time.monotonic() - started:3.0f} s] {what:<52} {figures}", flush=True)
        return float(gaps.mean())

    print(f"transformers {transformers.__version__}, torch {torch.__version__}, {device}", flush=True)
    model = random_model(config, device)
    prompts = torch.randint(config["vocab_size"], (SEQUENCES, 2 * topk - count), device=device)
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as folder:
        write(model, config, Path(folder))
        print(
            f"[{time.monotonic() - started:3.0f} s] {SEQUENCES} x {count} tokens after {prompts.shape[1]}", flush=True
        )
        tokens, ours = sample(Path(folder), prompts, count, chunk=topk)

    with torch.no_grad():
        reference = prefilled(model, prompts, tokens)
        gap = report("core's decode against transformers' prefill", ours, reference)
        own_gap = report("transformers' decode against its prefill", decoded(model, prompts, tokens), reference)
        select_at_most(model, 2 * topk)
        dense_gap = report(
            "transformers without selection against its prefill", prefilled(model, prompts, tokens), reference
        )
        select_at_most(model, topk)
        # These two say how much of the gap is either side's own rounding.
        exact = prefilled(model.float(), prompts, tokens)
        error = report("core's decode against transformers in float32", ours, exact)
        own_error = report("transformers' prefill against itself in float32", reference, exact)
    if own_gap < own_error / 10:
        print("Here transformers rounds almost alike in decode and prefill, so its gap is no measure of BF16's noise.")
    print(f"core's error against float32 is {error / own_error:.2f} times that of transformers")
    if device == "cpu":  # A CPU sums in the same order at any batch size, so the reference's own gap can be 0.
        return error <= 2 * own_error < dense_gap
    print(f"core's gap is {gap:.4f}, and twice the reference's own is {2 * own_gap:.4f}")
    if dense_gap <= 2 * own_gap:
        print("That shows nothing, because dense attention would agree too.")
    return gap <= 2 * own_gap < dense_gap


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="rehearse on a CPU, at tiny widths")
    tiny = parser.parse_args().tiny
    agrees = compare(TINY, "cpu", 32) if tiny else compare(CUT, "cuda", 128)
    print("core agrees with transformers" if agrees else "core DOES NOT agree with transformers")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
