"""Write a checkpoint with random weights and a published model's shapes, full-size or reduced, for `compare.py`.

Both servers must load the same files: their own dummy weights would differ, and route to different experts.
"""

import argparse
import json
import shutil
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import save_file

from core.api import E4M3, torch_dtype
from core.checkpoint.metadata import read_metadata
from core.checkpoint.source import locate
from core.planning.inputs.model.checkpoint import read_draft, read_model
from core.planning.inputs.model.tensors import Expected, expected_tensors
from core.planning.inputs.plugins.registry import discover

SPREAD = 0.02
FP8_SCALE = 2**-11
FP8_SCALES = ".weight_scale_inv"
"""The name that published block-FP8 checkpoints give to their scales, of the several that core accepts."""
EMBEDDING_SCALE = 32.0
"""An embedding scale that dwarfs the layers' updates, so that an MTP layer that passes it through drafts well."""
SPLIT_BY_RANKS = ("num_attention_heads", "num_key_value_heads", "intermediate_size", "moe_intermediate_size")
EMBEDDING = "model.embed_tokens.weight"
SHARED_WITH_MTP = {
    "embed_tokens.weight": EMBEDDING,
    "shared_head.norm.weight": "model.norm.weight",
    "shared_head.head.weight": "lm_head.weight",
}


def reduced_config(config: dict, layers: int | None, ranks: int) -> dict:
    """Return a config with `layers` layers, and the heads and widths of one of `ranks` TP ranks."""
    reduced = {key: value // ranks if key in SPLIT_BY_RANKS and value else value for key, value in config.items()}
    reduced.pop("auto_map", None)
    if layers:
        reduced["num_hidden_layers"] = layers
        reduced |= {"first_k_dense_replace": 1} if "first_k_dense_replace" in reduced else {}
    return reduced


def random_tensor(name: str, expected: Expected, has_mtp: bool) -> torch.Tensor:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    noise = SPREAD * torch.randn(expected.shapes[0], device=device)
    if expected.dtype == E4M3:
        noise /= FP8_SCALE
    elif name.endswith(FP8_SCALES):
        noise.fill_(FP8_SCALE)
    elif name.endswith("norm.weight"):
        noise += 1
    elif name.endswith("correction_bias"):
        noise /= 10
    elif name.endswith("eh_proj.weight"):
        noise.div_(2).fill_diagonal_(EMBEDDING_SCALE)
    elif name == EMBEDDING and has_mtp:
        noise *= EMBEDDING_SCALE / SPREAD
    return noise.to(torch_dtype(expected.dtype or "bfloat16")).cpu()


def write_weights(folder: Path) -> None:
    """Write one safetensors file for each layer, with the tensors that core's description of the model expects."""
    registry = discover()
    target = read_model(read_metadata(str(folder), revision=None, cache_dir=None, weights=False), {}, registry)
    draft = read_draft(target, None, registry)
    files, index, outside = defaultdict(dict), {}, {}
    for model in filter(None, (target, draft)):
        if others := {each.name for each in model.formats.values()} - {"unquantized", "fp8_block"}:
            raise SystemExit(f"it writes BF16 and block FP8, and not {', '.join(others)}")
        for module, expected in expected_tensors(model.description, model.formats):
            layer = module.split(".")[2] if module.startswith("model.layers.") else None
            suffix = FP8_SCALES if FP8_SCALES in expected.suffixes else expected.suffixes[0]
            files[layer][module + suffix] = expected
    for layer in sorted(files, key=lambda each: int(each or -1)):
        tensors = {name: random_tensor(name, each, draft is not None) for name, each in files[layer].items()}
        outside = outside or tensors
        if draft and layer == str(draft.description.attentions[0].layer):
            tensors |= {f"model.layers.{layer}.{own}": outside[shared] for own, shared in SHARED_WITH_MTP.items()}
        save_file(tensors, folder / (file := f"model-{layer or 'ends'}.safetensors"), {"format": "pt"})
        index |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder; only its config and its tokenizer are read")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--layers", type=int, help="keep this many, of which DeepSeek's first is dense")
    parser.add_argument("--one-rank-in", type=int, default=1, metavar="N", help="keep one TP rank's heads and widths")
    arguments = parser.parse_args()
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists")

    published = Path(locate(arguments.model, ["config.json", "tokenizer*"], None, None).folder)
    config = json.loads((published / "config.json").read_text())
    arguments.out.mkdir(parents=True)
    (arguments.out / "config.json").write_text(
        json.dumps(reduced_config(config, arguments.layers, arguments.one_rank_in))
    )
    for file in published.glob("tokenizer*"):
        shutil.copyfile(file, arguments.out / file.name)
    torch.manual_seed(0)
    write_weights(arguments.out)


if __name__ == "__main__":
    main()
