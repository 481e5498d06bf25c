"""A plugin with a Mamba-2 decode kernel that never reads its batch on the host, so that a graph can capture it."""

import torch
from torch.nn.functional import silu, softplus

from core.api import ANY, Offer, RecurrentBackend, RecurrentKernel, hookimpl


class Decode(RecurrentKernel):
    def prepare(self, weights):
        return weights

    def run(self, weights, inputs, state, batch, out):
        need, slots, positions = self.need, batch.slots.long(), batch.prefix_lengths.long()
        state.conv[slots, positions % need.ring_size] = inputs.conv_input
        window = positions[:, None] + torch.arange(1 - need.conv_width, 1, device=out.device)
        recent = torch.where(window[..., None] >= 0, state.conv[slots[:, None], window % need.ring_size], 0)
        mixed, width = silu((recent * weights.conv.T).sum(1)), need.key_heads * need.key_dim
        x, b, c = mixed.split([out.shape[1], width, width], dim=1)
        x = x.unflatten(1, (need.heads, -1, 1))
        b, c = (each.unflatten(1, (need.key_heads, -1, 1)).repeat_interleave(need.group_size, 1) for each in (b, c))
        step = softplus(inputs.dt + weights.dt_bias)[..., None, None]
        ssm = torch.where(positions[:, None, None, None] > 0, state.ssm[slots], 0)
        state.ssm[slots] = ssm = ssm * (-step * weights.a_log.exp()[:, None, None]).exp() + step * x * b.mT
        y = (ssm @ c + weights.skip[:, None, None] * x).flatten(1) * silu(inputs.z.float())
        groups = y.unflatten(1, (need.key_heads, -1))
        out.copy_(torch.rms_norm(groups, groups.shape[2:], eps=need.norm_eps).flatten(1) * weights.norm)


@hookimpl
def core_recurrent_backends():
    free = dict.fromkeys(["device", "dtype", "key_heads", "group_size", "key_dim", "value_dim", "draft_tokens"], ANY)
    offer = Offer(variant="mamba2", phase="decode", graph="device_lengths", **free)
    return [RecurrentBackend(name=__name__, priority=-1, offers=[offer], factory=f"{__name__}:Decode")]
