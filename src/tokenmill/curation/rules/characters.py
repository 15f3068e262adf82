"""What the rules need to know about each character, as bits, learned when it first appears."""

from __future__ import annotations

import string
import unicodedata
from bisect import bisect_right
from functools import cache

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.utf8 import CODE_POINTS, Utf8Texts, survey

# The low byte is also a mark: cutting a text into words writes one for each of its bytes.
END = 1 << 0  # On a word's last byte.
SPACE = 1 << 1  # On every byte of white space. The next six are on a character's first byte.
VISIBLE = 1 << 2  # Not white space.
LETTER = 1 << 3
NON_LATIN = 1 << 4  # A letter of another script.
CONTENT = 1 << 5  # Not in datatrove's sets of punctuation.
CLOSES = 1 << 6  # Ends a sentence, if it is a word by itself.
OPENS = 1 << 7  # Not punctuation to Unicode, so its word can start a sentence.

TERMINAL = 1 << 8  # Ends a line well, for FineWeb.
DIGIT = 1 << 9  # 0 to 9.
DECIMAL = 1 << 10  # A digit of any script.
FRONT = 1 << 11  # Peeled off the front of a word.
BACK = 1 << 12  # Peeled off its back.
CURRENCY = 1 << 13
SYMBOL = 1 << 14  # Cut out of its middle.
QUOTE = 1 << 15
ALPHA = 1 << 16  # spaCy's letters, which cover fewer scripts than Python's.
LOWER = 1 << 17  # Scripts without case are both lower and upper.
UPPER = 1 << 18
BEFORE_DOT = 1 << 19  # A final dot after it is peeled.
INFIX = 1 << 20  # May be cut out of the middle, depending on its neighbours.
SCHEME = 1 << 21  # May be in a URL's scheme.
HOST = 1 << 22  # May begin or end a label of a host name.

_QUOTES = "'\"`´,‘’‚“”„«»「」『』（）〔〕【】《》⟦⟧\u2329\u232a\u3008\u3009"
_PUNCTUATION = "()[]{}<>,:;!?_#*&…¡¿·。？！，、；：～।؟،۔؛٪"


def _ranges(text: str) -> list[int]:
    """The sorted bounds of ranges that are written in hexadecimal, as "41-5A 5F"."""
    parts = [part.split("-") for part in text.split()]
    return [bound for part in parts for bound in (int(part[0], 16), int(part[-1], 16) + 1)]


_NO_CONTENT = _ranges(
    "0-1F 7F-9F AB B4 BB 2013-2014 2019 201C-201E 2026 2236 2501 25BA 3001 3008-300D 3010-3011 "
    "FF05 FF08-FF09 FF0C FF11 FF1A-FF1B FF5E"
)
_TERMINAL = _ranges(
    "21 2E 3F 589 61D-61F 6D4 700-702 7F9 837 839 83D-83E 964-965 104A-104B 1362 1367-1368 166E "
    "1735-1736 17D4-17D6 17D9-17DA 1803 1809 1944-1945 1AA8-1AAB 1B5A-1B5B 1B5E-1B5F 1B7D-1B7E "
    "1C3B-1C3C 1C7E-1C7F 203C-203D 2047-2049 2E2E 2E3C 2E53-2E54 3002 A4FF A60E-A60F A6F3 A6F7 "
    "A876-A877 A8CE-A8CF A92F A9C8-A9C9 AA5D-AA5F AAF0-AAF1 ABEB FE52 FE56-FE57 FF01 FF0E FF1F "
    "FF61 10A56-10A57 10F55-10F59 10F86-10F89 11047-11048 110BE-110C1 11141-11143 111C5-111C6 "
    "111CD 111DE-111DF 11238-11239 1123B-1123C 112A9 1144B-1144C 115C2-115C3 115C9-115D7 "
    "11641-11642 1173C-1173E 11944 11946 11A42-11A43 11A9B-11A9C 11C41-11C42 11EF7-11EF8 "
    "11F43-11F44 16A6E-16A6F 16AF5 16B37-16B38 16B44 16E98 1BC9F 1DA88"
)
_TERMINAL_ONLY_FOR_LINES = _ranges(
    "61D-61E 837-83E 17D4-17DA 1B7D-1B7E 2E53-2E54 10F55-10F89 11944-11946 11EF7-11F44 16E98"
)
_CASED = _ranges(  # Latin, modern Greek, and most Cyrillic alphabets.
    "41-5A 61-7A C0-D6 D8-F6 F8-1BF 1C4-2AF 386 388-38F 391-3A9 3AC-3AF 3B1-3C9 3CC-3CE 400-401 "
    "403-40A 40C-40D 410-451 453-45A 45C-45D 490-491 496-497 4A2-4A3 4AE-4AF 4BA-4BB 4D8-4D9 "
    "4E8-4E9 1D00-1D25 1D6B-1D77 1D79-1D9A 1E00-1EFF 2C60-2C7B 2C7E-2C7F A722-A76F A771-A787 "
    "A78B-A78E A790-A7B9 A7FA AB30-AB5A AB60-AB64 FF21-FF3A FF41-FF5A"
)
_CASELESS = _ranges(  # Whole blocks, with their punctuation: Hebrew, Arabic, Indic, Ethiopic, CJK.
    "591-5F4 620-64A 66E-6D5 6E5-6FF 750-77F 8A0-8BD 900-9FF B80-CFF D80-DFF 1100-137F 2E80-2FDF "
    "2FF0-30FF 31C0-31EF 3200-4DBF 4E00-9FFF AC00-D7AF F900-FAFF FB1D-FBB1 FBD3-FD3D FD50-FDC7 "
    "FDF0-FDFB FE30-FE4F FE70-FEFC 1EE00-1EEBB 1F200-1F2FF 20000-2A6DF 2A700-2EBEF 2F800-2FA1F"
)


