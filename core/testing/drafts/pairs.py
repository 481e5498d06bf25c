# mypy: ignore-errors
"""Tiny drafts with every tensor random, each beside a plain implementation that keeps no cache."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

from core import Engine
from core.testing.models.checkpoints import edit_config, write_checkpoint
from core.testing.models.quantized import read_tensors, write_tensors

# So few that a random draft is often right.
VOCAB = 12
HIDDEN, HEADS, KV_HEADS, HEAD_DIM, INNER, EPS, THETA = 64, 4, 2, 16, 80, 1e-2, 300.0
SMALL_VOCAB = {"vocab_size": VOCAB, "eos_token_id": 0}
CHAIN = {"speculative_num_steps": 3}
TREE = {"speculative_num_steps": 3, "speculative_eagle_topk": 3, "speculative_num_draft_tokens": 9}


def prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(VOCAB), k=length)


@dataclass
class Pair:
    folder: Path
    target: torch.nn.Module
    flags: dict
    draft: object = None

    def engine(self, **flags):
        return Engine(self.folder, **{"device": "cpu", "skip_tokenizer_init": True} | self.flags | flags)


class PlainEagle:
    def __init__(self, tensors, target):
        self.w, self.target = tensors, target

    def project(self, tokens):
        return self.target.model(torch.tensor([tokens])).last_hidden_state[0]

    def __call__(self, tokens, hidden_states):
        x = linear(torch.cat([self.embed(tokens), hidden_states], dim=1), self.w["fc.weight"], self.w["fc.bias"])
        return self.block("layers.0", x, x)

    def logits(self, hidden_states):
        return self.target.lm_head(hidden_states)

    def target_token(self, token):
        return token

    def embed(self, tokens):
        return self.w.get("embed_tokens.weight", self.target.model.embed_tokens.weight)[tokens]

    def norm(self, name, x):
        return rms_norm(x, [x.shape[-1]], self.w[f"{name}.weight"], EPS)

    def block(self, name, x, residual):
        def through(part, inputs):
            return linear(inputs, self.w[f"{name}.{part}_proj.weight"])

        def rotated(heads):
            angles = torch.arange(len(x))[:, None] * THETA ** (-torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
            turned = torch.complex(*heads.chunk(2, dim=-1)) * torch.polar(torch.ones(()), angles)
            return torch.cat([turned.real, turned.imag], dim=-1)

        q, k, v = (through(f"self_attn.{part}", x).view(len(x), -1, HEAD_DIM).transpose(0, 1) for part in "qkv")
        attended = scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
        stream = residual + through("self_attn.o", attended.transpose(0, 1).flatten(1))
        normed = self.norm(f"{name}.post_attention_layernorm", stream)
        return stream + through("mlp.down", silu(through("mlp.gate", normed)) * through("mlp.up", normed))


class PlainEagle3(PlainEagle):
    def __init__(self, tensors, target, block, aux_hidden_state_layers):
        super().__init__(tensors, target)
        self.name, self.aux_hidden_state_layers = block, aux_hidden_state_layers

    def project(self, tokens):
        entering = self.target(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        return linear(
            torch.cat([entering[layer][0] for layer in self.aux_hidden_state_layers], dim=1), self.w["fc.weight"]
        )

    def __call__(self, tokens, hidden_states):
        embedded = self.norm(f"{self.name}.input_layernorm", self.embed(tokens))
        return self.block(
            self.name, torch.cat([embedded, self.norm(f"{self.name}.hidden_norm", hidden_states)], 1), hidden_states
        )

    def logits(self, hidden_states):
        return linear(self.norm("norm", hidden_states), self.w["lm_head.weight"])

    def target_token(self, token):
        return token + int(self.w["d2t"][token])


class TransformersMtp(PlainEagle):
    def __init__(self, target):
        target._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{target.config.num_hidden_layers}.*"]
        self.target, self.model = target, MtpModel.from_pretrained(target)

    def __call__(self, tokens, hidden_states):
        positions, cache = torch.arange(len(tokens))[None], MtpCache(config=self.model.config)
        return self.model.forward_layer(0, hidden_states[None], positions, cache, input_ids=torch.tensor([tokens]))[0]


def _random(shapes):
    generator = torch.Generator().manual_seed(1)
    return {
        name: torch.randn(shape, generator=generator) * shape[-1] ** -0.5 + ("norm" in name)
        for name, shape in shapes.items()
    }


def _block_shapes(name, inputs):
    shapes = {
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


def write_draft(folder, tensors, pickled=False, **changes):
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


def ngram(folder, family="qwen3"):
    return Pair(folder, write_checkpoint(folder, family, **SMALL_VOCAB), {"speculative_algorithm": "NGRAM"})


def mtp(folder, family="deepseek-v3"):
    """transformers writes one layer too many, which the config then calls the draft."""
    layers = write_checkpoint(folder, family, **SMALL_VOCAB).config.num_hidden_layers - 1
    shapes = dict.fromkeys(["enorm", "hnorm", "shared_head.norm"], (HIDDEN,)) | {"eh_proj": (HIDDEN, 2 * HIDDEN)}
    tensors = read_tensors(folder)
    copies = {"embed_tokens": tensors["model.embed_tokens.weight"], "shared_head.head": tensors["lm_head.weight"]}
    tensors |= {f"model.layers.{layers}.{name}.weight": t.clone() for name, t in (_random(shapes) | copies).items()}
    write_tensors(folder, tensors)
    edit_config(folder, num_hidden_layers=layers, num_nextn_predict_layers=1)
    target = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    # transformers' MTP model cannot run an indexer.
    draft = None if family == "deepseek-v3.2" else TransformersMtp(target)
    return Pair(folder, target, {"speculative_algorithm": "NEXTN"}, draft)


def sparse_mtp(folder):
    return mtp(folder, "deepseek-v3.2")


def eagle(folder, family="llama3.1"):
    """In `pytorch_model.bin`, with its own copy of the embedding, as the first ones were published."""
    target = write_checkpoint(folder, family, **SMALL_VOCAB)
    tensors = _random({"fc.weight": (HIDDEN, 2 * HIDDEN), "fc.bias": (HIDDEN,)} | _block_shapes("layers.0", HIDDEN))
    tensors["embed_tokens.weight"] = target.model.embed_tokens.weight.detach()
    flags = {"speculative_algorithm": "EAGLE"} | write_draft(folder / "draft", tensors, pickled=True)
    return Pair(folder, target, flags, PlainEagle(tensors, target))


def eagle3(
    folder,
    family="qwen3",
    block="midlayer",
    aux_hidden_state_layers=(2, 4, 5),
    layers=8,
    own_embedding=False,
    **changes,
):
    target = write_checkpoint(folder, family, **SMALL_VOCAB, num_hidden_layers=layers)
    known = torch.tensor([0, 1, 2, 4, 5, 7, 8, 9, 11])
    norms = dict.fromkeys([f"{block}.input_layernorm.weight", f"{block}.hidden_norm.weight", "norm.weight"], (HIDDEN,))
    ends = {"fc.weight": (HIDDEN, len(aux_hidden_state_layers) * HIDDEN), "lm_head.weight": (len(known), HIDDEN)}
    ends |= {"embed_tokens.weight": (VOCAB, HIDDEN)} if own_embedding else {}
    tensors = _random(ends | norms | _block_shapes(block, 2 * HIDDEN))
    tensors |= {"d2t": known - torch.arange(len(known)), "t2d": torch.isin(torch.arange(VOCAB), known)}
    flags = write_draft(folder / "draft", tensors, draft_vocab_size=len(known), **changes)
    return Pair(
        folder,
        target,
        flags | {"speculative_algorithm": "EAGLE3"},
        PlainEagle3(tensors, target, block, aux_hidden_state_layers),
    )


def eagle3_on_mla(folder):
    """The two models have caches of different layouts. The draft names its taps, and has its own embedding."""
    outputs = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 0]}}
    return eagle3(folder, "kimi-k2", "layers.0", (2, 1), layers=3, own_embedding=True, **outputs)


PAIRS = {each.__name__: each for each in (ngram, mtp, sparse_mtp, eagle, eagle3, eagle3_on_mla)}
