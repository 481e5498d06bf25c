"""Converts Kimi's `tiktoken.model` to a Hugging Face tokenizer, in place of the checkpoint's `tokenization_kimi.py`."""

from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from core.checkpoint.tokenizer_files import TIKTOKEN, read_added_tokens, read_config, read_ranks

_RESERVED_TOKENS = 256
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_UPPER, _LOWER = (rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
SPLIT_PATTERN = "|".join(
    [
        r"\p{Han}+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
"""How Kimi splits text before BPE: runs of Han characters, other words by case, digits in threes, and the rest."""


def convert_tiktoken(folder: Path) -> Tokenizer:
    """Build a byte-level BPE tokenizer that gives the same tokens as tiktoken does with the folder's vocabulary."""
    ranks, alphabet = read_ranks(folder / TIKTOKEN), bytes_to_unicode()
    vocabulary = {token.decode("latin-1").translate(alphabet): rank for token, rank in ranks.items()}
    # tiktoken has no list of merges. It joins whichever neighbours make the token of the lowest rank.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=vocabulary.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    words = pre_tokenizers.Split(Regex(SPLIT_PATTERN), behavior="isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    named = read_added_tokens(read_config(folder))
    reserved = range(len(ranks), max(len(ranks) + _RESERVED_TOKENS, max(named, default=0) + 1))
    added = (named.get(token, (f"<|reserved_token_{token}|>", True)) for token in reserved)
    tokenizer.add_tokens([AddedToken(text, special=special, normalized=False) for text, special in added])
    return tokenizer
