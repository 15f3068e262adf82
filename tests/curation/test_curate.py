"""`curate`, `why`, `--write` and `preprocess --curated`, from files to a corpus."""

import gzip
import json
import os
import shutil
import signal
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from crawl import prose, verdicts
from reading import as_tar
from s3_server import s3, s3_server  # noqa: F401
from support import FROZEN, corpus_bytes, run_cli, tiny_tokenizer, write_jsonl

import tokenmill as tm
from tokenmill.curation import applying
from tokenmill.curation.scanning import Scanner
from tokenmill.readers import records

MENU = "Home\nPlease turn on javascript to go on.\n"
TEXTS = [
    prose(0),
    "Too short.",
    MENU + prose(1),
    prose(0),
    prose(0) + "\nAnd so it ends.",
    prose(2),
]
KEPT = [prose(0), prose(1), prose(2)]
DROPS = {2: ("top_2_gram", None), 4: ("exact_duplicate", 1), 5: ("near_duplicate", 1)}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def built(inputs, curated="clean", prefix="corpus", **options):
    (corpus,) = tm.preprocess(inputs, prefix, tiny_tokenizer(), curated=curated, **options).corpora
    return corpus


def texts_of(corpus):
    return [corpus.tokenizer.decode(corpus[number]) for number in range(len(corpus))]


def saved(form, texts, folder):
    rows = [{"id": number, "text": text} for number, text in enumerate(texts)]
    path = folder / f"in.{form}"
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif form == "json":
        path.write_text(json.dumps(rows))
    elif form == "tar":
        path.write_bytes(as_tar({"a.jsonl": write_jsonl(folder / "a", rows).read_bytes()}))
    else:
        content = write_jsonl(path, rows).read_bytes()
        path.write_bytes(gzip.compress(content) if form.endswith("gz") else content)
    return path


@pytest.mark.parametrize("form", ["jsonl", "jsonl.gz", "parquet", "json", "tar"])
def test_the_corpus_and_the_written_file_hold_the_cleaned_kept_texts_with_their_raw_lines(
    form, tmp_path
):
    source = saved(form, TEXTS, tmp_path)
    curation = tm.curate(source, "clean", rules=["fineweb"], write="kept.jsonl.gz")
    assert verdicts(curation) == DROPS
    assert curation.counts == {
        "kept": 3,
        "top_2_gram": 1,
        "exact_duplicate": 1,
        "near_duplicate": 1,
    }
    corpus, path = built(source), str(source) + "::a.jsonl" * (form == "tar")
    assert texts_of(corpus) == KEPT
    assert [corpus.origin(n) for n in range(3)] == [(path, 1), (path, 3), (path, 6)]
    written = list(
        map(json.loads, gzip.decompress((tmp_path / "kept.jsonl.gz").read_bytes()).splitlines())
    )
    assert written == [{"id": n, "text": text} for n, text in zip((0, 2, 5), KEPT, strict=True)]
    assert prose(1).split("\n")[0] in curation.why(path, 3)


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_large_blocks_and_small_files_give_the_same(form, tmp_path, monkeypatch):
    monkeypatch.setattr(applying, "_INDEX_STEP", 7)
    texts = [MENU + prose(n % 700) for n in range(1000)]
    os.mkdir("many")
    for number in range(100):
        write_jsonl(tmp_path / f"many/{number:03}.jsonl", texts[10 * number : 10 * number + 10])
    for name, source in ("one", saved(form, texts, tmp_path)), ("all", "many"):
        assert tm.curate(source, name, rules="c4").counts == {"kept": 700, "exact_duplicate": 300}
        assert texts_of(built(source, name, name + "-corpus")) == list(map(prose, range(700)))
    assert next(tm.Curation("all").dropped())[:4] == (
        str(tmp_path / "many/070.jsonl"),
        1,
        "exact_duplicate",
        (str(tmp_path / "many/000.jsonl"), 1),
    )
    some = tm.preprocess(
        ["many/071.jsonl", "many/003.jsonl"], "some", tiny_tokenizer(), curated="all"
    )
    assert len(some.corpora[0]) == 10 and "98 of the curation's inputs" in some.summary[-1]


