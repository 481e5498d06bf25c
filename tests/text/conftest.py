import pytest
import tokenizers
import transformers
from tokenizers import decoders, models, pre_tokenizers, trainers

from core.text.tokenizer import Tokenizer

CORPUS = ["the cat sat on the mat, naïve café", "你好世界 你好", "🙂🙂 नमस्ते  two\n\nlines"]


def byte_level():
    """A byte-level tokenizer whose merges cross character boundaries."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=310, initial_alphabet=alphabet))
    return backend


def sentencepiece(*steps):
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("a", "t"), ("▁", "c"), ("▁c", "at")]
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁thecas,é好", *map("".join, merges)]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Sequence(list(steps))
    return backend


BACKENDS = {
    "byte-level": byte_level,
    "metaspace": lambda: sentencepiece(decoders.Metaspace(prepend_scheme="first"), decoders.ByteFallback()),
    "llama2": lambda: sentencepiece(
        decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    ),
}


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    def tokenizer(backend):
        folder = tmp_path_factory.mktemp("tokenizer")
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
        return Tokenizer(str(folder))

    return tokenizer


@pytest.fixture(scope="session")
def kinds(load):
    return {name: load(make()) for name, make in BACKENDS.items()}


@pytest.fixture(params=BACKENDS)
def tokenizer(request, kinds):
    return kinds[request.param]
