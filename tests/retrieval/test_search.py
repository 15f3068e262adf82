"""`tokenmill search` on corpora and runs, and the steps that it names."""

import json
import os
import pty
import random
import subprocess
from collections import defaultdict

import pytest
from support import TOKENMILL, make_corpus, run_cli, write_jsonl

import tokenmill as tm

WORDS = [
    "mill",
    "river",
    "stone",
    "grain",
    "wheel",
    "water",
    "bread",
    "flour",
    "oven",
    "miller",
    "sack",
    "cart",
    "horse",
    "barn",
]
RNG = random.Random(0)
WEB = [" ".join(RNG.choices(WORDS, k=RNG.choice([15, 150]))) + "." for _ in range(40)]
BOOKS = [f"Chapter {n}: the \x1b[31m[bold]wolf[/bold] came {n} times." for n in range(40)]
SMALL = {"data.seq_length": 16, "data.batch_size": 4, "data.split": "8,1,1", "model.layers": 1}
SMALL |= {"model.hidden": 16, "train.eval_batches": 1}


def train(folder, name, settings, **options):
    tm.run_experiment(tm.override(tm.get_experiment(name), settings), folder, **options)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    web, books = make_corpus(folder, WEB, "web"), make_corpus(folder, BOOKS, "books")
    train(folder / "run", "lm.gpt.Tiny", SMALL | {"data.train": web.path, "train.steps": 20})
    later = {"data.train": f"3 {web.path} 1 {books.path}", "train.steps": 60, "data.batch_size": 6}
    train(folder / "run", "lm.gpt.Tiny", SMALL | later, allow_change=True)
    return folder / "run", web, books


def traced(run, steps):
    """By corpus and document: each step with a range of tokens that it read."""
    found = defaultdict(list)
    for step in range(1, steps + 1):
        for piece in (piece for row in tm.trace(run, step) for piece in row):
            found[piece.corpus.path, piece.document].append((step, piece.start, piece.stop))
    return found


def agrees(run, steps, corpora):
    found = traced(run, steps)
    for corpus in corpora:
        assert any(path == corpus.path for path, _ in found)
        for document in range(0, len(corpus), 3):
            wanted = sorted({step for step, *_ in found[corpus.path, document]})
            assert tm.steps_of(run, corpus, document) == wanted


