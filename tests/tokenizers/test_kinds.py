"""SentencePiece, tiktoken, Lingvo's three and Megatron's types, against their references."""

import base64
import json
import pickle
import random
import shutil

import pytest
import sentencepiece
import tiktoken
from support import FROZEN, GOLDEN, hub_file, run_cli, shared_file, tiny_tokenizer, write_jsonl
from tiktoken_ext import openai_public

import tokenmill as tm
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.tokenizers.base import BadText
from tokenmill.tokenizers.megatron import MegatronFlags, megatron_tokenizer

INPUT = GOLDEN / "megatron/input"
BITS = [*"abeéıſAEǅ你😀\u0301'/.,12٣ \t\n\r\x85\xa0", "  ", "'LL", "'s", " the", "1234", "</s>"]
RANDOM = random.Random(0)
TEXTS = ["".join(RANDOM.choices(BITS, k=RANDOM.randrange(12))) for _ in range(1500)]
TEXTS += [json.loads(line)["text"] for line in (INPUT / "prose.jsonl").read_text().splitlines()]


def megatron(kind, **flags):
    return megatron_tokenizer(MegatronFlags(tokenizer_type=kind, **flags))


def assert_survives(tokenizer, folder, texts=TEXTS[:50]):
    tokenizer.save(folder)
    for twin in (tm.load_tokenizer(folder), pickle.loads(pickle.dumps(tokenizer))):
        for name in ("fingerprint", "vocab_size", "special_ids", "control_ids", "chat_template"):
            assert getattr(twin, name) == getattr(tokenizer, name)
        assert twin.encode_batch(texts) == tokenizer.encode_batch(texts)


@pytest.fixture(scope="module")
def spiece():
    return str(hub_file("google-t5/t5-small", "spiece.model"))


def test_a_sentencepiece_model_is_known_by_its_content(spiece, tmp_path):
    tokenizer = tm.load_tokenizer(shutil.copyfile(spiece, tmp_path / "vocab.txt"))
    assert tokenizer.encode_batch(TEXTS) == sentencepiece.SentencePieceProcessor(spiece).encode(
        TEXTS
    )
    assert tokenizer.special_ids == {"pad": 0, "eos": 1, "unk": 2, "eod": 1}
    assert tokenizer.decode([*tokenizer.encode("a mill"), 1]) == "a mill</s>"
    assert tokenizer.token_to_id("no such piece") is None
    assert_survives(tokenizer, tmp_path / "saved")
    with pytest.raises(ConfigError, match="would hide the saved tokenizer"):
        tokenizer.save(tmp_path)


def test_a_folder_with_only_a_model_applies_its_config(spiece, tmp_path):
    shutil.copyfile(spiece, tmp_path / "spiece.model")
    added = {"1": {"content": "</s>"}, "32000": {"content": "<end>"}}
    config = {"added_tokens_decoder": added, "eos_token": "<end>", "chat_template": "t"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = tm.load_tokenizer(tmp_path)
    assert (tokenizer.encode("</s><end>"), tokenizer.special_ids["eod"]) == ([1, 32000], 32000)
    assert_survives(tokenizer, tmp_path / "saved")
    added["5"] = added.pop("1")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(DataError, match="the id 5, and the model does not"):
        tm.load_tokenizer(tmp_path)


def test_chat_templates_are_read_in_each_form_and_saved(tmp_path):
    tiny_tokenizer().save(tmp_path)
    assert tm.load_tokenizer(tmp_path).chat_template is None
    named = [{"name": "tools", "template": "a"}, {"name": "default", "template": "b"}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert tm.load_tokenizer(tmp_path).chat_template == "b"
    (tmp_path / "chat_template.jinja").write_text("c")
    assert tm.load_tokenizer(tmp_path).chat_template == "c"
    assert_survives(tm.load_tokenizer(tmp_path), tmp_path / "saved")


def gpt2_ranks(limit=None):
    gpt2 = tm.load_tokenizer("openai-community/gpt2").spec["model"]["vocab"]
    shown = [b for b in range(256) if chr(b).isprintable() and b != 32]
    hidden = [b for b in range(256) if b not in shown]
    byte = {chr(b): b for b in shown} | {chr(256 + n): b for n, b in enumerate(hidden)}
    return [bytes(map(byte.get, token)) for token in sorted(gpt2, key=gpt2.get)[:-1][:limit]]


def write_ranks(path, tokens):
    path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(t), n) for n, t in enumerate(tokens)))
    return path


