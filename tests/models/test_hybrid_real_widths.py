"""Four layers of Qwen3.5-35B-A3B and an MTP layer, in BF16 with random weights, against transformers."""

import json

import pytest
import torch
from safetensors.torch import save_file

from core import Engine
from core.testing.drafts import CHAIN
from core.testing.models import greedy
from core.testing.models.checkpoints import bfloat16_model

# The widths are the published ones. There are 64 experts of 256, and 32,768 tokens of 248,320.
REAL = {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 4,
    "mtp_num_hidden_layers": 1,
    "vocab_size": 32768,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "max_position_embeddings": 2048,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
TINY = REAL | {"vocab_size": 2048, "hidden_size": 128, "num_attention_heads": 4, "num_experts": 16}
TINY |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
TINY |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
EMBEDDING = 4.0
"""The embeddings' spread. The layers add about a third as much, so a draft that ignores them is often right."""


@torch.no_grad()
def random_model(config, device):
    model = bfloat16_model(config, device)
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1:
            tensor.normal_(0, EMBEDDING if "embed_tokens" in name else tensor.shape[-1] ** -0.5)
        else:
            tensor.normal_(-4 if name.endswith("A_log") else float("linear_attn.norm" in name), 0.1)
    return model.eval()


def write(model, config, folder):
    """Write the model with an MTP layer: a copy of its last layer, on little but the next token's embedding."""
    tensors, hidden = model.state_dict(), config["hidden_size"]
    tensors |= model.model.layers[-1].state_dict(prefix="mtp.layers.0.")
    tensors["mtp.norm.weight"] = tensors["model.norm.weight"]
    tensors |= {f"mtp.pre_fc_norm_{name}.weight": torch.zeros(hidden) for name in ("embedding", "hidden")}
    tensors["mtp.fc.weight"] = (torch.randn(hidden, 2 * hidden) * 0.002).fill_diagonal_(EMBEDDING)
    on_host = {name: each.to("cpu", torch.bfloat16, copy=True) for name, each in tensors.items()}
    save_file(on_host, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


@torch.no_grad()
def scored(model, prompts, outputs):
    """Return transformers' logprob of each generated token, and of the likeliest token at its position."""
    chosen, best = [], []
    for prompt, output in zip(prompts, outputs, strict=True):
        tokens, count = torch.tensor([prompt + output.token_ids], device=model.device), len(output.token_ids)
        logprobs = model(tokens[:, :-1], use_cache=False, logits_to_keep=count).logits[0].float().log_softmax(-1)
        chosen.append(logprobs.gather(1, tokens[0, -count:, None])[:, 0])
        best.append(logprobs.amax(1))
    return torch.cat(chosen).cpu(), torch.cat(best).cpu()


@pytest.mark.parametrize(
    ("config", "device", "chunk", "count"),
    [
        pytest.param(REAL, "cuda", 512, 48, marks=pytest.mark.gpu, id="real"),
        pytest.param(TINY, "cpu", 128, 16, marks=pytest.mark.slow, id="rehearsal"),
    ],
)
def test_a_qwen3_5_moe_with_mtp_strays_from_float32_no_further_than_transformers(
    config, device, chunk, count, tmp_path
):
    model = random_model(config, device)
    write(model, config, tmp_path)
    flags = {"attention_backend": "triton", "moe_runner_backend": "triton"} if device == "cuda" else {}
    flags |= {"chunked_prefill_size": chunk, "max_total_tokens": 8192, "max_running_requests": 4, **CHAIN}
    flags["speculative_draft_length"] = "fixed"  # Otherwise the count of accepted tokens would depend on timings.
    engine = Engine(
        tmp_path, device=device, dtype="bfloat16", skip_tokenizer_init=True, speculative_algorithm="NEXTN", **flags
    )
    assert bool(engine.plan.graph_batch_sizes) == (device == "cuda")

    prompts = [torch.randint(config["vocab_size"], (length,)).tolist() for length in (2 * chunk + 37, 65, chunk)]
    outputs = engine.generate(prompts, greedy(count))
    prompts.append(prompts[0] + outputs[0].token_ids + [7])  # The next turn resumes from a snapshot.
    outputs += engine.generate(prompts[-1:], greedy(count))
    ours = torch.tensor([entry.value for output in outputs for entry in output.logprobs])
    accepted = sum(output.accepted_draft_tokens for output in outputs)

    theirs, _ = scored(model, prompts, outputs)
    exact, best = scored(model.float(), prompts, outputs)
    forgetful, _ = scored(model, [prompt[-4:] for prompt in prompts], outputs)
    error, own_error, if_lost = ((each - exact).abs().mean().item() for each in (ours, theirs, forgetful))
    print(f"mean logprob error: {error:.4f}, transformers in BF16 {own_error:.4f}, without the prompt {if_lost:.4f}")
    print(f"{accepted} of {len(ours)} tokens came from the draft, and {outputs[-1].cached_tokens} from the cache")
    assert error < 2 * own_error < if_lost / 2
    assert (best - exact).mean() < 2 * own_error, "the tokens are not the greedy ones"
    assert accepted > len(ours) // 10 and outputs[-1].cached_tokens >= 2 * chunk