def test_records_that_share_a_line_are_told_apart_across_blocks_and_reruns(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "BLOCK_BYTES", 4000)
    rows = [{"text": prose(n % 30), "n": n} for n in range(90)]
    (source := tmp_path / "in.json").write_text(f"[\n{json.dumps(rows)[1:-1]}\n]")
    curation = tm.curate(source, "clean", where="n >= 10", write="kept.jsonl")
    assert [json.loads(line)["n"] for line in open("kept.jsonl")] == list(range(10, 40))  # noqa: SIM115
    assert "in.json:2, record 3 of 90: dropped as where" in curation.why("in.json", 2)

    def stop(progress):
        if progress.documents > 12:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        built(source, progress=stop)
    assert texts_of(built(source)) == [row["text"] for row in rows[10:40]]


def test_python_data_is_curated_and_held_to_its_hashes():
    rows = [{"text": text} for text in TEXTS]
    assert verdicts(tm.curate(rows, "clean", rules="fineweb", write="kept.jsonl")) == DROPS
    assert texts_of(built(rows)) == KEPT
    with pytest.raises(tm.TokenmillError, match="line 1 is not the record"):
        built(rows[::-1], prefix="other")
    with pytest.raises(tm.TokenmillError, match="can be read only once"):
        tm.curate(iter(rows), "again", write="none.jsonl")
    assert not os.path.exists("none.jsonl")


def test_write_keeps_each_records_own_keys(tmp_path):
    rows = [{"a": {"body": MENU + prose(0), "b": None}}, {"z": [1], "a": {"body": prose(1)}}]
    tm.curate(
        write_jsonl(tmp_path / "in.jsonl", rows),
        "clean",
        json_keys="a.body",
        rules="c4",
        write="k.jsonl",
    )
    rows[0]["a"]["body"] = prose(0)
    assert list(map(json.loads, (tmp_path / "k.jsonl").read_text().splitlines())) == rows
    assert texts_of(built("in.jsonl")) == [prose(0), prose(1)]


@pytest.mark.parametrize(
    ("name", "key", "content", "expected"),
    [
        ("a.csv", "text", ",text\n0,TEXT\n", {"": "0", "text": "TEXT"}),
        (
            "a.csv",
            "text",
            "A title\n\nid,Text,id\n1,TEXT,2\n",
            {"id": "1", "Text": "TEXT", "id_3": "2"},
        ),
        ("a.txt", "text", "TEXT\n", {"text": "TEXT"}),
        ("a.jsonl", "m.0.c", '{"m":[{"c":"TEXT"}],"x":NaN}', {"m": [{"c": "TEXT"}], "x": None}),
        ("a.jsonl", "text", '{"Text":"x","text":["TEXT"]}', {"Text": "x", "text": ["TEXT"]}),
        (
            "a.parquet",
            "m.c",
            '{"m":{"c":"TEXT","n":1},"z":2}',
            {"m": {"c": "TEXT", "n": 1}, "z": 2},
        ),
        ("a.tfrecord", "text", '{"text":"TEXT","url":"u"}', {"text": "TEXT", "url": "u"}),
    ],
)
def test_write_reads_a_file_as_the_scan_did_and_cleans_in_place(
    tmp_path, name, key, content, expected
):
    text = prose(0).replace("\n", " ")
    content = content.replace("TEXT", f"{text}[edit]")
    if name.endswith("parquet"):
        pq.write_table(pa.Table.from_pylist([json.loads(content)]), name)
    elif name.endswith("tfrecord"):
        tm.write_tfrecords(name, [json.loads(content)])
    else:
        (tmp_path / name).write_text(content)
    tm.curate(name, "clean", json_keys=key, rules="c4", write="kept.jsonl")
    written = json.loads((tmp_path / "kept.jsonl").read_text())
    assert written == json.loads(json.dumps(expected).replace("TEXT", text))


