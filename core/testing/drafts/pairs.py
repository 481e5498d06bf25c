"""Write tiny targets and their draft models, with every tensor random."""

import json
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from core.embedded import Engine
from core.testing.drafts.references import (
    EPS,
    HEAD_DIM,
    HIDDEN,
    THETA,
    VOCAB,
    ReferenceDraft,
    ReferenceEagle,
    ReferenceEagle3,
    ReferenceMtp,
)
from core.testing.models.checkpoints import edit_config, read_tensors, write_checkpoint, write_tensors

CHAIN: dict[str, Any] = {"speculative_num_steps": 3}
"""Engine flags that draft a chain of three tokens."""
TREE: dict[str, Any] = {"speculative_num_steps": 3, "speculative_eagle_topk": 3, "speculative_num_draft_tokens": 9}
"""Engine flags that draft a tree of depth three, with three branches at each step."""

HEADS, KV_HEADS, INNER = 4, 2, 80
SMALL_VOCAB: dict[str, Any] = {"vocab_size": VOCAB, "eos_token_id": 0}

_Shapes = dict[str, tuple[int, ...]]


def prompt(length: int, seed: int = 0) -> list[int]:
    """Return token ids below `VOCAB`. The same length and seed always give the same prompt."""
    return random.Random(f"{length} {seed}").choices(range(VOCAB), k=length)


@dataclass
class Pair:
    """A target checkpoint, and what is needed to run it with speculative decoding."""

    folder: Path
    """The target's checkpoint."""
    target: Any
    """The target as a transformers model."""
    flags: dict[str, Any]
    """The engine flags that name the speculative algorithm and the draft's checkpoint."""
    draft: ReferenceDraft | None = None
    """The reference for the draft model. N-gram speculation and sparse MTP have none."""

    def engine(self, **flags: Any) -> Engine:
        """Start an engine on the CPU, without a tokenizer. `flags` overrides these defaults and the pair's own."""
        return Engine(self.folder, **{"device": "cpu", "skip_tokenizer_init": True} | self.flags | flags)


def _random(shapes: _Shapes) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(1)
    return {
        name: torch.randn(shape, generator=generator) * shape[-1] ** -0.5 + ("norm" in name)
        for name, shape in shapes.items()
    }


def _layer_shapes(name: str, inputs: int) -> _Shapes:
    shapes: _Shapes = {
        "self_attn.q_proj": (HEADS * HEAD_DIM, inputs),
        "self_attn.k_proj": (KV_HEADS * HEAD_DIM, inputs),
        "self_attn.v_proj": (KV_HEADS * HEAD_DIM, inputs),
        "self_attn.o_proj": (HIDDEN, HEADS * HEAD_DIM),
        "mlp.gate_proj": (INNER, HIDDEN),
        "mlp.up_proj": (INNER, HIDDEN),
        "mlp.down_proj": (HIDDEN, INNER),
        "post_attention_layernorm": (HIDDEN,),
    }
    return {f"{name}.{part}.weight": shape for part, shape in shapes.items()}


def _write_draft(
    folder: Path, tensors: dict[str, torch.Tensor], pickled: bool = False, **changes: Any
) -> dict[str, Any]:
    """Write a one-layer draft checkpoint, and return the engine flag that names it."""
    folder.mkdir(exist_ok=True)
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "vocab_size": VOCAB, "num_hidden_layers": 1}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
    rest = {"max_position_embeddings": 256, "rms_norm_eps": EPS, "rope_theta": THETA}
    (folder / "config.json").write_text(
        json.dumps({"architectures": ["LlamaForCausalLM"]} | sizes | heads | rest | changes)
    )
    if pickled:
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        save_file(tensors, folder / "model.safetensors")
    return {"speculative_draft_model_path": str(folder)}


def ngram(folder: Path, family: str = "qwen3") -> Pair:
    """Write a target for n-gram speculation, which has no draft model."""
    return Pair(folder, write_checkpoint(folder, family, **SMALL_VOCAB), {"speculative_algorithm": "NGRAM"})


