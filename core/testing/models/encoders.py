"""Write tiny encoders and their sentence-transformers files, and compute their vectors with transformers."""

import json
import string
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import Tensor

from core.testing.models.families import COMMON

_FRAMES = {
    True: ("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"),
    False: ("[CLS] $A [SEP]", "[CLS] $A [SEP] [SEP] $B [SEP]"),
}
"""The templates for one text and for a pair: BERT's if the model has token types, and otherwise RoBERTa's."""


def write_encoder(folder: Path, config: Mapping[str, Any]) -> Any:
    """Write a tiny model of the config's architecture, with a tokenizer, and return the transformers model."""
    fields = COMMON | dict(config)
    torch.manual_seed(0)
    described = transformers.AutoConfig.for_model(**fields, attn_implementation="eager")
    model = getattr(transformers, fields["architectures"][0])(described).eval()
    for name, tensor in model.state_dict().items():
        tensor.normal_(float(name.lower().endswith("norm.weight")), 1.2 * described.hidden_size**-0.5)
    model.save_pretrained(folder)
    _write_tokenizer(folder, has_types=getattr(described, "type_vocab_size", 1) > 1)
    return model


def _write_tokenizer(folder: Path, has_types: bool) -> None:
    """Write a tokenizer with one token for each printable character."""
    pieces = {piece: token for token, piece in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *string.printable])}
    tokenizer = Tokenizer(models.WordLevel(pieces, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    special = [(piece, pieces[piece]) for piece in ("[CLS]", "[SEP]")]
    tokenizer.post_processor = processors.TemplateProcessing(*_FRAMES[has_types], special)
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * has_types]
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="[PAD]", model_input_names=inputs
    )
    wrapped.save_pretrained(folder)


def write_pooling(folder: Path, pooling: Mapping[str, Any], normalize: bool = True) -> None:
    """Write the files with which sentence-transformers gives a model a `Pooling` module, and perhaps a `Normalize`."""
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if normalize else {})
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
        for index, (name, path) in enumerate(paths.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps(dict(pooling)))


@torch.no_grad()
def hidden_states(oracle: Any, tokens: Sequence[int]) -> Tensor:
    """Return transformers' final hidden states for one text, `[tokens, hidden]`."""
    states: Tensor = oracle.base_model(torch.tensor([tokens])).last_hidden_state[0]
    return states


@torch.no_grad()
def pair_logits(oracle: Any, folder: Path, query: str, documents: Sequence[str], **tokenizing: Any) -> Tensor:
    """Return a cross-encoder's logit for each document, from transformers' model and tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    pairs = (tokenizer([query], [each], return_tensors="pt", **tokenizing) for each in documents)
    return torch.cat([oracle(**each).logits[0] for each in pairs])
