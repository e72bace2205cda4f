"""What a tokenizer loses of a text: characters that it drops, or turns into its unknown token."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from typing import Any

UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
"""The scripts that are written without spaces, as the inside of a regular expression's class."""
WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]{{2,}}")
"""A word of two letters or more, or one character of a script without spaces."""
UNREADABLE = "The model's vocabulary lacks most of this text's letters, so its prediction means nothing."
_CHARACTERS_LOOKED_AT = 1000


class Vocabulary:
    """Finds what is missing from a text after it has been tokenised and decoded again."""

    def __init__(self, round_trip: Callable[[str], str]) -> None:
        self._round_trip = round_trip

    @staticmethod
    def of(tokenizer: Any) -> "Vocabulary":
        """The vocabulary of a tokenizer from transformers."""

        def round_trip(text: str) -> str:
            ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
            known = [token for token in ids if token != tokenizer.unk_token_id]
            return str(tokenizer.decode(known, clean_up_tokenization_spaces=False))

        return Vocabulary(round_trip)

    @staticmethod
    def in_file(tokenizer_json: bytes) -> "Vocabulary":
        """The vocabulary of a `tokenizer.json`, without transformers."""
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_buffer(tokenizer_json)
        tokenizer.no_truncation()
        return Vocabulary(lambda text: tokenizer.decode(tokenizer.encode(text).ids))

    def unread(self, text: str) -> tuple[float, str]:
        """The share of a text's letters that the model does not see, and those letters. Case and accents are moot."""
        text = text[:_CHARACTERS_LOOKED_AT]
        if text.isascii():
            return 0, ""
        letters = [letter for letter in unicodedata.normalize("NFKC", text) if letter.isalpha()]
        missing = _plain_letters(text) - _plain_letters(self._round_trip(text))
        lost = []
        for letter in (letter for letter in letters if not letter.isascii()):
            if (plain := _plain_letters(letter)) & missing:
                missing -= plain
                lost.append(letter)
        return len(lost) / max(len(letters), 1), "".join(dict.fromkeys(lost))

    def cannot_read(self, text: str) -> bool:
        """Whether most of a text's letters are lost."""
        return self.unread(text)[0] > 1 / 2

    def unwritten(self, answer: str) -> str:
        """The characters of an answer that the model cannot write."""
        answer = answer[:_CHARACTERS_LOOKED_AT]
        lost = _signs(answer) - _signs(self._round_trip(answer))
        return "".join(lost)


def _plain_letters(text: str) -> Counter[str]:
    """A text's letters in lower case, counted. An accented letter counts as its plain form."""
    return Counter(letter for letter in unicodedata.normalize("NFKD", text).casefold() if letter.isalpha())


def _signs(text: str) -> Counter[str]:
    """A text's visible characters, counted, but for the letters and digits of ASCII that every vocabulary has."""
    signs = re.sub(r"[\sA-Za-z0-9]", "", unicodedata.normalize("NFKC", text))
    return Counter(sign for sign in signs if sign.isprintable())
