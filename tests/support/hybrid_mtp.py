"""MTP layers for the hybrid families. transformers has none, so the reference is a short model of its own layers."""

import torch
from torch.nn.functional import linear, rms_norm

from core.testing.drafts import Pair
from core.testing.drafts.pairs import SMALL_VOCAB
from core.testing.drafts.references import ReferenceDraft
from core.testing.models import FAMILIES, edit_config, read_tensors, write_checkpoint, write_tensors

QWEN = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"
NEMOTRON = "mtp.layers.0.enorm", "mtp.layers.0.hnorm", "mtp.layers.0.eh_proj", "mtp.layers.1.final_layernorm"
"""The published names of the token's norm, the hidden states' norm, the projection of both, and the final norm."""


class ReferenceHybridMtp(ReferenceDraft):
    def __init__(self, target, layers, scales, join):
        super().__init__(target)
        self.layers, self.scales, self.join = layers, scales, join

    def _forward(self, tokens, hidden_states):
        config = self.layers.config
        eps = getattr(config, "layer_norm_epsilon", None) or config.rms_norm_eps
        inputs = self._target.get_input_embeddings().weight[tokens], hidden_states
        normed = [rms_norm(x, scale.shape, scale, eps) for x, scale in zip(inputs, self.scales, strict=True)]
        joined = linear(torch.cat(normed, dim=1), self.join)
        return self.layers(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0]


def write_pair(folder, family, stacked=False):
    """Write a target with a random MTP layer. With `stacked`, only that layer's experts are in one tensor."""
    config, is_qwen = FAMILIES[family], family.startswith("qwen")
    text = {**config.get("text_config", config), **SMALL_VOCAB}
    declared = {"mtp_num_hidden_layers": 1} if family.startswith("qwen3.5") else {}
    if "text_config" in config:
        target = write_checkpoint(folder, family, text_config=text | declared)
        text["model_type"] = f"{config['model_type']}_text"
    else:
        target = write_checkpoint(folder, text | declared)
    if is_qwen:
        text |= {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    else:
        text = {key: value for key, value in text.items() if key != "hybrid_override_pattern"}
        text["layers_block_type"] = ["attention", "moe"]
        edit_config(folder, num_nextn_predict_layers=1, mtp_hybrid_override_pattern="*E")
    layers = write_checkpoint(folder / "mtp", text).base_model

    written = layers.state_dict() if stacked else read_tensors(folder / "mtp")
    tensors = {f"mtp.{name[name.index('layers.') :]}": each for name, each in written.items() if "layers." in name}
    hidden = layers.config.hidden_size
    scales, join = 1 + torch.randn(2, hidden) / 4, torch.randn(hidden, 2 * hidden) / hidden**0.5
    own = *(scales - int(is_qwen)), join, (layers.norm if is_qwen else layers.norm_f).weight.detach()
    tensors |= {f"{name}.weight": each.clone() for name, each in zip(QWEN if is_qwen else NEMOTRON, own, strict=True)}
    write_tensors(folder, read_tensors(folder) | tensors)
    return Pair(folder, target, {"speculative_algorithm": "NEXTN"}, ReferenceHybridMtp(target, layers, scales, join))


def make_draft_right(folder, family):
    """Edit a pair so that the embedding outweighs every layer, in the target and in the draft, which then agree."""
    tensors, is_qwen = read_tensors(folder), family.startswith("qwen")
    token_norm, _, join, norm = (f"{name}.weight" for name in (QWEN if is_qwen else NEMOTRON))
    (embedding,) = (name for name in tensors if name.endswith(("embed_tokens.weight", "embeddings.weight")))
    tensors[embedding] *= 1e4
    tensors[token_norm].fill_(0 if is_qwen else 1)
    tensors[join] = 1e4 * torch.eye(*tensors[join].shape)
    tensors[norm] = tensors[f"{embedding.rsplit('.', 2)[0]}.{'norm' if is_qwen else 'norm_f'}.weight"].clone()
    write_tensors(folder, tensors)
