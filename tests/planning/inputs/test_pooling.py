"""Planning an embedding model or a cross-encoder from its config and its sentence-transformers files."""

import json
import subprocess
import sys

import pytest

from core.planning.explain.planner import run_planner
from core.planning.explain.report import to_text
from core.planning.inputs.plugins.registry import discover
from core.planning.settings import make_settings
from core.testing.models.encoders import write_pooling
from core.testing.models.families import COMMON, ENCODERS, FAMILIES

BERT, CROSS_ENCODER = ENCODERS["BertModel"], ENCODERS["BertForSequenceClassification"]
QWEN = FAMILIES["qwen3"] | {"architectures": ["Qwen3ForCausalLM"]}
DENSE = [{"type": f"sentence_transformers.models.{name}", "path": ""} for name in ("Transformer", "Pooling", "Dense")]


def plan(folder, config, files=None, **flags):
    for name, content in {"config.json": COMMON | config, **(files or {})}.items():
        (folder / name).write_text(json.dumps(content))
    settings = make_settings({"model_path": str(folder), "gpu": "h200", "is_embedding": True} | flags, {})
    return run_planner(settings, discover(), to_serve=False)


def test_an_encoder_needs_only_bidirectional_prefill_and_no_flag(tmp_path):
    write_pooling(tmp_path, {"pooling_mode_cls_token": True})
    planned = plan(tmp_path, BERT, {"sentence_bert_config.json": {"max_seq_length": 128}}, is_embedding=False)
    (attention,) = (each for each in planned.plan.bindings if each.kind == "attention")
    assert (attention.phase, attention.need.bidirectional, attention.backend) == ("prefill", True, "triton")
    assert (planned.plan.context_length, planned.plan.dtype, planned.plan.graph_batch_sizes) == (128, "float16", ())
    assert "embeddings of 64 dimensions, by cls pooling, normalized" in to_text(planned)


def test_planning_an_encoder_imports_no_torch(tmp_path):
    plan(tmp_path, BERT)
    command = [sys.executable, "-X", "importtime", "-m", "core", "plan", "--model", tmp_path, "--device", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Servable" in done.stdout
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_an_encoder_never_splits_a_text(tmp_path):
    planned = plan(tmp_path, BERT, chunked_prefill_size=32)
    assert planned.plan.chunk_size == 256
    assert "an encoder computes a text in one step" in to_text(planned)


@pytest.mark.parametrize(
    ("saved", "sigmoid"),
    [
        ({}, True),
        ({"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}, False),
        ({"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}, False),
    ],
)
def test_a_cross_encoder_takes_its_saved_activation(tmp_path, saved, sigmoid):
    assert plan(tmp_path, CROSS_ENCODER | saved).plan.model.pooling.sigmoid is sigmoid


@pytest.mark.parametrize(
    ("config", "files", "flags", "cause"),
    [
        (BERT, {"modules.json": DENSE}, {}, "lists Transformer, Pooling, Dense"),
        (BERT, {"modules.json": {}}, {}, "modules.json is not a list of modules"),
        (BERT, {"config_sentence_transformers.json": {"default_prompt_name": "x"}}, {}, "none of its prompts"),
        (BERT | {"position_embedding_type": "relative_key"}, {}, {}, "position_embedding_type"),
        (BERT, {}, {"attention_backend": "flashinfer"}, "bidirectional"),
        (BERT, {}, {"context_length": 300}, "the model has 256 positions"),
        (CROSS_ENCODER | {"num_labels": 3}, {}, {}, "num_labels is 3"),
        (QWEN | {"is_causal": False}, {}, {}, "is_causal"),
        (QWEN | {"auto_map": {"AutoModel": "own.Model"}}, {}, {}, "own model code"),
        (QWEN, {}, {"speculative_algorithm": "NGRAM"}, "--speculative-algorithm is not supported for embeddings"),
    ],
)
def test_what_would_give_other_vectors_is_refused_by_name(tmp_path, config, files, flags, cause):
    planned = plan(tmp_path, config, files, **flags)
    assert planned.plan is None
    assert cause in " ".join(to_text(planned).split())
