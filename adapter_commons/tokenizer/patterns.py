"""Tells which regular expressions take time in proportion to their text."""

import re

_MAX_LENGTH = 512
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_WORDS_AND_SIGNS = (
    # Llama 3 and Qwen 2.
    (rf"{_ENDINGS}|{_LEAD}\p{{L}}+", rf"{_SIGNS}[\r\n]*"),
    # Qwen 3.5.
    (rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),
    # Mistral's Tekken, and gpt-oss.
    *(
        (f"{_LEAD}{_UPPER}*{_LOWER}+{end}|{_LEAD}{_UPPER}+{_LOWER}*{end}", rf"{_SIGNS}[\r\n/]*")
        for end in ("", f"{_ENDINGS}?")
    ),
)
# Each counts only whole: some alternatives are cheap just because a later one takes their rest.
_PUBLISHED = {
    *(
        f"{words}|{digits}|{signs}|{_SPACES}"
        for words, signs in _WORDS_AND_SIGNS
        for digits in (r"\p{N}", r"\p{N}{1,3}")
    ),
    # GPT-2.
    rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+",
    # DeepSeek-V3.
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
}

_ESCAPE = r"\\(?:[pP]\{\w+\}|[sSdDwWrnt]|[^\w])"
_CHARACTER = rf"(?:{_ESCAPE}|\[\^?+(?:{_ESCAPE}|[^\\\[\]])++\]|[^\\\[\](){{}}|?*+^$])"
# Only the last character repeats, so a repetition that has run never has to give anything back.
_ALTERNATIVE = rf"(?:{_CHARACTER}\?)?{_CHARACTER}++(?:\+|\{{[1-9](?:,\d?)?\}})?"
_SIMPLE = re.compile(rf"{_ALTERNATIVE}(?:\|{_ALTERNATIVE})*+", re.ASCII)


def is_linear(pattern: str) -> bool:
    """False for any that is not known to be. None of these matches an empty text."""
    # Published files write line breaks either as escapes or as themselves.
    if pattern.replace("\r", r"\r").replace("\n", r"\n") in _PUBLISHED:
        return True
    return len(pattern) <= _MAX_LENGTH and bool(_SIMPLE.fullmatch(pattern))
