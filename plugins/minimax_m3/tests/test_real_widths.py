"""A dense and a sparse layer at MiniMax-M3's real widths, in bfloat16 with CUDA graphs, against transformers."""

import pytest
import torch

from core import Engine
from core.testing.models import greedy, random_prompt, write_checkpoint
from core_minimax_m3.description import FAMILY

TINY = FAMILY.tiny_configs["minimax-m3"]
TEXT = {"hidden_size": 6144, "num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128, "rotary_dim": 64}
TEXT |= {"intermediate_size": 3072, "dense_intermediate_size": 12288, "shared_intermediate_size": 3072}
TEXT |= {"num_hidden_layers": 2, "moe_layer_freq": [0, 1], "num_local_experts": 4, "num_experts_per_tok": 4}
TEXT |= {"max_position_embeddings": 16384, "sparse_attention_config": {"sparse_attention_freq": [0, 1]}}


def assert_as_close_as_transformers(folder, text, length, device):
    """Check that core strays from float32 by at most twice what transformers does, and dense attention by more."""
    model = write_checkpoint(folder, TINY, text_config=TINY["text_config"] | text).to(device)
    limits = {"context_length": 2 * length, "max_total_tokens": 4 * length, "chunked_prefill_size": length // 3}
    engine, prompt = (
        Engine(folder, device=device, dtype="bfloat16", max_running_requests=2, **limits),
        random_prompt(length),
    )
    assert bool(engine.plan.graph_batch_sizes) == (device == "cuda")
    output, _ = engine.generate([prompt, prompt[:50]], greedy(128, prompt_logprobs_from=0))
    tokens = torch.tensor([prompt + output.token_ids], device=device)

    @torch.no_grad()
    def logprobs():
        logits = model(tokens[:, :-1]).logits[0, -256:].float()
        return logits.log_softmax(-1).gather(1, tokens[0, -256:, None])[:, 0].cpu()

    def errors(found):
        """The mean error on the prompt's end, and on the decoded tokens."""
        return (found - exact).abs().view(2, 128).mean(dim=1)

    exact = logprobs()
    for parameter in model.parameters():  # The RoPE frequencies stay in float32, as when a checkpoint is loaded.
        parameter.data = parameter.data.bfloat16()
    allowed = 2 * errors(logprobs())
    model.model.language_model.layers[1].self_attn.indexer.topk_blocks = length
    ours = torch.tensor([entry.value for entry in (*output.prompt_logprobs[-128:], *output.logprobs)])
    assert (errors(ours) <= allowed).all(), (errors(ours), allowed)
    assert (allowed < (dense := errors(logprobs()))).any(), f"dense attention would pass too: {dense}, {allowed}"


@pytest.mark.gpu
@pytest.mark.usefixtures("quick_probes")
def test_bfloat16_under_graphs_is_as_close_to_float32_as_transformers_is(tmp_path):
    assert_as_close_as_transformers(tmp_path, TEXT, 6000, "cuda")
