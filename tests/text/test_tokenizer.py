import json

import pytest

from core.errors import CheckpointError, RequestError
from core.text.tokenizer import Tokenizer


def test_token_bytes_add_up_to_the_text(tokenizer):
    text = " the cat, naïve 你好世界 🙂\n\x00</s>"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))) == text.encode()


def test_every_byte_has_a_token_with_a_name_of_its_own(tokenizer):
    names = {tokenizer.token_bytes(token): tokenizer.token_text(token) for token in range(256)}
    assert names == {bytes([byte]): chr(byte) if byte < 128 else f"bytes:\\x{byte:02x}" for byte in range(256)}


def test_a_padding_id_of_the_vocabulary_has_no_text(tokenizer):
    padding = tokenizer.eos_token + 1
    assert (tokenizer.token_bytes(padding), tokenizer.decode([padding], False)) == (b"", "")


def test_half_a_surrogate_pair_is_a_bad_request(tokenizer):
    with pytest.raises(RequestError, match="character 1"):
        tokenizer.encode("a\ud83d")


def test_chat_without_a_template_is_a_bad_request(tokenizer):
    with pytest.raises(RequestError, match="no chat template"):
        tokenizer.render_chat([{"role": "user", "content": "Hi"}], None, {})


def test_a_damaged_tokenizer_is_named(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(CheckpointError, match="cannot be loaded"):
        Tokenizer(str(tmp_path))


def test_a_tokenizer_that_is_only_the_checkpoints_own_code_is_refused(tmp_path):
    config = {"auto_map": {"AutoTokenizer": ["custom.Words", None]}, "tokenizer_class": "Words"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "vocab.json").write_text("{}")
    with pytest.raises(CheckpointError, match=r"never run.*--tokenizer-path"):
        Tokenizer(str(tmp_path))
