"""Tokenizers in the forms in which people save them."""

import io
import json
from base64 import b64encode

import pytest
import sentencepiece
from tokenizers import processors

from core.text.tokenizer import Tokenizer
from tests.text.conftest import CORPUS, byte_level

HELLO = [{"role": "user", "content": "Hi"}]


def write(folder, encoding="utf-8", **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content, ensure_ascii=False, indent=1), encoding)
    return str(folder)


def with_bos(prepends):
    backend = byte_level()
    backend.add_special_tokens(["<s>"])
    bos = backend.token_to_id("<s>")
    if prepends:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", bos)])
    return json.loads(backend.to_str()), bos


def test_a_sentencepiece_model_alone_tokenizes_as_sentencepiece_does(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=310,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    tokenizer = Tokenizer(
        write(tmp_path, tokenizer_config={"tokenizer_class": "LlamaTokenizer", "add_bos_token": True})
    )
    text = "the cat sat, 你好 zoë"
    tokens = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(text, add_bos=True)
    assert (tokenizer.encode(text), tokenizer.decode(tokens, True)) == (tokens, text)


@pytest.mark.parametrize("prepends", [False, True])
@pytest.mark.parametrize("setting", [None, False, True])
def test_add_bos_token_decides_over_tokenizer_json(tmp_path, prepends, setting):
    saved, bos = with_bos(prepends)
    config = {"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<s>", "add_bos_token": setting}
    tokenizer = Tokenizer(
        write(tmp_path, tokenizer=saved, tokenizer_config=config, config={"model_type": "deepseek_v3"})
    )
    plain = byte_level().encode("the cat").ids
    assert tokenizer.encode("the cat") == [bos] * (prepends if setting is None else setting) + plain
    assert tokenizer.encode("<s>the cat") == [bos, *plain]
    assert tokenizer.encode("the cat", add_special_tokens=False) == plain


def test_add_bos_token_is_ignored_aloud_for_a_class_that_never_had_it(tmp_path, caplog):
    saved, bos = with_bos(False)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "add_bos_token": True}
    assert bos not in Tokenizer(write(tmp_path, tokenizer=saved, tokenizer_config=config)).encode("the")
    assert "add_bos_token" in caplog.text


@pytest.mark.parametrize(("own", "prompt"), [(None, "processor"), ("tokenizer", "tokenizer")])
def test_chat_template_json_is_used_if_the_tokenizer_has_no_template(tmp_path, own, prompt):
    files = {"tokenizer_config": {"chat_template": own}, "chat_template": {"chat_template": "processor"}}
    assert Tokenizer(write(tmp_path, tokenizer=with_bos(False)[0], **files)).render_chat(HELLO, None, {}) == prompt


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_give_the_same_tokens(tmp_path, encoding):
    saved, bos = with_bos(True)
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}é", encoding)
    tokenizer = Tokenizer(write(tmp_path, encoding, tokenizer=saved, tokenizer_config={"bos_token": "<s>"}, config={}))
    assert tokenizer.encode("café") == [bos, *byte_level().encode("café").ids]
    assert tokenizer.render_chat(HELLO, None, {}) == "<s>é"


def test_a_named_template_saved_on_windows_is_used_beside_the_others(tmp_path):
    (named := tmp_path / "additional_chat_templates").mkdir()
    (named / "default.jinja").write_text("plain")
    (named / "tool_use.jinja").write_text("é", "utf-16")
    tokenizer = Tokenizer(write(tmp_path, tokenizer=with_bos(False)[0]))
    assert [tokenizer.render_chat(HELLO, tools, {}) for tools in (None, [{"name": "f"}])] == ["plain", "é"]


@pytest.mark.parametrize("name", ["MistralCommonBackend", "CanineTokenizer"])
def test_tokenizer_json_stands_in_for_a_class_that_is_written_in_python(tmp_path, caplog, name):
    tokenizer = Tokenizer(write(tmp_path, tokenizer=with_bos(False)[0], tokenizer_config={"tokenizer_class": name}))
    assert tokenizer.encode("the cat") == byte_level().encode("the cat").ids
    assert "tokenizer.json is used as it is" in caplog.text


def test_a_config_that_only_transformers_rejects_does_not_stop_the_tokenizer(tmp_path):
    config = {"model_type": "llama", "hidden_size": "64", "initializer_range": None}
    folder = write(
        tmp_path,
        tokenizer=with_bos(False)[0],
        config=config,
        tokenizer_config={
            "tokenizer_class": "PreTrainedTokenizerFast",
            "padding_side": None,
            "truncation_side": "Left",
        },
    )
    assert Tokenizer(folder).encode("the cat") == byte_level().encode("the cat").ids


def test_kimis_tiktoken_model_gives_tiktokens_tokens_without_its_code(tmp_path):
    words = ["你", "好", "你好", "你好a", "aB", "Ba", "12", "123", "1234", " a", "'s", " a's", "bc", "ab", "abc", "xyz"]
    pieces = [*(bytes([byte]) for byte in range(256)), b"\xe4\xbd", b"\xe5\xa5", *map(str.encode, words)]
    (tmp_path / "tiktoken.model").write_bytes(b"".join(b"%s %d\n" % (b64encode(p), n) for n, p in enumerate(pieces)))
    (tmp_path / "tokenization_kimi.py").write_text("raise SystemExit('the code ran')")
    added = {"274": {"content": "[BOS]", "special": True}, "277": {"content": "<think>", "special": False}}
    config = {
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "tokenizer_class": "TikTokenTokenizer",
        "added_tokens_decoder": added | {"275": {"content": "[EOS]", "special": True}},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "chat_template": "{{ bos_token }}{{ messages[0].content }}",
    }
    tokenizer = Tokenizer(write(tmp_path, tokenizer_config=config))
    # tiktoken 0.14 gave these tokens, with the pattern that Kimi publishes.
    text, tokens = (
        "[BOS]你好aBa1234 a's\nabcd.\nxyz<think>",
        [274, 260, 97, 263, 265, 52, 269, 10, 272, 100, 46, 10, 273, 277],
    )
    assert tokenizer.encode(text) == tokens
    assert tokenizer.decode([*tokens, 275, 529], True) == text.removeprefix("[BOS]")
    assert (tokenizer.eos_token, tokenizer.has_text(529), tokenizer.has_text(530)) == (275, True, False)
    assert tokenizer.render_chat(HELLO, None, {}) == "[BOS]Hi"