def test_write_never_replaces_an_input_or_a_benchmark_under_another_name(tmp_path):
    os.symlink(write_jsonl(tmp_path / "a.jsonl", TEXTS), "link.jsonl")
    with pytest.raises(tm.TokenmillError, match="one of the inputs"):
        tm.curate("link.jsonl", "clean", write="a.jsonl")
    with pytest.raises(tm.TokenmillError, match="one of the inputs"):
        tm.curate([{"text": "a"}], "clean", against="link.jsonl", write="a.jsonl")


def test_a_record_that_a_condition_drops_needs_no_text_and_filters_see_raw_text():
    rows = [{"text": None, "n": 1}, {"text": "Home", "n": 5}]
    curation = tm.curate(
        rows, "clean", where="n > 2", rules="c4", filter=lambda text: 1 / len(text)
    )
    assert [drop.reason for drop in curation.dropped()] == ["where", "too_few_sentences"]


def test_an_input_that_is_gone_or_ends_early_is_refused(tmp_path):
    files = [write_jsonl(tmp_path / f"{n}.jsonl", [prose(n)]) for n in range(2)]
    tm.curate(files, "clean")
    files[0].unlink()
    with pytest.raises(tm.TokenmillError, match=r"0\.jsonl, an input .* is gone"):
        built(files[1])
    tm.curate(iter(TEXTS), "stream")
    with pytest.raises(tm.TokenmillError, match="ends after line 5"):
        built(iter(TEXTS[:5]), "stream")


def test_a_changed_threshold_reads_no_text_and_a_changed_line_rule_does(
    tmp_path, monkeypatch, caplog
):
    source = write_jsonl(tmp_path / "in.jsonl", TEXTS)
    tm.curate(source, "clean", rules="fineweb")
    built(source)
    with monkeypatch.context() as patched:
        patched.setattr(Scanner, "__call__", pytest.fail)
        assert verdicts(tm.curate(source, "clean", rules="fineweb")) == DROPS
        strict = tm.curate(source, "clean", rules="fineweb", settings={"near.similarity": 1})
        assert list(verdicts(strict)) == [2, 4]
        long = ["gopher-quality.min_doc_words=99"]
        again = tm.curate(source, "clean", rules="fineweb", dedup="exact", settings=long)
        assert list(verdicts(again)) == [1, 2, 4, 6]
    assert len(os.listdir("clean")) == 7
    with pytest.raises(tm.TokenmillError, match="--curated was"):
        built(source)
    tm.curate(source, "clean", rules="fineweb", settings={"c4.filter_javascript": False})
    assert "javascript" in texts_of(built(source, overwrite=True))[1]


def test_changed_inputs_are_refused_even_with_their_old_size_and_time(tmp_path):
    texts = list(map(prose, range(100)))
    source = write_jsonl(tmp_path / "in.jsonl", texts)
    tm.curate(source, "clean")
    was = source.stat()
    write_jsonl(source, [*texts[:20], texts[20].upper().replace("\\N", "\\n"), *texts[21:]])
    for call in lambda: built(source), lambda: tm.curate(source, "clean"):
        with pytest.raises(tm.TokenmillError, match=r"in\.jsonl has changed"):
            call()
    os.utime(source, ns=(was.st_atime_ns, was.st_mtime_ns))
    with pytest.raises(tm.TokenmillError, match=r"in\.jsonl, line 21 is not the record"):
        built(source)
    assert "cannot be shown" in tm.Curation("clean").why("in.jsonl", 21)
    with pytest.raises(tm.TokenmillError, match="is no input of the curation"):
        built(write_jsonl(tmp_path / "new.jsonl", texts))


def test_bad_records_stop_it_or_are_counted_and_then_stay_out(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [prose(0), {"text": 3}, {"other": ""}, prose(1)])
    with source.open("a") as file:
        file.write("\n{broken\n")
    with pytest.raises(tm.TokenmillError, match=r"in\.jsonl, line 2: 'text' is a number.*skip"):
        tm.curate(source, "clean")
    curation = tm.curate(source, "clean", on_bad_record="skip", write="kept.jsonl")
    assert curation.counts == {"kept": 2, "bad_record": 3}
    assert "not valid JSON" in curation.why(source, 6) and "is a number" in curation.why(source, 2)
    assert texts_of(built(source)) == [prose(0), prose(1)]
    with pytest.raises(tm.TokenmillError, match=r"No document starts at .*:5.* starts at line 4"):
        curation.why(source, 5)


