"""Which scheme a compressed-tensors config gives a module. The rules are those of compressed-tensors 0.21."""

import pytest

from core.api import compressed_tensors_scheme

MODULE = "model.layers.1.mlp.down_proj"


def config(*targets, **fields):
    """Return a config with a group for each target. A group's `num_bits` is its position, counted from 1."""
    groups = {each: {"targets": [each], "weights": {"num_bits": bits}} for bits, each in enumerate(targets, 1)}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups, **fields}


@pytest.mark.parametrize(
    ("item", "matches"),
    [
        (MODULE, True),
        ("Linear", True),
        ("re:.*mlp", True),
        ("re:mlp", False),
        ("re:.*down$", False),
        ("down_proj", False),
        ("model.layers.1", False),
        ("Embedding", False),
    ],
)
def test_an_item_is_a_whole_name_a_class_or_an_expression_that_matches_from_the_start(item, matches):
    assert bool(compressed_tensors_scheme(config(item), MODULE)) == matches
    assert bool(compressed_tensors_scheme(config("Linear", ignore=[item]), MODULE)) != matches


@pytest.mark.parametrize(
    "targets", [("Linear", "re:.*mlp"), ("re:.*mlp", MODULE), ("re:.*mlp", "re:.*down"), ("re:.*q_proj", "Linear")]
)
def test_a_name_beats_the_alphabetically_first_expression_which_beats_the_class(targets):
    assert compressed_tensors_scheme(config(*targets), MODULE)["weights"]["num_bits"] == 2
    assert compressed_tensors_scheme(config(*reversed(targets)), MODULE)["weights"]["num_bits"] == 1


def test_a_group_without_a_format_has_that_of_the_config():
    quantization = config("Linear", MODULE)
    quantization["config_groups"][MODULE]["format"] = "float-quantized"
    formats = [compressed_tensors_scheme(quantization, each)["format"] for each in (MODULE, "other")]
    assert formats == ["float-quantized", "pack-quantized"]


def test_another_method_or_a_group_that_quantizes_only_activations_gives_no_scheme():
    assert compressed_tensors_scheme(config("Linear", quant_method="fp8"), MODULE) is None
    groups = {"group_0": {"targets": ["Linear"], "weights": None, "input_activations": {"num_bits": 8}}}
    assert compressed_tensors_scheme(config(config_groups=groups), MODULE) is None
