"""Small tokenizers with every part that an engine accepts, and a comparison with the reference."""

# ruff: noqa: SIM905

import functools
import io
import json
import random

import numpy as np
from support import GOLDEN, hub_file
from tokenizers import AddedToken, Regex, Tokenizer, models, trainers
from tokenizers import normalizers as n
from tokenizers import pre_tokenizers as p

import tokenmill as tm
from tokenmill.tokenizers import tiktoken_files as ranks
from tokenmill.tokenizers.engines import fastest_engine
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer
from tokenmill.tokenizers.sentencepiece_model import SentencePieceTokenizer
from tokenmill.tokenizers.vocab_files import GPT2_PATTERN

FRAGMENTS = [
    *"the a The ing tion of I x e mill thethe 7 12 2024 ² ٣ ½ 'll 'S 'ſ ' `` ''".split(),
    *". , - == ## / _ (".split(),
    *[" "] * 12,
    *["  ", "\n", "\n\n", "\r\n", "\r", "\t", "\v", "\0", "\x04", "\x1c", "\x85", "\xa0", "\u3000"],
    *"é É ß İ Σ ς ﬁ ™ ´ ｱ ﾞ 中 文 。 ， 한 ᄒ ᅡ ᆫ я क ि ् ำ 😀 🏽 🇩 ▁ \ua7ce \u0295 \ufffd".split(),
    *["\u0301", "\u0323", "\u0345", "\u302e", "\u200b", "\u200d", "\u0600", "\ufeff", "\U0001d165"],
    *"<s> </s> <unk> <mask> [MASK] [UNK] <|endoftext|> <|im_end|> <extra_id_1> <0x41> < >".split(),
    *["कि", "क़", "\u093c", "\u0e31", "\u3099", "か", "\ufe0f"],
    *["<l>", "<r>", "<L>", "word", "Word", "<s>>"],
]
_LINES = [file.read_bytes() for file in sorted(GOLDEN.glob("megatron/input/*.jsonl"))]
PROSE = (b"".join(_LINES).decode(errors="ignore") * 50)[:50_000]
PUBLIC = {
    "bert": "google-bert/bert-base-uncased",
    "bert-multilingual": "google-bert/bert-base-multilingual-cased",
    "t5": "google-t5/t5-small",
    "gpt2": "openai-community/gpt2",
    "roberta": "FacebookAI/roberta-base",
    "olmo2": "allenai/OLMo-2-0425-1B-Instruct",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
FLAGGED = [
    AddedToken("<l>", lstrip=True, normalized=True),
    AddedToken("<r>", rstrip=True, normalized=False),
    AddedToken("word", single_word=True),
    AddedToken("s>>", normalized=True),
]


def random_texts(seed, count, longest=12):
    draw = random.Random(seed)
    return ["".join(draw.choices(FRAGMENTS, k=draw.randrange(longest))) for _ in range(count)]


def _trained(model, normalizer, pre_tokenizer, added=(), *, edit=None, **options):
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer or p.Metaspace(prepend_scheme="never")
    trainer = getattr(trainers, f"{type(model).__name__.replace('BPE', 'Bpe')}Trainer")
    texts = [
        PROSE[:5000],
        *(text for text in random_texts(0, 1500) if set(text).isdisjoint("文😀\x04")),
    ]
    options = {"vocab_size": 1500, "special_tokens": ["<unk>", "<s>"], **options}
    tokenizer.train_from_iterator(texts, trainer(show_progress=False, **options))
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.add_tokens(list(added))
    spec = json.loads(tokenizer.to_str())
    if edit:
        edit(spec["model"])
    return HuggingFaceTokenizer(json.dumps(spec).encode(), {}, "trained")


def _with_bytes(model):
    names = [f"<0x{byte:02X}>" for byte in range(256)]
    if model["type"] == "Unigram":
        model["vocab"] += [[name, 0.0] for name in names]
    for name in names if model["type"] == "BPE" else ():
        model["vocab"].setdefault(name, len(model["vocab"]))
    model["byte_fallback"] = True


def _scrambled(model):
    """Ids in no order, merges that come before their parts, and tokens that no merge makes."""
    draw = random.Random(0)
    tokens = list(model["vocab"])[2:]
    draw.shuffle(tokens)
    model["vocab"].update({token: number for number, token in enumerate(tokens, 2)})
    model["merges"] = draw.sample(model["merges"], len(model["merges"]) * 9 // 10)


def _every_split(model):
    """Several merges for one token, as in a conversion from tiktoken's ranks."""
    vocab = model["vocab"]
    splits = ([token[:at], token[at:]] for token in vocab for at in range(1, len(token)))
    model["merges"] = [pair for pair in splits if pair[0] in vocab and pair[1] in vocab]


def _revealing(model):
    """Any byte merges with ASCII beside it, so that the ids show where a word ended."""
    alphabet = sorted(p.ByteLevel.alphabet())
    narrow = [*"aA1.'l", "Ġ", "Ċ"]
    pairs = sorted({pair for a in narrow for b in alphabet for pair in ((a, b), (b, a))})
    pairs.sort(key=lambda pair: set(pair) <= set(narrow))
    tokens = ["<unk>", "<s>", *alphabet, *map("".join, pairs)]
    model.update(vocab={token: number for number, token in enumerate(tokens)}, merges=pairs)


def _split(*patterns, behavior="isolated", invert=False):
    steps = [p.Split(Regex(pattern), behavior, invert) for pattern in patterns]
    return p.Sequence([*steps, p.ByteLevel(False, use_regex=False)])


def _bytes(pre_tokenizer, normalizer=None, added=(), edit=None, **model):
    return _trained(models.BPE(**model), normalizer, pre_tokenizer, added, edit=edit)


def _unigram(normalizer, pre_tokenizer, added=(), edit=None):
    model = models.Unigram()
    return _trained(model, normalizer, pre_tokenizer, added, edit=edit, unk_token="<unk>")


def _bpe(normalizer, pre_tokenizer, added=(), edit=None, **model):
    affixes = {key: value for key, value in model.items() if key.endswith("fix")}
    model = models.BPE(unk_token="<unk>", **model)
    return _trained(model, normalizer, pre_tokenizer, added, edit=edit, **affixes)


def _sentencepiece(**options):
    from sentencepiece import SentencePieceTrainer

    texts = [*PROSE[:5000].split("\n"), *random_texts(0, 1500)]
    texts, model = (text for text in texts if set(text).isdisjoint("文😀\x04")), io.BytesIO()
    settings = {"vocab_size": 900, "hard_vocab_limit": False, "minloglevel": 2, **options}
    SentencePieceTrainer.train(sentence_iterator=texts, model_writer=model, **settings)
    return SentencePieceTokenizer(model.getvalue(), {}, "trained")


def _charsmap():
    return tokenizer("t5").reference().normalizer


_DIGITS = p.Sequence([p.Digits(True), p.ByteLevel(False)])
_PATTERNS = {
    "gpt2": GPT2_PATTERN,
    "cl100k": ranks.CL100K,
    "qwen2": ranks.QWEN2,
    "o200k": ranks.O200K,
    "tekken": ranks.TEKKEN,
    "tiktoken": ranks.CL100K_WHOLE_END,
    "possessive": r"'(?i:[sdmt]|ll)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}| ?[^\s\p{L}]++|\s++$|\s",
    "bloom": r" ?[^(\s|[.,!?…。，、।۔،])]+",
}
# In the manner of the published tokenizers of those names.
SPLITS = {
    "falcon": p.Sequence(
        [
            p.Punctuation("contiguous"),
            p.ByteLevel(False),
            p.Digits(False),
            p.Split(Regex("[0-9][0-9][0-9]"), "isolated"),
        ]
    ),
    "deepseek": p.Sequence(
        [
            *(
                p.Split(Regex(pattern), "isolated")
                for pattern in (
                    r"[\r\n]",
                    r"\s?[A-Za-zµÀ-ÖØ-öø-ƺΆΈ-ΊЀ-ҁ]+",
                    r"\s?[!-/:-~！-／：-～‘-‟　-。]+",
                    r"\s+$",
                    "[一-龥ࠀ-一가-\ud7ff]+",
                )
            ),
            p.Digits(True),
            p.ByteLevel(False, use_regex=False),
        ]
    ),
    "deepseek-v3": _split(
        r"\p{N}{1,3}",
        "[一-龥\u3040-ゟ゠-ヿ]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
    "keeps-matches": _split(r" ?\p{L}+|\d", behavior="removed", invert=True),
    "drops-matches": _split(r"\s{2,}|,", r"e\p{L}", behavior="removed"),
    "no-split": p.ByteLevel(False, use_regex=False),
}
_OVERLAPPING = [
    *(AddedToken(token, normalized=True) for token in ("  ", "   ", "e <", "é'", "n<s>.")),
    AddedToken("<l>", normalized=False),
]
BYTE_LEVEL = {
    **{
        f"split-{name}": lambda pattern=pattern: _bytes(_split(pattern), edit=_revealing)
        for name, pattern in _PATTERNS.items()
    },
    "digits-nfc": lambda: _bytes(_DIGITS, n.NFC(), edit=_revealing),
    "digits-flags": lambda: _bytes(_DIGITS, added=FLAGGED, unk_token="<unk>"),
    "prefix-space": lambda: _bytes(p.ByteLevel(True), n.NFC(), FLAGGED, dropout=0.5),
    **{name: lambda steps=steps: _bytes(steps, edit=_revealing) for name, steps in SPLITS.items()},
    "overlapping-added": lambda: _bytes(p.ByteLevel(False), n.NFC(), _OVERLAPPING),
    "scrambled": lambda: _bytes(p.ByteLevel(False), edit=_scrambled),
    "whole-words": lambda: _bytes(p.ByteLevel(False), edit=_scrambled, ignore_merges=True),
    "ranks": lambda: _bytes(_split(ranks.CL100K), edit=_every_split, ignore_merges=True),
}
WORDS = {
    "wordpiece": lambda: _trained(
        models.WordPiece(unk_token="<unk>", max_input_chars_per_word=7),
        n.Sequence([n.NFD(), n.Lowercase(), n.StripAccents()]),
        p.Sequence([p.Whitespace(), p.Digits()]),
        FLAGGED,
    ),
    "wordlevel": lambda: _trained(
        models.WordLevel(unk_token="<unk>"),
        n.Sequence([n.NFKC(), n.Strip()]),
        p.Sequence([p.WhitespaceSplit(), p.Punctuation()]),
    ),
    "bpe-affixes": lambda: _bpe(
        n.NFKD(), p.Whitespace(), continuing_subword_prefix="##", end_of_word_suffix="</w>"
    ),
    "bpe-scrambled": lambda: _bpe(None, p.WhitespaceSplit(), edit=_scrambled, ignore_merges=True),
    "bpe-ranks": lambda: _bpe(n.NFC(), p.Metaspace(), FLAGGED, _every_split, fuse_unk=True),
    "llama": lambda: _bpe(
        n.Sequence([n.Prepend("▁"), n.Replace(" ", "▁")]), None, FLAGGED, _with_bytes
    ),
    "llama-metaspace": lambda: _bpe(
        None, p.Metaspace(prepend_scheme="first"), FLAGGED, _with_bytes
    ),
    "gemma": lambda: _bpe(n.Replace(" ", "▁"), None, ["\n\n", "▁▁"], _with_bytes),
    "unigram": lambda: _unigram(n.Sequence([n.Nmt(), n.NFKC()]), p.Metaspace(), edit=_with_bytes),
    "unigram-collapsing": lambda: _unigram(
        n.Sequence([_charsmap(), n.Strip(left=False), n.Replace(Regex(" {2,}"), "▁")]),
        p.Metaspace(),
        FLAGGED,
    ),
    "albert": lambda: _unigram(
        n.Sequence([n.Replace("``", '"'), n.NFKD(), n.StripAccents(), n.Lowercase(), _charsmap()]),
        p.Sequence([p.WhitespaceSplit(), p.Metaspace()]),
    ),
}
_LLAMA = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
_SYMBOLS = {"user_defined_symbols": ["<l>", "<l>>", "ﬁ", "▁▁", "\n", "word"]}
SENTENCEPIECE = {
    f"spm-{kind}{name}": functools.partial(_sentencepiece, model_type=kind, **options)
    for kind in ("bpe", "unigram")
    for name, options in {
        "": {},
        "-symbols": {**_SYMBOLS, "add_dummy_prefix": False},
        "-llama": {**_LLAMA, "byte_fallback": True, "allow_whitespace_only_pieces": True},
        "-phrases": {"split_by_whitespace": False, "normalization_rule_name": "nfkc_cf"},
    }.items()
}
NAMES = [*PUBLIC, *BYTE_LEVEL, *WORDS, *SENTENCEPIECE]


@functools.cache
def tokenizer(name):
    if name in PUBLIC:
        return tm.load_tokenizer(hub_file(PUBLIC[name], "tokenizer.json"))
    return (
        (BYTE_LEVEL | WORDS | SENTENCEPIECE)[name]() if name in NAMES else tm.load_tokenizer(name)
    )


@functools.cache
def engine(name):
    """With its kernels loaded, however little text follows."""
    made = fastest_engine(tokenizer(name))
    if hasattr(made, "load"):
        made.load()
    return made


def differing(name, texts, encode=None):
    """The texts whose ids are not the reference's."""
    found, right = (encode or engine(name).encode)(texts), tokenizer(name).encode_reference(texts)
    if all(map(np.array_equal, found, right)):
        return []
    rows = zip(texts, found.rows(), right.rows(), strict=True)
    return [text for text, ours, theirs in rows if not np.array_equal(ours, theirs)] or texts


def in_contexts(points):
    """Each character among letters, digits, spaces and marks, twice over, and at a text's ends."""
    chars = [chr(point) for point in points if not 0xD800 <= point < 0xE000]
    return [f"{c}a{c}'ll A{c}A 1{c}1 {c} .{c}{c}\n{c}\u0323 中{c} é{c}" for c in chars]