def test_language_where_and_filters_each_give_their_reason_and_value(tmp_path):
    def no_cats(text):
        return "cat" not in text

    texts = [
        "The miller opens the sluice early in the morning, and the wheel begins to turn.",
        "Le meunier ouvre la vanne tôt le matin, et la roue commence à tourner.",
        "The miller's cat sleeps all day on the sacks of flour by the door.",
        "It was a very good year for the farmers in the valley.",
    ]
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": x, "n": n} for n, x in enumerate(texts)])
    curation = tm.curate(
        source, "clean", rules="english", where=["n >= 0", "n != 3"], filter=no_cats
    )
    assert [drop.reason for drop in curation.dropped()] == ["language", "filter", "where"]
    for line, words in (2, "not above 0.65"), (3, "no_cats refused"), (4, "'n != 3'"):
        assert words in curation.why(source, line)


def test_the_commands_print_the_funnel_and_explain_with_text_as_text(tmp_path):
    foreign = ["床前明月光，疑是地上霜。\x1b[31m" * n for n in range(1, 9)]
    write_jsonl(tmp_path / "in.jsonl", TEXTS + foreign)
    done = run_cli("curate", "--input", "in.jsonl", "--output", "clean", "--rules", "fineweb")
    rows = [line.split()[:3] for line in done.stdout.splitlines()]
    assert ["duplicates", "near_duplicate", "1"] in rows and ["kept", "3", "21.4%"] in rows
    assert "in.jsonl:1: 2 copies dropped" in done.stdout and "made for English" in done.stdout
    assert "took more than half" in done.stdout
    said = {line: run_cli("why", "clean", f"in.jsonl:{line}").stdout for line in (1, 2, 5, 8)}
    assert "kept" in said[1] and "in.jsonl:4" in said[1]
    assert "limit of 0.2 (gopher-repetition.top_2_gram)" in said[2] and "| Too short." in said[2]
    assert "in.jsonl:1, which stays, is about 0.9" in said[5]
    assert "\\x1b[31m" in said[8] and "\x1b" not in said[8]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rules": "gopher"}, "no rules named 'gopher'"),
        ({"settings": ["similarity=0.8"]}, "Did you mean near.similarity"),
        ({"settings": ["near.similarity=80"]}, "at most 1"),
        ({"settings": ["near.words=2.5"]}, "a whole number"),
        ({"settings": ["c4.min_num_sentences=1"]}, "Add --rules c4"),
        ({"dedup": "fuzzy"}, "near, exact or none"),
        ({"seen": "nowhere"}, "no finished curation"),
        ({"write": "in.jsonl"}, "one of the inputs"),
        ({"write": "kept.csv"}, "End its name in"),
        ({"against": "in.jsonl"}, "no text of 3 words"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(tm.TokenmillError, match=message):
        tm.curate(write_jsonl(tmp_path / "in.jsonl", ["a"]), "clean", **options)
    assert os.listdir() == ["in.jsonl"]


def test_a_folder_of_other_files_is_not_written_to_and_its_own_files_are_no_input(tmp_path):
    os.mkdir("crawl")
    write_jsonl(tmp_path / "crawl/in.jsonl", TEXTS)
    with pytest.raises(tm.TokenmillError, match=r"holds in\.jsonl, and no curation"):
        tm.curate("crawl", "crawl")
    assert tm.curate("crawl", "crawl/clean").counts == tm.curate("crawl", "crawl/clean").counts
    assert len(built("crawl", "crawl/clean")) == 4


@pytest.mark.parametrize("kind", ["verdicts", "documents", "signatures", "places", "curation"])
def test_a_damaged_file_is_named(tmp_path, kind):
    source = write_jsonl(tmp_path / "in.jsonl", TEXTS)
    tm.curate(source, "clean")
    (file,) = tmp_path.glob(f"clean/{kind}*")
    file.write_bytes(b"\1" + file.read_bytes()[1:-1] + b"\2")
    with pytest.raises(tm.TokenmillError, match=f"{file.name} is damaged"):
        built(source)
        tm.curate(source, "clean", settings={"near.similarity": 0.8})
    assert tm.curate(source, "clean", overwrite=True).counts["kept"] == 4
    assert len(built(source, overwrite=True)) == 4


KILLED = """
import os, sys, time, tokenmill as tm
from tokenmill.curation import deciding, store
from tokenmill.jobs import journal
from tokenmill.readers import records

records.BLOCK_BYTES, journal._INTERVAL_SECONDS, place = 20_000, 0, sys.argv[1]
def die(*_):
    os.kill(os.getpid(), 9)
def progress(now):
    print(now.documents, flush=True)
    time.sleep(0.02)
    if place.isdigit() and now.documents > int(place):
        die()
if place == "deciding":
    deciding.Decision._clusters = die
if place == "publishing":
    publish = store.CurationStore.publish
    store.CurationStore.publish = lambda *given: die(publish(*given))
tm.curate("in.jsonl", "clean", rules="fineweb", against="items.jsonl", progress=progress)
"""


def test_kills_at_every_stage_end_in_the_same_files_and_repeat_little(tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [prose(n % 700) + " so" * (n % 3) for n in range(1000)])
    write_jsonl(tmp_path / "items.jsonl", [prose(5)])
    tm.curate("in.jsonl", "whole", rules="fineweb", against="items.jsonl")
    firsts = []
    for place in "300", "700", "deciding", "publishing", "end":
        done = subprocess.run([sys.executable, "-c", KILLED, place], capture_output=True, text=True)
        assert done.returncode == (0 if place == "end" else -signal.SIGKILL), done.stderr
        firsts += map(int, done.stdout.split()[:1])
        if place == "700":
            with pytest.raises(tm.TokenmillError, match="again to finish it"):
                tm.Curation("clean")
            with pytest.raises(tm.TokenmillError, match=r"interrupted curation.*--against has"):
                tm.curate("in.jsonl", "clean", rules="fineweb")
    assert len(firsts) == 3 and firsts[1] > 100 and firsts[2] > 500
    whole, clean = (
        {x.name: x.read_bytes() for x in (tmp_path / n).iterdir()} for n in ("whole", "clean")
    )
    assert whole == clean


def test_a_curation_at_a_url_is_used_and_decided_again_from_another_machine(
    s3,  # noqa: F811
    tmp_path,
    monkeypatch,
):
    source = write_jsonl(tmp_path / "in.jsonl", TEXTS)
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "first"))
    tm.curate(source, f"{s3}/clean", rules="fineweb", write=f"{s3}/kept.jsonl")
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "second"))
    monkeypatch.setattr(Scanner, "__call__", pytest.fail)
    assert (
        corpus_bytes(built(source, f"{s3}/clean").path)["bin"]
        == corpus_bytes(built(f"{s3}/kept.jsonl", None, "k").path)["bin"]
    )
    tm.curate(source, f"{s3}/clean", rules="fineweb", settings={"near.similarity": 1})
    assert list(verdicts(tm.Curation(f"{s3}/clean"))) == [2, 4]


def test_the_frozen_curation_opens_and_still_matches_new_signatures(tmp_path):
    shutil.copytree(FROZEN / "curation-v1", "old")
    old = tm.Curation("old")
    assert verdicts(old) == {**DROPS, 6: ("contaminated", None)}
    assert "(gopher-repetition.top_2_gram)" in old.why("<python>", 2)
    assert texts_of(built([{"text": text} for text in TEXTS], "old")) == KEPT[:2]
    new = tm.curate(iter([prose(1), prose(0) + " too"]), "new", seen="old")
    assert verdicts(new) == {1: ("exact_duplicate", 3), 2: ("near_duplicate", 1)}
