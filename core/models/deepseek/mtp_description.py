"""Describes the sites and tensors of DeepSeek's multi-token prediction (MTP) layer, without torch."""

from collections.abc import Collection

from core.api.models import Config, DraftFamily, ModelDescription, Sites, describe_mtp, mtp_prefix
from core.models.deepseek.description import add_layer
from core.models.deepseek.shape import DEEPSEEK, GLM, read_shape


def describe(config: Config, on_disk: Collection[str], target: ModelDescription) -> ModelDescription:
    shape, sites = read_shape(config), Sites(config)
    add_layer(sites, config, shape, shape.layers)
    return describe_mtp(sites, "core.models.deepseek.modules:build_draft", shape.rope.max_positions)


FAMILY = DraftFamily(
    name="deepseek_mtp",
    architectures=(*DEEPSEEK, *GLM),
    kinds={"mtp": "an MTP layer in the target"},
    describe=describe,
    prefix_in_target=mtp_prefix,
)