def mtp(folder: Path, family: str = "deepseek-v3", **changes: Any) -> Pair:
    """Write a target whose checkpoint includes a multi-token prediction layer."""
    # transformers writes one layer too many, which the config then declares to be the MTP layer.
    layers = write_checkpoint(folder, family, **SMALL_VOCAB, **changes).config.num_hidden_layers - 1
    shapes: _Shapes = dict.fromkeys(["enorm", "hnorm", "shared_head.norm"], (HIDDEN,))
    shapes["eh_proj"] = HIDDEN, 2 * HIDDEN
    tensors = read_tensors(folder)
    copies = {"embed_tokens": tensors["model.embed_tokens.weight"], "shared_head.head": tensors["lm_head.weight"]}
    tensors |= {f"model.layers.{layers}.{name}.weight": t.clone() for name, t in (_random(shapes) | copies).items()}
    write_tensors(folder, tensors)
    edit_config(folder, num_hidden_layers=layers, num_nextn_predict_layers=1)
    target = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    # transformers' MTP model cannot run an indexer.
    draft = None if hasattr(target.config, "index_topk") else ReferenceMtp(target)
    return Pair(folder, target, {"speculative_algorithm": "NEXTN"}, draft)


def sparse_mtp(folder: Path) -> Pair:
    """Write a DeepSeek V3.2 target, with sparse attention in its MTP layer too."""
    return mtp(folder, "deepseek-v3.2")


def gqa_mtp(folder: Path) -> Pair:
    """Write a GLM-4.5 target, whose MTP layer has grouped-query attention with partial RoPE."""
    return mtp(folder, "glm-4.5")


def shared_sparse_mtp(folder: Path) -> Pair:
    """Write a GLM-5.2 target whose second layer reuses the first's picks. Its MTP layer has an indexer."""
    return mtp(folder, "glm-5.2", num_hidden_layers=3)


def eagle(folder: Path, family: str = "llama3.1") -> Pair:
    """Write a target and an EAGLE draft as the first were published: pickled, with a copy of the embedding."""
    target = write_checkpoint(folder, family, **SMALL_VOCAB)
    tensors = _random({"fc.weight": (HIDDEN, 2 * HIDDEN), "fc.bias": (HIDDEN,)} | _layer_shapes("layers.0", HIDDEN))
    tensors["embed_tokens.weight"] = target.model.embed_tokens.weight.detach()
    flags = {"speculative_algorithm": "EAGLE"} | _write_draft(folder / "draft", tensors, pickled=True)
    return Pair(folder, target, flags, ReferenceEagle(tensors, target))


def eagle3(
    folder: Path,
    family: str = "qwen3",
    block: str = "midlayer",
    aux_hidden_state_layers: Sequence[int] = (2, 4, 5),
    layers: int = 8,
    own_embedding: bool = False,
    **changes: Any,
) -> Pair:
    """Write a target with `layers` layers, and an EAGLE3 draft with a smaller vocabulary.

    `block` is the name of the draft's layer in its checkpoint. `aux_hidden_state_layers` are the target layers whose
    inputs the reference reads. `changes` overrides fields of the draft's config.
    """
    target = write_checkpoint(folder, family, **SMALL_VOCAB, num_hidden_layers=layers)
    known = torch.tensor([0, 1, 2, 4, 5, 7, 8, 9, 11])
    norms = dict.fromkeys([f"{block}.input_layernorm.weight", f"{block}.hidden_norm.weight", "norm.weight"], (HIDDEN,))
    ends: _Shapes = {
        "fc.weight": (HIDDEN, len(aux_hidden_state_layers) * HIDDEN),
        "lm_head.weight": (len(known), HIDDEN),
    }
    ends |= {"embed_tokens.weight": (VOCAB, HIDDEN)} if own_embedding else {}
    tensors = _random(ends | norms | _layer_shapes(block, 2 * HIDDEN))
    tensors |= {"d2t": known - torch.arange(len(known)), "t2d": torch.isin(torch.arange(VOCAB), known)}
    flags = _write_draft(folder / "draft", tensors, draft_vocab_size=len(known), **changes)
    return Pair(
        folder,
        target,
        flags | {"speculative_algorithm": "EAGLE3"},
        ReferenceEagle3(tensors, target, block, aux_hidden_state_layers),
    )


def eagle3_on_mla(folder: Path) -> Pair:
    """Write an MLA target and a GQA EAGLE3 draft, so that the two have different KV layouts.

    The draft's config names its auxiliary hidden-state layers, and the draft has an embedding of its own.
    """
    outputs = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 0]}}
    return eagle3(folder, "kimi-k2", "layers.0", (2, 1), layers=3, own_embedding=True, **outputs)


PAIRS: Mapping[str, Callable[[Path], Pair]] = {
    "ngram": ngram,
    "mtp": mtp,
    "sparse_mtp": sparse_mtp,
    "gqa_mtp": gqa_mtp,
    "shared_sparse_mtp": shared_sparse_mtp,
    "eagle": eagle,
    "eagle3": eagle3,
    "eagle3_on_mla": eagle3_on_mla,
}
"""Each function that writes a pair to a folder, by name."""
