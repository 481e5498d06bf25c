"""Reads the config of a BERT-like encoder, and describes its sites and tensors without torch."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import product
from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import replace

from core.api.models import (
    Config,
    Count,
    Frame,
    Heads,
    ModelDescription,
    ModelFamily,
    PlainTensor,
    Pooling,
    Positive,
    Sites,
)

_CLASSIFIER = "ForSequenceClassification"
_MODEL_TYPES = {"Bert": "bert", "Roberta": "roberta", "XLMRoberta": "xlm-roberta"}
_HEADS = ("Model", "ForMaskedLM", _CLASSIFIER)
Activation = Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu"]


@dataclass(frozen=True, slots=True, kw_only=True)
class BertShape:
    """The sizes and settings of a BERT-like model, as read from its config."""

    frame: Frame
    heads: Heads
    activation: Activation
    norm_eps: float
    first_position: int
    """The row of the position table that a text's first token takes. RoBERTa counts from after its padding token."""
    token_types: int
    classifier: tuple[str, str] | None
    """The names of a cross-encoder's two last layers, which have a tanh between them."""


def read_shape(config: Config) -> BertShape:
    config.require_value("position_embedding_type", "absolute")
    config.require_value("is_decoder", False)
    frame = Frame(*(config.require(key, Count) for key in ("hidden_size", "num_hidden_layers", "vocab_size")))
    if frame.hidden % (heads := config.require("num_attention_heads", Count)) or frame.hidden // heads % 2:
        raise config.error("num_attention_heads", f"is {heads}, which does not divide {frame.hidden} into even heads")
    is_bert = config.architecture.startswith("Bert")
    classifier = ("pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
    return BertShape(
        frame=frame,
        heads=Heads(heads, heads, frame.hidden // heads),
        activation=config.get("hidden_act", Activation, "gelu"),
        norm_eps=config.get("layer_norm_eps", Positive, 1e-12),
        first_position=0 if is_bert else config.get("pad_token_id", Annotated[int, Meta(ge=0)], 1) + 1,
        token_types=config.get("type_vocab_size", Count, 2),
        classifier=classifier if config.architecture.endswith(_CLASSIFIER) else None,
    )


def describe(config: Config, on_disk: Collection[str]) -> ModelDescription:
    shape = read_shape(config)
    sites, hidden = Sites(config, shape.frame), shape.frame.hidden
    if (positions := config.get("max_position_embeddings", Count, 512)) <= shape.first_position:
        raise config.error("max_position_embeddings", f"is {positions}, and positions start at {shape.first_position}")
    sites.tensors |= {
        "embeddings.word_embeddings.weight": PlainTensor((shape.frame.vocabulary, hidden), sharded=True),
        "embeddings.position_embeddings.weight": PlainTensor((positions, hidden)),
        "embeddings.token_type_embeddings.weight": PlainTensor((shape.token_types, hidden)),
    }
    _add_norm(sites, "embeddings")
    for layer in sites.layers:
        _add_layer(sites, shape.heads, layer, config.require("intermediate_size", Count))
    if shape.classifier:
        _add_classifier(sites, config, *shape.classifier)

    prefix = next((each for each in ("bert.", "roberta.") if any(name.startswith(each) for name in on_disk)), "")
    unused = ["cls.", "lm_head.", *([] if "pooler.dense.weight" in sites.tensors else [f"{prefix}pooler."])]
    model = sites.collected("core.models.bert.modules:Bert", positions - shape.first_position, unused)
    pooling = Pooling(modes=("cls",), scores=True) if shape.classifier else Pooling()
    return replace(model, checkpoint_prefix=prefix, pooling=pooling)


def _add_layer(sites: Sites, heads: Heads, layer: int, width: int) -> None:
    name, hidden = f"encoder.layer.{layer}", sites.hidden
    attention = heads.site(f"{name}.attention.self", layer, heads.dim**-0.5, window=0, rotary_dim=0)
    sites.attentions.append(replace(attention, causal=False))
    qkv = dict.fromkeys(["query", "key", "value"], hidden)
    sites.linear(layer, f"{attention.name}.qkv", qkv, hidden, bias=True, parallel="column")
    sites.linear(layer, f"{name}.intermediate.dense", {"dense": width}, hidden, bias=True, parallel="column")
    for output, inputs in ((f"{name}.attention.output", hidden), (f"{name}.output", width)):
        sites.linear(layer, f"{output}.dense", {"dense": hidden}, inputs, bias=True, parallel="row")
        _add_norm(sites, output)


def _add_norm(sites: Sites, parent: str) -> None:
    sites.tensors |= {f"{parent}.LayerNorm.{suffix}": PlainTensor((sites.hidden,)) for suffix in ("weight", "bias")}


def _add_classifier(sites: Sites, config: Config, dense: str, output: str) -> None:
    """Add a cross-encoder's last layers. They see one vector of each text, so they can afford float32."""
    if (labels := config.get("num_labels", Count) or len(config.get("id2label", dict, {})) or 2) != 1:
        raise config.error("num_labels", f"is {labels}; a classifier is served for reranking, which takes one label")
    for name, rows in ((dense, sites.hidden), (output, 1)):
        sites.tensors[f"{name}.weight"] = PlainTensor((rows, sites.hidden), "float32")
        sites.tensors[f"{name}.bias"] = PlainTensor((rows,), "float32")


def _tiny_config(stem: str, head: str) -> dict[str, Any]:
    config: dict[str, Any] = {"model_type": _MODEL_TYPES[stem], "architectures": [stem + head], "num_labels": 1}
    config |= {} if stem == "Bert" else {"type_vocab_size": 1, "pad_token_id": 259, "max_position_embeddings": 516}
    return config | {"hidden_act": {"Model": "gelu", "ForMaskedLM": "gelu_new", _CLASSIFIER: "relu"}[head]}


FAMILY = ModelFamily(
    name="bert",
    architectures=[stem + head for stem, head in product(_MODEL_TYPES, _HEADS)],
    describe=describe,
    tiny_configs={stem + head: _tiny_config(stem, head) for stem, head in product(_MODEL_TYPES, _HEADS)},
)