def kind_of(character: str) -> int:
    if character.isspace():
        return SPACE
    point, category = ord(character), unicodedata.category(character)

    def among(bounds: list[int]) -> bool:
        return bisect_right(bounds, point) % 2 == 1

    terminal, cased, caseless = among(_TERMINAL), among(_CASED), among(_CASELESS)
    closes = terminal and not among(_TERMINAL_ONLY_FOR_LINES)
    lower = caseless or (cased and character.islower())
    quote, digit = character in _QUOTES, character in string.digits
    punctuation = quote or character in _PUNCTUATION
    symbol = category == "So" or character == "…"
    currency = character in "$£¥฿﷼" or "₠" <= character <= "₿"
    peeled = punctuation or symbol or character in "–—"
    facts = (
        (VISIBLE, True),
        (LETTER, character.isalpha()),
        (NON_LATIN, character.isalpha() and "LATIN" not in unicodedata.name(character, "")),
        (CONTENT, not (terminal or character in string.punctuation or among(_NO_CONTENT))),
        (CLOSES, closes),
        (OPENS, not closes and category[0] != "P"),
        (TERMINAL, terminal),
        (DIGIT, digit),
        (DECIMAL, character.isdecimal()),
        (FRONT, peeled or currency or character in "§%="),
        (BACK, peeled),
        (CURRENCY, currency),
        (SYMBOL, symbol),
        (QUOTE, quote),
        (ALPHA, cased or caseless),
        (LOWER, lower),
        (UPPER, caseless or (cased and character.isupper())),
        (BEFORE_DOT, digit or lower or punctuation or character in "%²-+|"),
        (INFIX, symbol or character in ".,+-*^~–—:<>=/"),
        (SCHEME, character.isalnum() or character in "_+-."),
        (HOST, character.isalnum() if point < 0x80 else 0xA1 <= point <= 0xFFFF),
    )
    return sum(bit for bit, holds in facts if holds)


@cache
def _known() -> NDArray[np.uint32]:
    """Zero for a character that has not appeared yet."""
    kinds = np.zeros(CODE_POINTS, np.uint32)
    kinds[:0x80] = [kind_of(chr(point)) for point in range(0x80)]
    return kinds


def kinds_for(texts: Utf8Texts) -> NDArray[np.uint32]:
    """The bits by code point. Threads share the table: any two would write the same values."""
    kinds = _known()
    new, _ = survey(texts, kinds)
    kinds[new] = [kind_of(chr(point)) for point in new]
    return kinds