@pytest.fixture(scope="module")
def tokens():
    """Some cross GPT-2's word borders, so that patterns differ. No merges lead to the last."""
    return [
        *gpt2_ranks(3000),
        b"\n ",
        b"  ",
        b".\n",
        b"/\n",
        b"'L",
        b"123",
        b"aE",
        b"\r\n",
        b"eEaAb",
    ]


def test_a_published_rank_file_is_known_and_equals_gpt2(tmp_path):
    tokenizer = tm.load_tokenizer(write_ranks(tmp_path / "ranks", gpt2_ranks()))
    assert tokenizer.fingerprint == tm.load_tokenizer("openai-community/gpt2").fingerprint


@pytest.mark.parametrize("pattern", ["r50k_base", "cl100k_base", "o200k_base"])
@pytest.mark.parametrize("left_out", [None, b"\n "])
def test_a_rank_file_gives_tiktokens_ids(pattern, left_out, tokens, tmp_path, monkeypatch):
    tokens = [token for token in tokens if token != left_out]
    ranks = {token: rank for rank, token in enumerate(tokens)}
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: ranks)
    regex = getattr(openai_public, pattern)()["pat_str"]
    peer = tiktoken.Encoding(
        "peer", pat_str=regex, mergeable_ranks=ranks, special_tokens={"</s>": len(ranks)}
    )
    file = write_ranks(tmp_path / "tokenizer.model", tokens)
    with pytest.raises(ConfigError, match="does not say how text is split"):
        tm.load_tokenizer(file)
    tokenizer = tm.load_tokenizer(f"tiktoken:{file},pattern={pattern},special_tokens=</s>")
    texts = [*TEXTS, "eEaAb", "a\n ", "a \n\xa0 </s>"]
    assert tokenizer.encode_batch(texts) == [peer.encode(t, allowed_special="all") for t in texts]
    assert_survives(tokenizer, tmp_path / "saved")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("pattern", ["v1", "v2"])
def test_tiktokenizer_equals_megatrons(pattern, tokens, tmp_path):
    from megatron.core.tokenizers.text.libraries.tiktoken_tokenizer import TikTokenTokenizer

    entries = [
        {"rank": n, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
        for n, token in enumerate(sorted(tokens[:256]) + tokens[256:])
    ]
    (file := tmp_path / "ranks.json").write_text(json.dumps(entries))
    size = 1000 + len(tokens) - 1
    peer = TikTokenTokenizer(str(file), pattern=pattern, vocab_size=size)
    ours = megatron("TikTokenizer", tokenizer_model=file, tiktoken_pattern=pattern, vocab_size=size)
    texts = [*TEXTS, "<SPECIAL_999>"]
    assert ours.encode_batch(texts) == list(map(peer.text_to_ids, texts))
    assert (ours.vocab_size, ours.special_ids["eod"]) == (size, peer.eos_id)
    with pytest.raises(ConfigError, match="--vocab-size is 131072"):
        megatron("TikTokenizer", tokenizer_model=file)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("specials", "keep"), [([], False), (["1234", "</s>", "'LL"], False), ([], True)]
)
def test_sentencepiece_types_equal_megatrons(specials, keep, spiece, tmp_path):
    from megatron.core.tokenizers.text.libraries import sentencepiece_tokenizer as module

    peer = module.SentencePieceTokenizer(spiece, specials, bool(specials), not keep)
    ours = megatron(
        "Llama2Tokenizer",
        tokenizer_model=spiece,
        tokenizer_special_tokens=specials,
        tokenizer_sentencepiece_legacy=bool(specials),
        no_tokenizer_sentencepiece_ignore_extra_whitespaces=keep,
    )
    assert ours.encode_batch(TEXTS) == list(map(peer.text_to_ids, TEXTS))
    assert (ours.vocab_size, ours.template()) == (peer.vocab_size, ([], []))
    assert_survives(ours, tmp_path)


def assert_like_transformers(name, specials=()):
    from transformers import AutoTokenizer

    peer = AutoTokenizer.from_pretrained(name)
    peer.add_special_tokens({"additional_special_tokens": list(specials)})
    ours = megatron("HuggingFaceTokenizer", tokenizer_model=name, tokenizer_special_tokens=specials)
    before, after = ours.template()
    texts = [*TEXTS[-3:], "", "Hello, wörld! <new>x</s>"]
    assert [before + ids + after for ids in ours.encode_batch(texts)] == peer(texts).input_ids
    eod = peer.sep_token_id if peer.eos_token_id is None else peer.eos_token_id
    assert (ours.special_ids["eod"], ours.vocab_size) == (eod, len(peer))


@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-cased", "google-t5/t5-small", "FacebookAI/roberta-base"]
)
def test_the_hugging_face_type_equals_transformers(name):
    assert_like_transformers(name, ["<new>"])


