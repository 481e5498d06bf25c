import random

import pytest
import transformers
from tokenizers import Tokenizer as Backend
from tokenizers import models, pre_tokenizers, processors, trainers

from core.text import pieces, tokenizer

WORDS = ["the", "then", "a", "it's", " ", "\n\n", "123456", "naïve,", "你好。", "<s>", "x" * 40, "end."]


@pytest.mark.parametrize(
    "pre_tokenizer",
    [
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        pre_tokenizers.Metaspace(split=False),  # Its tokens span words, and it marks each text's start.
    ],
)
def test_a_text_that_is_tokenized_in_pieces_has_the_tokens_of_the_whole(tmp_path, monkeypatch, pre_tokenizer):
    text = " ".join(random.Random(0).choices(WORDS, k=5000))
    backend = Backend(models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<s>", "</s>"], show_progress=False)
    backend.train_from_iterator([text], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    monkeypatch.setattr(pieces, "PIECE_LENGTH", 256)
    monkeypatch.setattr(tokenizer, "_IN_PIECES_FROM", 0)
    own, text = tokenizer.Tokenizer(str(tmp_path)), f"a {text}"
    for special in (False, True):
        assert own.encode(text, special) == backend.encode(text, add_special_tokens=special).ids
    assert len(list(pieces.split_between_tokens(text, lambda each: own.encode(each, False)))) > 50
