"""Loss masks: prompts and GLM's readers."""

import json
import shlex

import pytest
from support import (
    GOLDEN,
    make_corpus,
    run_cli,
    shared_file,
    tiny_tokenizer,
    with_loss,
    write_jsonl,
)

import tokenmill as tm

END = "<|endoftext|>"


def test_a_prompt_has_no_loss_and_the_end_token_has(tmp_path, small_blocks):
    records = [{"q": "Why? ", "text": "So."}, {"q": "", "text": "a"}, {"q": "b", "text": ""}] * 40
    corpus = make_corpus(
        tmp_path, [*records, {"q": "", "text": ""}], prompt_key="q", prepend_bos=True
    )
    expected = [f"{END}Why? [So.{END}]", f"{END}[a{END}]", f"{END}b[{END}]"] * 40
    assert [with_loss(corpus, n) for n in range(121)] == [*expected, ""]
    corpus.verify()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"chat": True}, "no chat template"),
        ({"chat": True, "chat_template": "{% if"}, "The chat template, line 1"),
        ({"chat_template": "{{ 1 }}"}, "Add --chat"),
        ({"chat": True, "preset": "test"}, "do not go together"),
        ({"prompt_key": "text"}, "each key once"),
        ({"prompt_key": "q", "presplit_sentences": True}, "one sequence"),
        ({"preset": "wudau"}, "Did you mean wudao"),
        ({"preset": "keys"}, "endofpiece"),
    ],
)
def test_options_that_cannot_work_are_refused_before_writing(tmp_path, options, named):
    with pytest.raises(tm.TokenmillError, match=named):
        make_corpus(tmp_path, ["a"], **options)
    assert [file.name for file in tmp_path.iterdir()] == ["corpus.jsonl"]


LONG = "x" * 101


@pytest.mark.parametrize(
    ("preset", "records", "expected"),
    [
        ("wikipedia", [{"text": "“a” – ‘b’"}], ["\"a\" - 'b'"]),
        ("baike", [{"title": "“t”", "content": "c"}, {"abstract": "a"}], ["“t”c", "a"]),
        ("wudao", [{"title": " t ", "content": LONG}, {"content": LONG[1:]}], [f"t {LONG}"]),
        (
            "cc-news",
            [{"title": "t", "description": d, "maintext": LONG} for d in ("xx", " d")],
            [f"t {LONG}", f"t d {LONG}"],
        ),
        (
            "zhihu",
            [
                {"q_title": "t", "q-content": LONG, "ans-content": "a", "ans-up-num": "1001"},
                {"q_title": "t", "ans-content": "a", "ans-up-num": 1000},
            ],
            [f"问题：t问题描述：{LONG[1:]}......回答用户： 回答：[a]"],
        ),
        (
            "zhidao",
            [
                {
                    "title": "t",
                    "best_answer": {"content": LONG[:11]},
                    "other_answers": [{"content": LONG[:11]}, {"content": LONG}],
                }
            ],
            [f"问题：t问题描述：回答：[{text}]" for text in (LONG[:11], LONG)],
        ),
    ],
)
def test_presets_follow_glms_readers(tmp_path, preset, records, expected):
    corpus = make_corpus(tmp_path, records, preset=preset, append_eod=False)
    masked = corpus.loss_mask(0) is not None
    show = (
        (lambda n: with_loss(corpus, n)) if masked else lambda n: corpus.tokenizer.decode(corpus[n])
    )
    assert list(map(show, range(len(corpus)))) == expected


def test_the_pile_preset_drops_and_thins_by_source(tmp_path):
    records = [
        {"text": f"{name} {number}", "meta": {"pile_set_name": name}}
        for name in ("Github", "ArXiv", "Books3")
        for number in range(1000)
    ]
    corpus = make_corpus(tmp_path, records, preset="pile")
    names = [corpus.tokenizer.decode(ids).split()[0] for ids in corpus]
    assert (names.count("Github"), names.count("Books3")) == (0, 1000)
    assert 250 < names.count("ArXiv") < 350
    assert corpus.store.manifest.counts == {"filtered_out": 3000 - len(corpus)}


def test_a_record_of_another_corpus_is_bad_and_not_empty(tmp_path):
    with pytest.raises(tm.TokenmillError, match="line 1: the preset reads title, content"):
        make_corpus(tmp_path, [{"text": LONG}], preset="wudao")


@pytest.mark.parametrize(("name", "preset"), [("pairs", "test"), ("keys", "keys")])
def test_glms_own_documents(tmp_path, name, preset):
    model = shared_file("golden/glm/cog-pretrain.model")
    source = GOLDEN / "glm" / "lazy" / f"{name}.jsonl"
    (corpus,) = tm.preprocess(source, tmp_path / "out", f"glm:{model}", preset=preset).corpora
    found = [
        {"tokens": corpus[n].tolist(), "loss_masks": corpus.loss_mask(n).tolist()}
        for n in range(len(corpus))
    ]
    assert found == json.loads(source.with_name("expected.json").read_text())[name]


def test_several_prompts_are_joined_by_a_blank_line(tmp_path):
    records = [{"do": "Add.", "input": given, "text": "3"} for given in ("1 2", "", None)]
    corpus = make_corpus(tmp_path, records, prompt_key=["do", "input"], append_eod=False)
    assert [with_loss(corpus, n) for n in range(3)] == ["Add.\n\n1 2[3]", "Add.[3]", "Add.[3]"]


def test_a_blank_in_a_glm_prompt_is_counted_or_is_the_blank(tmp_path):
    tiny_tokenizer().save(tmp_path / "tok")
    options = {"prompt_key": "q", "tokenizer": f"glm:{tmp_path}/tok"}
    records = [{"q": "The [MASK] turns.", "text": "wheel"}]
    corpus = make_corpus(tmp_path, records, **options)
    assert corpus.store.manifest.counts == {"spelled_blanks": 1}
    corpus = make_corpus(tmp_path, records, "blank", literal_special_tokens=False, **options)
    assert corpus.special_ids["mask"] in corpus[0]


@pytest.mark.parametrize(
    ("tokenizer", "flags", "experiment"),
    [
        ("google-bert/bert-base-uncased", [], "lm.glm.Tiny"),
        ("google-t5/t5-small", ["--append-eod"], "lm.glm.Tiny"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", ["--chat"], "tune.chat.LoRA"),
    ],
)
def test_the_suggested_command_fits_the_corpus_and_runs(tmp_path, tokenizer, flags, experiment):
    text = "The river turns the wheel, and the wheel turns the stone."
    messages = [{"role": role, "content": text} for role in ("user", "assistant")]
    write_jsonl(tmp_path / "in.jsonl", [{"text": text, "messages": messages}] * 400)
    files = ["--input", tmp_path / "in.jsonl", "--output-prefix", tmp_path / "out"]
    printed = run_cli("preprocess", *files, "--tokenizer", tokenizer, *flags).stdout
    _, _, name, _, _, *keys = shlex.split(printed.partition("Next: ")[2])
    assert name == experiment
    small = {"train.steps": 1, "data.seq_length": 64, "data.batch_size": 1}
    small |= {} if "--chat" in flags else {"model.hidden": 8}
    settings = dict(key.split("=") for key in keys[1::2]) | small | {"train.eval_batches": 1}
    tm.run_experiment(tm.get_experiment(name, settings), tmp_path / "run")
    assert (tmp_path / "run/checkpoints").is_dir()
