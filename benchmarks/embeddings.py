"""Compares `Engine.embed` and `Engine.rerank` with sentence-transformers: the same results, and the speed of each.

    python benchmarks/embeddings.py                      # The published models, which it downloads.
    python benchmarks/embeddings.py --random             # Random weights of their shapes, with no network.
    OMP_NUM_THREADS=1 RAYON_NUM_THREADS=1 python benchmarks/embeddings.py --cpu-seconds --texts 256

Both sides get a list of texts and return an array, so tokenizing is timed too. Both run in core's dtype, and
sentence-transformers also at each of `--batch-sizes`. The difference is from its float32 results.
"""

import argparse
import json
import random
import re
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from core import Engine
from core.testing.models.encoders import write_pooling

MODELS = {  # The architecture, its layers, and the longest input.
    "sentence-transformers/all-MiniLM-L6-v2": ("BertModel", 6, 256),
    "intfloat/e5-small-v2": ("BertModel", 12, 512),
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("BertForSequenceClassification", 6, 512),
}
SHAPE = {"vocab_size": 30522, "hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536}
WORDS = " ".join(topics.values()).split()
"""English prose that every Python has: its own reference manual."""
QUERY = "How does an exception leave a with statement?"
COMPARED = 256


def corpus(count: int) -> list[str]:
    """Return passages whose lengths in words are log-normal around 40, from one word to more than any model takes."""
    rng, texts = random.Random(0), []
    for _ in range(count):
        length = min(max(int(rng.lognormvariate(3.7, 0.9)), 1), 500)
        start = rng.randrange(len(WORDS) - length)
        texts.append(" ".join(WORDS[start : start + length]))
    return texts


def write_random(folder: Path, architecture: str, layers: int, longest: int) -> None:
    """Write a model with random weights, and a WordPiece tokenizer whose vocabulary is the corpus's words."""
    pieces = sorted(set(re.findall(r"[a-z0-9]+|\S", " ".join([*WORDS, QUERY]).lower())))
    vocabulary = {piece: n for n, piece in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces])}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=512).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.BertConfig(**SHAPE, num_hidden_layers=layers, num_labels=1, initializer_range=0.05)
    getattr(transformers, architecture)(config).save_pretrained(folder)
    if architecture == "BertModel":
        write_pooling(folder, {"word_embedding_dimension": SHAPE["hidden_size"], "pooling_mode_mean_tokens": True})
        (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": longest}))


def compare(name: str, path: str, texts: list[str], options: argparse.Namespace) -> None:
    clock, scores = time.process_time if options.cpu_seconds else time.perf_counter, MODELS[name][0] != "BertModel"

    def rate(run: Callable[[list[str]], Any]) -> float:
        """Return the best of the repeats, in texts a second. Both sides return only when the device has finished."""
        run(texts[: len(texts) // 8])
        seconds = []
        for _ in range(options.repeats):
            began = clock()
            run(texts)
            seconds.append(clock() - began)
        return len(texts) / min(seconds)

    began = time.perf_counter()
    engine = Engine(path, dtype=options.dtype, allow_auto_truncate=True)
    started, plan = time.perf_counter() - began, engine.plan
    theirs: Any = (CrossEncoder if scores else SentenceTransformer)(path, device="cuda" if plan.on_gpu else "cpu")

    def run_ours(given: list[str]) -> Any:
        return engine.rerank(QUERY, given) if scores else engine.embed(given)

    def run_theirs(given: list[str], batch_size: int = 32) -> Any:
        run, inputs = (theirs.predict, [(QUERY, each) for each in given]) if scores else (theirs.encode, given)
        return run(inputs, batch_size=batch_size, show_progress_bar=False)

    expected = run_theirs(sample := texts[: min(COMPARED, len(texts) // 2)])
    gaps = f"differs by {np.abs(run_ours(sample) - expected).max():.1e}"
    if plan.dtype != "float32":
        theirs.to(getattr(torch, plan.dtype))
        gaps += f" (its own {plan.dtype} by {np.abs(run_theirs(sample) - expected).max():.1e})"
    ours = rate(run_ours)
    print(
        f"{name}, {plan.device} {plan.dtype}, started in {started:.1f} s: {gaps}; core {ours:,.1f} texts/s", flush=True
    )
    for size in options.batch_sizes:
        other = rate(lambda given, size=size: run_theirs(given, size))  # type: ignore[misc]
        print(
            f"  sentence-transformers, batches of {size}: {other:,.1f} texts/s; core is {ours / other:.2f}x", flush=True
        )


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--random", action="store_true", help="use random weights and a generated tokenizer")
    parser.add_argument("--texts", type=int, default=4096 if on_gpu else 512)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 256] if on_gpu else [32, 8])
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--cpu-seconds", action="store_true", help="count CPU time, for a host that is busy")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    # cuDNN's attention builds a plan for each new shape, which would be most of sentence-transformers' time.
    torch.backends.cuda.enable_cudnn_sdp(False)
    texts = corpus(options.texts)
    lengths = np.percentile([len(each.split()) for each in texts], [0, 50, 100]).astype(int)
    print(f"{len(texts):,} texts of {lengths[0]} to {lengths[2]} words, with a median of {lengths[1]}", flush=True)
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            try:
                if options.random:
                    write_random(Path(folder), *MODELS[name])
                compare(name, folder if options.random else name, texts, options)
            except Exception:
                traceback.print_exc()


if __name__ == "__main__":
    main()