def as_json(*arguments):
    done = run_cli("search", *arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_steps_of_a_run_that_changed_its_data(project):
    agrees(project[0], 60, project[1:])


@pytest.mark.parametrize("kind", ["pool", "stacked", "shuffled", "megatron", "tasks"])
def test_the_steps_of_other_runs(kind, project, tmp_path):
    _, web, books = project
    both, name = {"data.train": f"1 {web.path} 1 {books.path}"}, "lm.gpt.Tiny"
    if kind == "pool":
        pairs = [{"prompt": text[:12], "text": text[12:]} for text in BOOKS]
        books = make_corpus(tmp_path, pairs, "pairs", prompt_key="prompt")
        name, both = "lm.glm.Tiny", {"data.train": web.path, "data.supervised": books.path}
        both |= {"data.supervised_share": 0.3, "data.seq_length": 64}
    elif kind == "stacked":
        name = "lm.xl.Tiny"
    else:
        both |= {"data.order": "megatron"} if kind == "megatron" else {"data.shuffle_split": True}
    config = tm.override(tm.get_experiment(name), SMALL | both | {"train.steps": 30})
    if kind == "tasks":
        tasks = {x.name: tm.override(config, {"data.train": x.path}) for x in (web, books)}
        config = tm.MultiTask(tasks=tasks, train=config.train)
    tm.run_experiment(config, tmp_path / "run")
    agrees(tmp_path / "run", 30, [web, books])


def test_a_hit_in_a_run_has_its_split_and_the_steps_that_read_its_tokens(project):
    run, web, books = project
    found, result = traced(run, 45), as_json(run, "ill", "--limit", 9999, "--step", 45)
    assert result["count"] == len(result["hits"]) == sum(text.count("ill") for text in WEB)
    for hit in result["hits"]:
        pieces = found[hit["corpus"], hit["document"]]
        assert hit["steps"] == sorted(
            {n for n, a, b in pieces if a < hit["stop"] and b > hit["start"]}
        )
        assert hit["split"] == ["train", "validation", "test"][max(hit["document"] // 4 - 7, 0)]
    assert {bool(hit["steps"]) for hit in result["hits"]} == {True, False}
    assert {x["corpus"] for x in as_json(run, ".", "--limit", 99)["hits"]} == {web.path, books.path}


def test_hits_are_printed_in_context_and_stay_text(project):
    _, _, books = project
    done = run_cli("search", books.path, "wol", "--limit", 2)
    assert done.stdout.splitlines()[0].startswith(f"{books.origin(0).path}:1  ")
    assert "[bold]«wol»f[/bold]" in done.stdout and "\x1b" not in done.stdout
    assert done.stdout.endswith("40 hits, of which 2 shown.\n")

    reader, writer = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": ""}
    command = [*TOKENMILL, "search", books.path, "-", "--limit", "1"]
    subprocess.run(command, input=b"\xef\xbb\xbf\x1b[31m[bold]\r\n", stdout=writer, env=environment)
    shown = os.read(reader, 1 << 16).decode()
    assert "\x1b[1;33m«\\x1b[31m[bold]»" in shown and "\x1b[31m" not in shown
    os.close(reader), os.close(writer)


def test_spans_are_marked_with_their_lines_and_steps(project):
    run, web, _ = project
    step, piece = 30, next(row[0] for row in tm.trace(run, 30) if row[0].corpus.path == web.path)
    text = f"Zzz {WEB[piece.document]} Qqq"
    (span,) = as_json(run, text, "--spans")["spans"]
    assert text[span["start"] : span["stop"]] == WEB[piece.document]
    assert step in span["hits"][0]["steps"]
    printed = run_cli("search", run, text, "--spans").stdout
    assert printed.startswith(f"Zzz «{WEB[piece.document]}»[1] Qqq\n")
    assert f"{piece.path}:{piece.line}" in printed and "train split, step" in printed


def test_generate_marks_what_it_copied(project, tmp_path):
    run, web, _ = project
    prompt = ["--prompt", WEB[3][:70], "--max-new-tokens", 3, "--attribute"]
    done = run_cli("generate", run, *prompt)
    assert done.stdout.startswith(f"«{WEB[3][:60]}") and f"{web.origin(3).path}:4" in done.stdout
    tm.export(run, tmp_path / "export")
    assert "not part of a run" in run_cli("generate", tmp_path / "export", *prompt).stderr


def test_contamination_as_of_a_step(project, tmp_path):
    run = project[0]
    long = [n for n, text in enumerate(WEB) if len(text) > 400]
    passages = [" ".join(WEB[n].split()[50:66]) for n in long]
    items = [{"question": text.upper().replace(" ", ", ", 1)} for text in passages]
    file = write_jsonl(tmp_path / "test.jsonl", [*items, {"question": "a b c d e f g h"}])
    firsts = [tm.search(run, text)["hits"][0]["steps"][:1] for text in passages]
    counts = []
    for step in 3, 60:
        result = as_json(run, "--against", file, "--step", step)
        wanted = [(line, *own) for line, own in enumerate(firsts, 1) if own and own[0] <= step]
        assert [(item["line"], item["first_step"]) for item in result["items"]] == wanted
        assert (result["in_data"], result["total"]) == (len(items), len(items) + 1)
        counts.append(len(wanted))
    assert 0 < counts[0] < counts[1] < len(items)
    assert f"trained on {counts[1]} of" in run_cli("search", run, "--against", file).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "query is empty"),
        ([], "either a TEXT"),
        (["mill", "--step", 3], "not a run"),
        (["--against", "x.jsonl"], "not a run"),
        (["mill", "--min-tokens", 3], "no effect"),
        (["1,x", "--ids"], "'x' is not a token id"),
        (["mill", "--min-tokens", 0], "no effect"),
        (["--jsn"], "Did you mean --json"),
        (["mill", "--limit", -1], "limit is -1"),
        (["\udcff"], "not UTF-8"),
    ],
)
def test_a_wrong_call_is_named(arguments, message, project):
    done = run_cli("search", project[1].path, *arguments)
    assert done.returncode in (1, 2) and message in done.stderr


def test_the_text_may_follow_a_flag(project):
    path = project[2].path
    assert as_json(path, "--limit", 1, "wolf")["count"] == 40
    assert run_cli("search", path, "--limit", 1, "--", "--wolf").stdout == "0 hits.\n"
    assert as_json(path, "--ids", "0")["count"] == 40


def test_a_run_without_a_test_split_shows_the_hits_that_it_trained_on_first(project, tmp_path):
    settings = {"data.train": project[1].path, "data.split": "949,50,1", "train.steps": 3}
    train(tmp_path, "lm.gpt.Tiny", SMALL | settings)
    everything = tm.search(tmp_path, "barn cart", limit=None)["hits"]
    (hit,) = tm.search(tmp_path, "cart", limit=1)["hits"]
    assert hit["steps"] and hit["document"] > 0 and not all(x["steps"] for x in everything)
    for step in -1, 10**30:
        with pytest.raises(tm.TokenmillError, match="step is"):
            tm.search(tmp_path, "cart", step=step)
    with pytest.raises(tm.TokenmillError, match="The query is"):
        tm.search(tmp_path, 464)


def test_contamination_through_unknown_tokens_and_near_copies(tmp_path, caplog):
    maths = "If x^2 < {y} and y^3 < {z} then what is the largest whole value of x^4 here"
    copied = "Which of the nine planets that orbit our own sun has the most moons today"
    chinese = "北京是中国的首都也是一座历史悠久的城市"
    posts = [f"{WEB[n % 2 + 1]} {max(WEB, key=len)} {copied} {n}" for n in range(14)]
    t5 = tm.load_tokenizer("google-t5/t5-small")
    corpus = make_corpus(tmp_path, [maths, chinese, *posts, *WEB], tokenizer=t5)
    train(tmp_path / "run", "lm.gpt.Tiny", SMALL | {"data.train": corpus.path, "train.steps": 1})
    file = write_jsonl(tmp_path / "test.jsonl", [maths, copied, chinese])
    result = tm.find_contamination(tmp_path / "run", file, step=500)
    assert ([item["line"] for item in result["items"]], result["unsure"]) == ([1, 2], 1)
    assert "no tokens for. The first is" in caplog.text
