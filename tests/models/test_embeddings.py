"""Embedding models and cross-encoders, compared with transformers and, where it is installed, sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from core import CoreError, Engine, RequestError
from core.engine.worker.startup.build import build_pooling
from core.offline import embedder
from core.testing.models import FAMILIES, plan_for, random_prompt, write_checkpoint
from core.testing.models.checkpoints import edit_config, read_tensors, write_tensors
from core.testing.models.encoders import hidden_states, pair_logits, write_encoder, write_pooling
from core.testing.models.families import ENCODERS
from core.testing.models.ranks import embed
from tests.support.stacks import as_on_a_gpu

pytestmark = pytest.mark.usefixtures("quick_probes")

CPU = {"device": "cpu"}
TEXTS = ["a", "Packed, not padded.", "same length", "SAME LENGTH", "long " * 30, "Mixed Case and 123"]
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def all_modes(states):
    ranks = torch.arange(1.0, len(states) + 1)
    means = [states.mean(0), states.sum(0) / len(states) ** 0.5, ranks @ states / ranks.sum()]
    return torch.cat([states[0], states.amax(0), *means, states[-1]])


def means(oracle, inputs):
    return torch.stack([hidden_states(oracle, each).mean(0) for each in inputs])


def unit(vectors):
    return torch.nn.functional.normalize(vectors)


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(torch.as_tensor(actual), torch.as_tensor(expected), atol=tolerance, rtol=0)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    oracle = write_encoder(folder := tmp_path_factory.mktemp("bert"), ENCODERS["BertModel"])
    write_pooling(folder, {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": True})
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 160, "do_lower_case": True}))
    prompts = {"query": "q: ", "passage": "p: "}
    (folder / "config_sentence_transformers.json").write_text(json.dumps({"prompts": prompts}))
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def expected(texts):
        return unit(
            means(oracle, [tokenizer(each.lower(), truncation=True, max_length=160).input_ids for each in texts])
        )

    return folder, expected


@pytest.fixture(scope="module")
def engine(bert):
    return Engine(bert[0], **CPU, chunked_prefill_size=160, max_running_requests=4)


def test_packed_texts_match_transformers(bert, engine):
    assert_close(engine.embed(TEXTS), bert[1](TEXTS))
    assert engine.embed([]).shape == (0, 64)


def test_prompts_dimensions_and_truncation(bert, engine):
    assert_close(engine.embed(TEXTS[:2], prompt_name="query"), bert[1]([f"q: {each}" for each in TEXTS[:2]]))
    assert_close(engine.embed(TEXTS, dimensions=7), unit(bert[1](TEXTS)[:, :7]))
    assert_close(engine.embed(["xyz" * 99, "ab" * 2**16], truncate=True), bert[1](["xyz" * 99, "ab" * 99]))


def test_an_embedding_model_reranks_by_cosine_with_its_prompts(bert, engine):
    documents = bert[1]([f"p: {each}" for each in TEXTS])
    assert_close(engine.rerank("what", TEXTS), documents @ bert[1](["q: what"])[0])


def test_a_late_bad_input_is_named_and_leaves_the_engine_usable(bert, engine, monkeypatch):
    monkeypatch.setattr(embedder, "_TOKENIZED_AT_ONCE", 2)
    with pytest.raises(RequestError, match=r"160 tokens, but inputs\[6\] has 161 tokens"):
        engine.embed([*TEXTS, "x" * 159])
    assert_close(engine.embed(TEXTS), bert[1](TEXTS))


def test_a_large_batch_is_tokenized_in_parts_and_only_up_to_a_bad_input(bert, engine, monkeypatch):
    monkeypatch.setattr("core.text.embedding._BATCH_CHARACTERS", 4)
    assert_close(engine.embed(TEXTS), bert[1](TEXTS))
    with pytest.raises(RequestError, match=r"inputs\[0\] has 161 tokens"):
        engine.embed(["x" * 159, "\ud800"])  # Tokenizing the second would raise another error.


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda engine: engine.embed("one"), "list of inputs"),
        (lambda engine: engine.embed([[1], []]), r"inputs\[1\] is empty"),
        (lambda engine: engine.embed([[260]]), "token id outside 0 to 259"),
        (lambda engine: engine.embed([None]), "token ids"),
        (lambda engine: engine.embed(["\ud800"]), "surrogate"),
        (lambda engine: engine.embed(["a"], dimensions=65), "from 1 to 64"),
        (lambda engine: engine.embed(["a"], prompt_name="title"), "has 'query', 'passage'"),
        (lambda engine: engine.rerank("a", "b"), "list of texts"),
        (lambda engine: engine.generate(["a"]), "embedding model, and does not generate"),
        (lambda engine: engine.stream("a"), "embedding model, and does not generate"),
    ],
)
def test_bad_calls_are_refused(engine, call, message):
    with pytest.raises(RequestError, match=message):
        call(engine)


@pytest.mark.parametrize("name", ["BertForSequenceClassification", "XLMRobertaForSequenceClassification"])
def test_a_cross_encoder_scores_pairs_and_cuts_the_longer_text_first(name, tmp_path):
    oracle = write_encoder(tmp_path, ENCODERS[name])
    engine = Engine(tmp_path, **CPU, context_length=40)
    for query in ("short", "a query of 24 characters", TEXTS[4]):
        documents = [*TEXTS, "", "as long as the query is."]
        logits = pair_logits(oracle, tmp_path, query, documents, truncation="longest_first", max_length=40)
        assert_close(engine.rerank(query, documents, truncate=True), logits.sigmoid())
    with pytest.raises(RequestError, match="cross-encoder"):
        engine.embed(["a"])
    engine.shutdown()
    with pytest.raises(CoreError, match="shut down"):
        engine.rerank("a", ["b"])


def test_a_decoder_without_its_head_pools_across_chunks_in_every_mode(tmp_path):
    oracle = write_checkpoint(tmp_path, "qwen3")
    stored = read_tensors(tmp_path)
    write_tensors(tmp_path, {name.removeprefix("model."): stored[name] for name in stored if "lm_head" not in name})
    edit_config(tmp_path, architectures=["Qwen3Model"])
    write_pooling(tmp_path, {"embedding_dimension": 64, "pooling_mode": MODES}, normalize=False)
    inputs = [random_prompt(length) for length in (1, 70, 32, 33, 5, 5)]
    engine = Engine(tmp_path, **CPU, is_embedding=True, chunked_prefill_size=32)
    assert_close(engine.embed(inputs), torch.stack([all_modes(hidden_states(oracle, each)) for each in inputs]), 3e-4)


def test_an_old_checkpoint_with_a_prefix_runs_on_two_ranks(tmp_path):
    oracle = write_encoder(tmp_path, ENCODERS["BertForMaskedLM"])
    renamed = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): tensor
        for name, tensor in read_tensors(tmp_path).items()
    }
    write_tensors(tmp_path, renamed)
    inputs = [random_prompt(19), random_prompt(3)]
    assert_close(embed(plan_for(tmp_path, tp_size=2), inputs), means(oracle, inputs))


def test_triton_kernels_with_overlap_match_transformers(bert, monkeypatch):
    monkeypatch.setattr(embedder, "build_pooling", lambda plan: build_pooling(as_on_a_gpu(plan)))
    engine = Engine(bert[0], dtype="float32", chunked_prefill_size=160)
    assert_close(engine.embed(TEXTS[1:5]), bert[1](TEXTS[1:5]))


def test_a_text_that_is_not_finite_fails_and_leaves_no_nan_in_the_pool(bert, tmp_path):
    shutil.copytree(bert[0], tmp_path, dirs_exist_ok=True)
    tensors = read_tensors(tmp_path)
    tensors["embeddings.word_embeddings.weight"][200] = torch.nan
    write_tensors(tmp_path, tensors)
    engine = Engine(tmp_path, **CPU)
    with pytest.raises(CoreError, match="input 1 failed: the model's output was not finite"):
        engine.embed(["a", [200] * 40])
    assert_close(engine.embed(["a"]), bert[1](["a"]))
    assert all(cache.keys.isfinite().all() for cache in engine._embedder._loop._runner._caches[0].values())


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("auto", 5e-3), ("float32", 1e-4)])
def test_under_graphs_an_encoder_and_a_cross_encoder_match_transformers(bert, tmp_path, dtype, tolerance):
    flags = {"dtype": dtype, "chunked_prefill_size": 256, "max_running_requests": 8}
    engine = Engine(bert[0], **flags)
    assert engine.plan.overlap and engine.plan.graph_token_counts
    assert_close(engine.embed(TEXTS * 5), bert[1](TEXTS * 5), tolerance)
    oracle = write_encoder(tmp_path, ENCODERS["BertForSequenceClassification"])
    expected = pair_logits(oracle, tmp_path, "what", TEXTS * 5).sigmoid()
    assert_close(Engine(tmp_path, **flags).rerank("what", TEXTS * 5), expected, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_its_last_hidden_state_or_is_refused(family, tiny):
    folder, oracle = tiny(family)
    try:
        engine = Engine(folder, **CPU, is_embedding=True, skip_tokenizer_init=True, chunked_prefill_size=32)
    except CoreError as refusal:
        assert "--is-embedding does not support" in str(refusal)
        assert any(kind in str(refusal) for kind in ("mla layers", "gated_delta layers", "mamba2 layers"))
        return
    inputs = [random_prompt(length) for length in (3, 50, 20)]
    assert_close(engine.embed(inputs), unit(torch.stack([hidden_states(oracle, each)[-1] for each in inputs])))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "qwen3"])
def test_a_model_that_sentence_transformers_saved_matches_it(kind, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    if kind == "bert":
        write_encoder(tmp_path / "base", ENCODERS["XLMRobertaModel"])
    else:
        write_encoder(tmp_path / "base", FAMILIES["qwen3"] | {"architectures": ["Qwen3Model"]})
    write_pooling(tmp_path / "base", {"embedding_dimension": 64, "pooling_mode": MODES})
    theirs = library.SentenceTransformer(str(tmp_path / "base"), **CPU, prompts={"query": "q: "})
    theirs.max_seq_length = 48
    theirs.save(str(tmp_path / "saved"), create_model_card=False)
    ours = Engine(tmp_path / "saved", **CPU, is_embedding=True).embed(TEXTS, prompt_name="query", truncate=True)
    assert_close(ours, theirs.encode(TEXTS, prompt_name="query"))


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"]
)
def test_published_models_match_sentence_transformers(name):
    library, engine = pytest.importorskip("sentence_transformers"), Engine(name, **CPU, allow_auto_truncate=True)
    texts = ["", " Café  naïve 北京 🙂 [SEP] ", "Berlin has 3.5 million people.", "A long text goes on. " * 100]
    if engine.plan.model.pooling.scores:
        expected = library.CrossEncoder(name, **CPU).predict([(texts[2], each) for each in texts], batch_size=1)
        assert_close(engine.rerank(texts[2], texts), expected)
    else:
        assert (
            np.abs(engine.embed(texts) - library.SentenceTransformer(name, **CPU).encode(texts, batch_size=1)).max()
            < 1e-4
        )
