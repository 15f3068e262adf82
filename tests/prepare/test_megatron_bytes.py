"""The command line writes what Megatron's own script wrote."""

import shlex
import warnings

import pytest
from punkt_data import NLTK_DATA
from support import GOLDEN, hub_file, missing_tool, run_cli

import tokenmill as tm

MEGATRON = GOLDEN / "megatron"
GPT2 = "--tokenizer-type GPT2BPETokenizer --vocab-file {vocab} --merge-file {merges}"
BERT = "--tokenizer-type BertWordPieceLowerCase --vocab-file {wordpiece}"
HF = "--tokenizer-type HuggingFaceTokenizer --tokenizer-model"
CLASSIC = (
    "--vocab {} --dataset-impl mmap --tokenizer-type GPT2BPETokenizer --merge-file {} "
    "--json-keys content --workers 10 --chunk-size 500 --append-eod"
)
CASES = [
    ("2023/seed", "seed", CLASSIC.format("{vocab}", "{merges}")),
    ("2023/tiny_vocab", "seed", CLASSIC.format("{tiny}-vocab.json", "{tiny}-merges.txt")),
    ("std/seed", "seed", f"{GPT2} --json-keys content --append-eod --workers 1"),
    ("std/gpt2_eod", "edge", f"{GPT2} --json-keys text title --append-eod --workers 1"),
    ("std/gpt2", "edge", f"{GPT2} --workers 1"),
    ("std/gpt2", "edge", f"{GPT2} --workers 4 --partitions 2 --log-interval 5"),
    ("std/gpt2", "edge", f"{GPT2} --keep-newlines --lang german --chat-template x"),
    ("std/gpt2", "edge", f"{GPT2} --engine reference"),
    ("std/gpt2", "edge", "--tokenizer openai-community/gpt2"),
    ("std/gpt2", "edge", f"{HF} openai-community/gpt2"),
    ("std/bert", "edge", f"{BERT} --workers 1"),
    ("std/bert", "edge", f"{HF} google-bert/bert-base-uncased"),
    ("std/bert_eod", "edge", f"{BERT} --append-eod --workers 1"),
    ("std/bert_bare", "edge", f"{BERT} --tokenizer-hf-no-include-special-tokens --workers 1"),
    ("std/bert_bare", "edge", "--tokenizer google-bert/bert-base-uncased"),
    ("std/lists", "lists", f"{GPT2} --append-eod --workers 1"),
    *[(f"std/corpus_{x}", f"corpus_{x}", f"{GPT2} --append-eod --workers 1") for x in "abc"],
]


def preprocess(folder, source, flags):
    files = {
        "vocab": hub_file("openai-community/gpt2", "vocab.json"),
        "merges": hub_file("openai-community/gpt2", "merges.txt"),
        "wordpiece": hub_file("google-bert/bert-base-uncased", "vocab.txt"),
        "tiny": MEGATRON / "input" / "tiny",
    }
    words = [word.format(**files) for word in shlex.split(flags)]
    source = MEGATRON / "input" / f"{source}.jsonl"
    return run_cli("preprocess", "--input", source, "--output-prefix", folder / "out", *words)


@pytest.mark.parametrize(("golden", "source", "flags"), CASES)
def test_the_bytes_are_megatrons(tmp_path, golden, source, flags):
    result = preprocess(tmp_path, source, flags)
    assert result.returncode == 0, result.stderr
    written = [*tmp_path.glob("*.bin"), *tmp_path.glob("*.idx")]
    assert len(written) == (4 if "title" in flags else 2)
    for file in written:
        expected = MEGATRON / (golden + file.name.removeprefix("out"))
        assert file.read_bytes() == expected.read_bytes(), file.name
    assert all("_document." in file.name for file in tmp_path.iterdir())


@pytest.fixture
def punkt(monkeypatch):
    import nltk

    monkeypatch.setattr(nltk.data, "path", [str(NLTK_DATA), *nltk.data.path])
    try:
        nltk.data.find("tokenizers/punkt_tab/english/")
    except LookupError:
        missing_tool("NLTK's Punkt model")


@pytest.mark.parametrize(
    ("golden", "flags"),
    [
        ("sent_bert", BERT),
        ("sent_gpt2", f"{GPT2} --append-eod --lang english"),
        ("sent_gpt2_nl", f"{GPT2} --keep-newlines --append-eod"),
    ],
)
def test_sentences_are_megatrons(tmp_path, punkt, golden, flags):
    result = preprocess(tmp_path, "prose", f"{flags} --split-sentences")
    assert result.returncode == 0, result.stderr
    for name in ("_text_sentence.bin", "_text_sentence.idx"):
        expected = (MEGATRON / "std" / (golden + name)).read_bytes()
        assert (tmp_path / f"out{name}").read_bytes() == expected


def test_a_language_without_a_model_says_how_to_get_one(tmp_path):
    result = preprocess(tmp_path, "prose", f"{GPT2} --split-sentences --lang klingon")
    assert (result.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "python -m nltk.downloader punkt_tab" in result.stderr


def test_megatron_core_opens_what_we_write(tmp_path, small_blocks):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from megatron.core.datasets.indexed_dataset import IndexedDataset
    assert preprocess(tmp_path, "corpus_a", f"{GPT2} --append-eod").returncode == 0
    path = str(tmp_path / "out_text_document")
    theirs, ours = IndexedDataset(path), tm.Corpus(path)
    assert [theirs[n].tolist() for n in range(len(theirs))] == [d.tolist() for d in ours if len(d)]
    assert len(theirs.document_indices) == len(ours) + 1 > 5


def test_a_special_token_can_be_kept_as_text_as_in_2023(tmp_path):
    result = preprocess(tmp_path, "edge", f"{GPT2} --literal-special-tokens")
    assert "special tokens spelled out" in result.stdout
    expected = (MEGATRON / "2023/gpt2_text_document.bin").read_bytes()
    assert (tmp_path / "out_text_document.bin").read_bytes() == expected


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (f"{GPT2} --dataset-impl lazy", "mmap"),
        (f"{GPT2} --dataset-impl cached", "mmap"),
        ("--tokenizer-type GPT2BPETokenizer --vocab {vocab}", "--merge-file"),
        ("--tokenizer-type GPT2Tokenizer", "GPT2BPETokenizer"),
        ("--append-eod", "--tokenizer"),
        (f"{GPT2} --tokenizer x", "only one"),
        (f"{GPT2} --workers 0", "workers"),
        (f"{GPT2} --json-keys text text", "once"),
        (f"{GPT2} --eod-token nosuchtoken", "--eod-token"),
    ],
)
def test_a_wrong_call_exits_2_and_writes_nothing(tmp_path, flags, named):
    result = preprocess(tmp_path, "edge", flags)
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert named in result.stderr