@pytest.mark.parametrize("vocab_files", [False, True])
@pytest.mark.parametrize("key", ["add_bos_token", "add_eos_token"])
def test_the_configs_template_is_applied_as_transformers_does(key, vocab_files, tmp_path):
    if vocab_files:
        for name in ("vocab.json", "merges.txt"):
            shutil.copyfile(INPUT / f"tiny-{name}", tmp_path / name)
    else:
        tiny_tokenizer().save(tmp_path)
    config = {"tokenizer_class": "GPT2Tokenizer", key: True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert_like_transformers(str(tmp_path))


@pytest.mark.parametrize("size", [65499, 65500])
def test_the_null_tokenizer_writes_megatrons_bytes(size, tmp_path):
    result = run_cli(
        *("preprocess", "--input", INPUT / "ids.jsonl", "--output-prefix", tmp_path / "null"),
        *("--tokenizer-type", "NullTokenizer", "--vocab-size", size, "--append-eod"),
        *("--find-optimal-num-workers", "--workers-to-check", 2, 4, "--max-documents", 1),
        *("--null-tokenizer-pad-id", -1, "--tokenizer-hf-no-use-fast", "--trust-remote-code"),
    )
    assert result.returncode == 0, result.stderr
    for end in ("bin", "idx"):
        golden = GOLDEN / f"megatron/std/null_{size}_text_document.{end}"
        assert (tmp_path / f"null_text_document.{end}").read_bytes() == golden.read_bytes()
    corpus = tm.Corpus(tmp_path / "null_text_document")
    assert corpus.tokenizer.decode(corpus[0]) == f"1 2 3 {size - 1}"


@pytest.mark.parametrize("text", ["1 two", "1  2", "-1", "10", "9" * 5000])
def test_the_null_tokenizer_names_a_text_that_is_no_ids(text):
    with pytest.raises(BadText, match="is not an id from 0 to 9") as error:
        megatron("NullTokenizer", vocab_size=10).encode_batch(["1", "", text])
    assert pickle.loads(pickle.dumps(error.value)).number == 2


def test_flags_that_cannot_be_honoured_are_refused(spiece, tmp_path):
    tiny_tokenizer().save(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"auto_map": {}}')
    (tmp_path / "meta").write_text('{"library": "huggingface", "class_path": "mine"}')
    call = ["preprocess", "--input", write_jsonl(tmp_path / "in.jsonl", ["a"])]
    call += ["--output-prefix", tmp_path / "out", "--tokenizer-type"]
    folder = ["HuggingFaceTokenizer", "--tokenizer-model", tmp_path]
    model = ["SentencePieceTokenizer", "--tokenizer-model", spiece]
    for flags, reason in [
        ([*folder, "--trust-remote-code"], "tokenmill runs none"),
        ([*folder, "--tokenizer-metadata", tmp_path / "meta"], "names a class to import"),
        ([*model, "--tokenizer-metadata", tmp_path / "meta"], "the library sentencepiece"),
        ([*model, "--tokenizer-special-tokens", "<a>"], "--tokenizer-sentencepiece-legacy"),
        (["NullTokenizer"], "needs --vocab-size"),
        (["NullTokenizer", "--vocab-size", 5, "--null-tokenizer-eod-id", 5], "Give 0 to 4"),
        (["SFTTokenizer"], "chat messages"),
    ]:
        result = run_cli(*call, *flags)
        assert result.returncode == 2 and reason in result.stderr


def lingvo_cases(kind):
    folder = shared_file("golden/lingvo")
    return [(folder, case) for case in json.loads((folder / "tokenizers.json").read_text())[kind]]


def test_lingvos_vocab_file(tmp_path):
    for folder, case in lingvo_cases("vocab_file"):
        spelling = f"lingvo-vocab:{folder / case['vocab']},delimiter={case['delimiter']}"
        tokenizer = tm.load_tokenizer(spelling)
        options = {key: case[key] for key in ("max_length", "append_eos", "pad_to_max_length")}
        rows = tm.ids_labels_paddings(tokenizer, case["texts"], **options)
        for key in ("ids", "labels", "paddings"):
            assert rows[key].tolist() == case[key]
        assert_survives(tokenizer, tmp_path, case["texts"])


def test_lingvos_bpe(tmp_path):
    for folder, case in lingvo_cases("bpe"):
        words, codes = folder / case["words"], folder / case["codes"]
        tokenizer = tm.load_tokenizer(f"lingvo-bpe:{words},codes={codes}")
        rows = tm.ids_labels_paddings(tokenizer, case["texts"], case["max_length"])
        assert rows.labels.tolist() == case["labels"]
        real = [labels[pads == 0] for labels, pads in zip(rows.labels, rows.paddings, strict=True)]
        assert list(map(tokenizer.decode, real)) == [text.strip() for text in case["decoded"]]
        assert tokenizer.encode("A unseen") == [52, 0]
        assert_survives(tokenizer, tmp_path, case["texts"])


def test_lingvos_wpm(tmp_path):
    for folder, case in lingvo_cases("wpm"):
        spelling = f"lingvo-wpm:{folder / case['vocab']},merge_prob={case['merge_prob']}"
        tokenizer = tm.load_tokenizer(spelling)
        assert tokenizer.encode(case["text"]) == case["piece_ids"]
        assert tokenizer.decode(case["piece_ids"]) == case["decoded"]
        assert_survives(tokenizer, tmp_path)


def test_wpm_merges_the_lowest_id_first_and_the_leftmost_on_ties(tmp_path):
    draw = random.Random(1)
    longer = {"".join(draw.choices("abc▁", k=draw.randint(2, 4))): 0 for _ in range(90)}
    pieces = ["<unk>", "<s>", "</s>", *longer, *"ab▁"]
    (tmp_path / "wpm").write_text("\n".join(pieces), encoding="utf-8")
    tokenizer = tm.load_tokenizer(f"lingvo-wpm:{tmp_path / 'wpm'}")
    for length in [*range(1, 100)] * 3:
        word = "".join(draw.choices("aaabbbc", k=length))
        parts = [each if each in pieces else "<unk>" for each in "▁" + word]
        while found := [
            (pieces.index(pair), at)
            for at in range(len(parts) - 1)
            if (pair := parts[at] + parts[at + 1]) in pieces
        ]:
            number, at = min(found)
            parts[at : at + 2] = [pieces[number]]
        assert tokenizer.encode(word) == list(map(pieces.index, parts))


def test_a_vocab_file_splits_into_characters_and_decodes_by_its_ids(tmp_path):
    (tmp_path / "v").write_text("ø\t7\n<unk>\t0\n<s>\t1\n</s>\t2\n", encoding="utf-8")
    tokenizer = tm.load_tokenizer(f"lingvo-vocab:{tmp_path / 'v'},delimiter=")
    assert (tokenizer.encode("ø x"), tokenizer.decode([7, 7])) == ([7, 0], "øø")
    counted = tm.load_tokenizer(f"lingvo-vocab:{tmp_path / 'v'},ids_from_file=false")
    assert counted.encode("ø x </s>") == [0, 1, 3]


@pytest.mark.parametrize(
    ("spelling", "content", "expected"),
    [
        ("{}", "words", "is no tokenizer.json"),
        ("{}", "\n\x0e\n\x05<unk>\x15cut", "not a valid SentencePiece model"),
        ("tiktoken:{},pattern=v1", "YQ== 0\nYQ== 1\n", "line 2"),
        ("tiktoken:{},pattern=v1", "YQ== 0\n", "no token for the byte 0"),
        ("lingvo-vocab:{}", "<unk>\n", "line 1"),
        ("lingvo-vocab:{}", "<unk>\t0\n<S>\t1\n</s>\t2\n", "must hold either"),
        ("lingvo-bpe:{}", "", "needs its codes file"),
        ("lingvo-bpe:{0},codes={0}", "a 0\nb 1\nc 3\n", "line 3"),
        ("lingvo-wpm:{}", "<unk>\n", "no line <s>"),
        ("lingvo-wpm:{},merge_prob=x", "", "Give a number"),
        ("lingvo-wpm:{},merge_prop=1", "", "Did you mean merge_prob"),
        ("lingvo-wmp:{}", "", "Did you mean lingvo-wpm"),
    ],
)
def test_a_wrong_file_or_spelling_is_explained(spelling, content, expected, tmp_path):
    (tmp_path / "file").write_text(content)
    with pytest.raises(tm.TokenmillError, match=expected):
        tm.load_tokenizer(spelling.format(tmp_path / "file"))


def test_the_frozen_description_still_loads_and_a_newer_one_is_refused(tmp_path):
    tokenizer = tm.load_tokenizer(FROZEN / "tokenizer-v1")
    assert tokenizer.encode("a mill [MASK]") == [3, 4, 8]
    assert tokenizer.fingerprint == "2655bdd2cd7a7a5dc76e2e7fdc372bd5"
    for content, expected in [('{"version": 2}', "Upgrade"), ("[]", "not a valid tokenizer")]:
        (tmp_path / "tokenmill_tokenizer.json").write_text(content)
        with pytest.raises(DataError, match=expected):
            tm.load_tokenizer(tmp_path)
