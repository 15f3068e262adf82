import re

import pytest
from support import make_corpus, run_cli, write_corpus

import tokenmill as tm

TEXT = "the mill stands by the river. its wheel turns all day! who brings the grain? nobody knows."


def test_loss_segments_and_padding_are_shown(tmp_path):
    masks = [[0, 0, 1, 1], [1, 1]]
    corpus = write_corpus(tmp_path / "c", [[1, 2, 3, 4], [5, 6]], vocab_size=9, masks=masks)
    lines = tm.preview(corpus, tm.Causal(8, packing="whole"), rows=1).plain.splitlines()
    assert lines[2].startswith(f"Row 0: 8 wide, 3 with loss; from {tmp_path}/c.jsonl:")
    assert sorted(lines[3:]) == [
        "padding: 2 tokens",
        "positions 0-1: 5« 6»",
        "positions 0-3: 1 2« 3 4»",
    ]


@pytest.mark.parametrize("options", [{}, {"sentinel_token": True}, {"no_block_position": True}])
def test_part_b_put_back_into_part_a_is_the_text(tmp_path, options):
    corpus = make_corpus(tmp_path, [TEXT])
    objective = tm.BlankInfilling(128, sample_one_document=True, no_shuffle_block=True, **options)
    shown = tm.preview(corpus, objective, rows=1).plain
    blocks = re.findall(r"^Part B.* \| «(.*)<\|endofpiece\|>»$", shown, re.MULTILINE)
    part_a = re.search(r"^Part A: \[CLS\](.*)$", shown, re.MULTILINE)[1]
    assert len(blocks) > 1
    filled = re.sub(r" \[\d+, \[MASK\d*\]\]", lambda _: blocks.pop(0), part_a)
    assert (filled, blocks) == (TEXT + "<|endoftext|>", [])


@pytest.mark.parametrize(
    ("tokenizer", "flags", "expected"),
    [
        (None, "--objective causal-streams", "reset"),
        (None, "--objective glm --preset 10b --set bert_prob=0 --set gap_sentence_prob=0", "gMASK"),
        (None, "--objective BlankInfilling --set masked_lm=True", "[MASK]]"),
        ("google-bert/bert-base-uncased", "--objective masked_lm", "[MASK]]"),
        ("google-t5/t5-small", "--objective SpanCorruption", "<extra_id_0>]"),
    ],
)
def test_every_objective_can_be_previewed(tmp_path, tokenizer, flags, expected):
    corpus = make_corpus(tmp_path, [TEXT * 9] * 3, tokenizer=tokenizer)
    result = run_cli("preview", corpus.path, *flags.split())
    assert (expected in result.stdout, "«" in result.stdout) == (True, True), result.stderr


def test_colours_are_ours_and_the_texts_escapes_and_markup_stay_text(tmp_path, monkeypatch):
    corpus = make_corpus(tmp_path, ["a \x1b[2J [bold]b"])
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    shown = run_cli("preview", corpus.path, "--set", "packing=whole").stdout
    assert ("\x1b[32m«" in shown, "\\x1b[2J [bold]b" in shown) == (True, True)
    assert "\x1b[2J" not in shown


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--objective Casual", "Causal"),
        ("--set pack=whole", "packing"),
        ("--preset x", "presets"),
        ("--objective Cloze", "needs cls_id"),
    ],
)
def test_a_wrong_name_gets_a_suggestion(flags, named):
    result = run_cli("preview", "unread", *flags.split())
    assert (result.returncode, named in result.stderr) == (2, True)


def test_an_input_below_the_working_folder_is_named_from_there(tmp_path, monkeypatch):
    corpus = write_corpus(tmp_path / "c", [[1, 2, 3, 4, 5]], vocab_size=9)
    monkeypatch.chdir(tmp_path)
    assert "; from c.jsonl:1\n" in tm.preview(corpus, tm.Causal(4), rows=1).plain
