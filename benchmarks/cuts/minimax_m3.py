"""MiniMax-M3 in BF16: a dense layer, and three MoE layers with block-sparse attention. It has 16 experts of 128."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from core.testing.models.checkpoints import bfloat16_model
from cuts import Config, Cut, with_a_module_per_expert

SPARSE: Config = {
    "sparse_attention_freq": [0, 1, 1, 1],
    "sparse_num_index_heads": 4,
    "sparse_index_dim": 128,
    "sparse_block_size": 128,
    "sparse_topk_blocks": 16,
}
TEXT: Config = {
    "num_hidden_layers": 4,
    "moe_layer_freq": [0, 1, 1, 1],
    "vocab_size": 32768,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "num_local_experts": 16,
    "num_experts_per_tok": 4,
    "hidden_size": 6144,
    "intermediate_size": 3072,
    "dense_intermediate_size": 12288,
    "shared_intermediate_size": 3072,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "partial_rotary_factor": 0.5,
    "rope_theta": 5_000_000,
    "max_position_embeddings": 8192,
    "sparse_attention_config": SPARSE,
}
TINY_TEXT: Config = TEXT | {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 64,
    "dense_intermediate_size": 256,
    "shared_intermediate_size": 64,
    "num_attention_heads": 8,
    "head_dim": 32,
    "sparse_attention_config": SPARSE | {"sparse_index_dim": 32, "sparse_block_size": 4},
}
OUTER: Config = {"architectures": ["MiniMaxM3SparseForConditionalGeneration"], "model_type": "minimax_m3_vl"}


def selected_tokens(config: Config) -> int:
    sparse = config["text_config"]["sparse_attention_config"]
    return int(sparse["sparse_topk_blocks"] * sparse["sparse_block_size"])


def adjust(model: Any, config: Config) -> None:
    """Centre the norms, which add 1, and enlarge attention's output, an average of many random values."""
    for name, tensor in model.named_parameters():
        if name.endswith("norm.weight"):
            tensor.sub_(1)
        elif name.endswith("o_proj.weight"):
            tensor.mul_(selected_tokens(config) ** 0.5 / 8)


def as_published(model: Any, config: Config) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in with_a_module_per_expert(model, config):
        name = f"language_model.{name}".replace(".indexer.", ".index_").replace("gate.e_score", "e_score")
        if ".mlp.gate_up_proj" not in name and ".mlp.down_proj" not in name:
            name = name.replace(".mlp.", ".block_sparse_moe.")
        if ".experts." in name:
            yield name.replace("gate_proj", "w1").replace("down_proj", "w2").replace("up_proj", "w3"), tensor
        elif "gate_up_proj" in name:
            yield from zip((name.replace("gate_up", each) for each in ("gate", "up")), tensor.chunk(2), strict=True)
        else:
            yield name, tensor


@contextmanager
def without_selection(model: Any) -> Iterator[None]:
    indexers = [layer.self_attn.indexer for layer in model.model.layers[1:]]
    for indexer in indexers:
        indexer.topk_blocks *= 2
    yield
    for indexer in indexers:
        indexer.topk_blocks //= 2


CUT = Cut(
    config=OUTER | {"text_config": TEXT},
    tiny=OUTER | {"text_config": TINY_TEXT},
    length=lambda config: 2 * selected_tokens(config),
    reference=lambda config, device: bfloat16_model(
        config["text_config"] | {"model_type": "minimax_m3_vl_text"}, device
    ),
    adjust=adjust,
    tensors=as_published,
    faults={"without selection": without_selection},
)
