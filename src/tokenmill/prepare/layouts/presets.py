"""The corpora that GLM's readers know, as data. Lengths are in characters."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Field:
    """A value of the record; absent, null or empty, it gives nothing."""

    path: str  # Keys joined by dots. A list on the way gives a document for each item.
    strip: bool = False
    then: str = ""
    clip: int | None = None
    unless_it_starts: str | None = None


@dataclass(frozen=True)
class TextRule:
    parts: tuple[Field, ...]
    longer_than: int = -1


@dataclass(frozen=True, kw_only=True)
class Preset:
    texts: tuple[TextRule, ...] = (TextRule((Field("text"),)),)
    prompt: tuple[str | Field, ...] = ()
    read: Mapping[str, str] = field(default_factory=dict)  # Defaults for `ReadOptions`.
    keeps_punctuation: bool = False
    english_only: bool = False
    short_is_kept_above: tuple[str, int] | None = None  # A number's path, and its threshold.
    shares: tuple[str, Mapping[str, float]] | None = None  # A path, and what each value keeps.


def _title(path: str, unless_it_starts: str | None = None) -> Field:
    return Field(path, strip=True, then=" ", unless_it_starts=unless_it_starts)


_LINES = Preset(read={"input_format": "text", "document_per": "line"})
_PILE_DROPPED = ("Github", "StackExchange", "DM Mathematics", "Ubuntu IRC", "EuroParl")
_PILE_SHARES = {
    **dict.fromkeys((*_PILE_DROPPED, "YoutubeSubtitles", "Enron Emails"), 0.0),
    **dict.fromkeys(("PubMed Central", "ArXiv", "FreeLaw"), 0.3),
}

PRESETS = {
    "wikipedia": Preset(),
    "stories": Preset(),
    "test": Preset(prompt=(Field("prompt"),)),
    "wikibook": _LINES,
    "bert-base": _LINES,
    "bert-large": _LINES,
    "baike": Preset(
        texts=(TextRule((Field("title"), Field("abstract"), Field("content"))),),
        keeps_punctuation=True,
    ),
    "wudao": Preset(
        texts=(TextRule((_title("title"), Field("content")), 100),), keeps_punctuation=True
    ),
    "cc-news": Preset(
        texts=(
            TextRule((_title("title"), _title("description", "maintext"), Field("maintext")), 100),
        )
    ),
    "openwebtext": Preset(texts=(TextRule((Field("text"),), 100),), english_only=True),
    "pile": Preset(shares=("meta.pile_set_name", _PILE_SHARES)),
    "zhihu": Preset(
        prompt=(
            *("问题：", Field("q_title"), "问题描述：", Field("q-content", clip=100)),
            *("回答用户：", Field("user-signature"), " 回答："),
        ),
        texts=(TextRule((Field("ans-content"),), 100),),
        short_is_kept_above=("ans-up-num", 1000),
        keeps_punctuation=True,
    ),
    "zhidao": Preset(
        prompt=("问题：", Field("title"), "问题描述：", Field("content", clip=100), "回答："),
        texts=(
            TextRule((Field("best_answer.content"),), 10),
            TextRule((Field("other_answers.content"),), 100),
        ),
        keeps_punctuation=True,
    ),
}
KEY_READER = "keys"
