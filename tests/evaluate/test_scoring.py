"""Scores of every family against one plain pass per request, and files as users bring them."""

import csv
import gzip
import hashlib
import io
import json
import math
import os
import random
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow
import pyarrow.parquet
import pytest
import torch
from support import FROZEN, TOKENMILL, make_corpus, run_cli, shared_file, write_jsonl

import tokenmill as tm

RNG = random.Random(0)
WORDS = ["the", "mill", "stands", "by", "a", "rivière.", "its", "wheel", "turns!"]
TEXTS = [" ".join(RNG.choices(WORDS, k=RNG.randint(1, 40))) for _ in range(100)]
SMALL = {"data.split": "8,2", "data.seq_length": 48, "data.batch_size": 4, "model.hidden": 64}
SMALL |= {"train.precision": "fp32", "train.steps": 10, "train.lr": 0.01, "train.eval_batches": 1}
OWN = [
    {"context": text[:30].strip(), "choices": RNG.sample(WORDS, 3), "answer": RNG.randrange(3)}
    for text in TEXTS[:20]
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scoring")
    settings = SMALL | {"data.train": make_corpus(folder, TEXTS).path}
    settings["train.benchmarks"] = f"own={write_jsonl(folder / 'own.jsonl', OWN)}"
    for name in "gpt.Tiny", "llama.Tiny", "fast.Tiny", "xl.Tiny", "lstm.Tiny", "glm.Tiny":
        tm.run_experiment(f"lm.{name}", folder / name.partition(".")[0], settings)
    tm.run_experiment("lm.glm.TinyMixed", folder / "mixed", settings)
    return folder


def plain_pass(model, tokenizer, family, context, targets):
    ids, options = [*context, *targets[:-1]], {}
    if family in ("glm", "mixed"):
        roles = tokenizer.special_ids
        part_a = [roles["cls"], *context, roles["gmask" if family == "mixed" else "mask"]]
        ids, sep = [*part_a, roles["sop"], *targets[:-1]], len(part_a)
        positions = [[*range(sep), *[sep - 1] * len(targets)], [0] * sep]
        positions[1] += range(1, len(targets) + 1)
        options = {"position_ids": torch.tensor([positions]), "sep": sep}
    logits = model(torch.tensor([ids]), **options)[0, -len(targets) :].log_softmax(1)
    total = logits[range(len(targets)), targets].sum().item()
    return pytest.approx(total, abs=1e-3), logits.argmax(1).tolist() == targets


@pytest.mark.parametrize("family", ["gpt", "llama", "fast", "xl", "lstm", "glm", "mixed"])
def test_shared_prefixes_change_no_answer(family, runs, monkeypatch):
    monkeypatch.setattr("tokenmill.evaluate.trees._CPU_LOGITS", 2000)
    rng, run = random.Random(family), runs / family
    model, tokenizer = tm.load_model(run), tm.load_tokenizer(run / "tokenizer")

    def words(most):
        return "".join(f" {x}" for x in rng.choices(WORDS[:3], k=rng.randint(1, most)))

    pairs = [(f"its{words(4)}", words(3)) for _ in range(150)]
    pairs += [(f"its {word}", " the") for word in WORDS]
    wanted = [plain_pass(model, tokenizer, family, *tokenizer.encode_batch(x)) for x in pairs]
    assert tm.loglikelihoods(run, pairs) == wanted

    logged = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    (during,) = [line for line in logged if line.get("set") == "benchmark/own"]
    after = tm.score(run, benchmarks={"own": runs / "own.jsonl"})["own"]
    assert during == pytest.approx({"step": 10, "set": "benchmark/own", **after})


def test_a_glm_scores_each_token_of_a_text_once_by_filling_blanks(runs, tmp_path):
    text, run = " ".join(TEXTS[:2] * 3), runs / "mixed"
    model, tokenizer = tm.load_model(run), tm.load_tokenizer(run / "tokenizer")
    ids = tokenizer.encode(text)
    stops = [*range(46, len(ids), 11), len(ids)]
    parts = [
        plain_pass(model, tokenizer, "mixed", ids[max(stop - 46, 0) : start], ids[start:stop])[0]
        for start, stop in zip([0, *stops], stops, strict=False)
    ]
    scores = tm.score(run, text=write_jsonl(tmp_path / "a.jsonl", [text]))["text"]
    assert len(parts) > 3 and scores["tokens"] == len(ids)
    assert scores["loss"] == pytest.approx(-sum(x.expected for x in parts) / len(ids), abs=1e-4)


def test_a_text_scores_alike_as_a_file_and_as_a_corpus_of_any_tokenizer(runs, tmp_path):
    run, texts = runs / "gpt", TEXTS[:20]
    scores = tm.score(run, text=write_jsonl(tmp_path / "a.jsonl", texts))["text"]
    size = len("".join(texts).encode())
    assert scores["bits_per_byte"] == pytest.approx(
        scores["loss"] * scores["tokens"] / size / math.log(2)
    )
    gpt2 = tm.load_tokenizer("openai-community/gpt2")
    for name, options in ("same", {"shard_tokens": 200}), ("other", {"tokenizer": gpt2}):
        corpus = make_corpus(tmp_path, texts, name, **options)
        assert tm.score(run, text=corpus.path)["text"] == pytest.approx(scores)
    (tmp_path / "a.txt").write_text("\n\n".join(texts))
    assert tm.score(run, text=tmp_path / "a.txt")["text"]["bytes"] == size + 2 * 19
    done = run_cli("score", run, "--text", tmp_path / "a.txt", "--document-per", "line")
    assert done.stdout.startswith(f"text  loss {scores['loss']:.4f}  perplexity ")


def test_ones_own_questions_in_any_format(runs, tmp_path):
    def scored(file):
        return tm.score(runs / "gpt", benchmarks=[f"q={file}"], shots=1)["q"]

    wanted = scored(runs / "own.jsonl")
    assert 0 < wanted["acc"] < 1 and wanted["count"] == 20
    by_text = [row | {"answer": row["choices"][row["answer"]]} for row in OWN]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(by_text), tmp_path / "q.parquet")
    (tmp_path / "q.json").write_text(json.dumps(OWN, indent=1), encoding="utf-16")
    with open(tmp_path / "q.csv", "w", encoding="utf-8-sig", newline="") as file:
        rows = [[x["context"], json.dumps(x["choices"]), x["answer"]] for x in OWN]
        csv.writer(file).writerows([["context", "choices", "answer"], *rows])
    for name in "q.parquet", "q.json", "q.csv":
        assert scored(tmp_path / name) == wanted, name


def published(name, count=8):
    content = gzip.decompress(shared_file(f"data/benchmarks/{name}").read_bytes())
    return list(map(json.loads, content.splitlines()[:count]))


def test_the_authors_layouts_score_as_the_hubs(runs, tmp_path):
    def scored(name, file):
        return tm.score(runs / "lstm", benchmarks={name: file}, max_length=2000)[name]

    rows = published("piqa/validation.jsonl.gz")
    wanted = scored("piqa", write_jsonl(tmp_path / "hub.jsonl", rows))
    (tmp_path / "valid-labels.lst").write_text("".join(f"{x.pop('label')}\r\n" for x in rows))
    assert scored("piqa", write_jsonl(tmp_path / "valid.jsonl", rows)) == wanted
    with pytest.raises(tm.TokenmillError, match="7 rows, and the file of labels beside it 8"):
        scored("piqa", write_jsonl(tmp_path / "valid.jsonl", rows[1:]))

    rows = published("arc_easy/validation.jsonl.gz")
    wanted, own, foundry = scored("arc_easy", write_jsonl(tmp_path / "a.jsonl", rows)), [], []
    for row in rows:
        texts, labels = row["choices"]["text"], row["choices"]["label"]
        choices = [{"text": a, "label": b} for a, b in zip(texts, labels, strict=True)]
        own.append({"question": {"stem": row["question"], "choices": choices}})
        own[-1]["answerKey"] = row["answerKey"]
        foundry.append({"query": f"Question: {row['question']}", "choices": texts})
        foundry[-1]["gold"] = labels.index(row["answerKey"])
    for layout in own, foundry:
        assert scored("arc_easy", write_jsonl(tmp_path / "a.jsonl", layout)) == wanted

    pages = [
        " \n = Mill = \n \n It is 5 @,@ 000 m . \n \n = = Use = = \n \n x \n \n",
        " = Oven = \n \n y \n",
    ]
    (tmp_path / "wiki.test.raw").write_text("".join(pages))
    wanted = scored("wikitext", write_jsonl(tmp_path / "w.jsonl", [{"page": x} for x in pages]))
    assert scored("wikitext", tmp_path / "wiki.test.raw") == wanted


def test_blimp_is_the_mean_of_its_paradigms(runs, tmp_path):
    for name, count in ("causative", 4), ("transitive", 9):
        write_jsonl(tmp_path / f"{name}.jsonl", published(f"blimp/{name}.jsonl.gz", count))
    whole, *parts = (
        tm.score(runs / "gpt", benchmarks={"blimp": x}, limit=7)["blimp"]
        for x in (tmp_path, *tmp_path.iterdir())
    )
    assert whole["count"] == 11 and parts[0]["acc"] != parts[1]["acc"]
    assert whole["acc"] == pytest.approx((parts[0]["acc"] + parts[1]["acc"]) / 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"context": None}, "the field 'context' is missing"),
        ({"context": 5}, "'context' is 5, not text"),
        ({"answer": 3}, "'answer' is 3, not one of 0, 1, 2"),
        ({"answer": -1}, "not one of 0, 1, 2"),
        ({"answer": True}, "not one of 0, 1, 2"),
        ({"answer": "\x1b[31m"}, "none of the choices"),
        ({"choices": []}, "not a list of texts"),
        ({"choices": ["a", "b", " mill" * 60]}, "and the model takes 48"),
    ],
)
def test_a_bad_row_is_named_by_its_line_before_any_step(change, message, runs, tmp_path):
    file = write_jsonl(tmp_path / "q.jsonl", [*OWN[:2], OWN[2] | change])
    done = run_cli("score", runs / "gpt", "--benchmark", file)
    assert done.returncode == 1 and "q.jsonl, line 3: " in done.stderr and message in done.stderr
    assert "\x1b" not in done.stderr
    settings = SMALL | {"data.train": runs / "corpus_text_document", "train.benchmarks": [file]}
    with pytest.raises(tm.TokenmillError, match="line 3"):
        tm.run_experiment("lm.gpt.Tiny", tmp_path / "run", settings)
    assert not (tmp_path / "run").exists()


def test_no_row_gives_a_traceback():
    from tokenmill.evaluate.benchmark_sets import OWN, SETS, Row

    rng = random.Random(0)
    keys = (
        "text activity_label ctx_a ctx_b endings label goal sol1 sol2 query choices gold question"
    )
    keys += " answerKey sentence option1 option2 answer passage sentence_good sentence_bad context"
    values = [None, "", "a _ b", "1", 0, 1.5, True, [], ["a", "b"], [1], [{}], "[", b"x"]
    values += [{"text": ["a"], "label": []}, {"stem": "a", "choices": [{"text": 1}]}, {"stem": "a"}]
    outcomes = set()
    for _ in range(4000):
        row = Row({key: rng.choice(["a _ b", "1", *values]) for key in keys.split()})
        for benchmark in filter(lambda x: x.question, [OWN, *SETS.values()]):
            try:
                question = benchmark.question(row)
                outcomes.add(0 <= question.answer < len(question.choices))
            except tm.TokenmillError:
                outcomes.add("refused")
    assert outcomes == {True, "refused"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to score"),
        (["--benchmark", "helaswag"], "Did you mean hellaswag"),
        (["--benchmark", "piqa="], "names no file"),
        (["--benchmark", "piqa=a", "PIQA=b"], "is taken"),
        (["--benchmark", "own={own}", "--shots", 20], "has 19 examples"),
        (["--benchmark", "piqa={own}"], "'goal' is missing"),
        (["--text", "{own}"], "--json-key"),
        (["--text", "{own}", "--max-length", 49], "the model takes 48"),
    ],
)
def test_a_wrong_call_is_named(arguments, message, runs):
    arguments = [str(x).format(own=runs / "own.jsonl") for x in arguments]
    done = run_cli("score", runs / "gpt", *arguments)
    assert done.returncode and message in done.stderr


def test_a_name_alone_is_fetched_from_the_hub_and_kept(runs, tmp_path):
    rows, files, commit = published("arc_easy/validation.jsonl.gz", 12), {}, "a" * 40
    for name, part in ("ARC-Easy/test", rows[:4]), ("ARC-Easy/train", rows[4:5]):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(part), buffer := io.BytesIO())
        files[f"{name}-00000-of-00001.parquet"] = buffer.getvalue()
    files["ARC-Challenge/test-00000-of-00001.parquet"] = b"not asked for"
    blobs = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.partition(f"/resolve/{commit}/")[2]
            tree = [
                {"type": "file", "path": x, "oid": blobs[x], "size": len(files[x])} for x in files
            ]
            info = {
                "id": "allenai/ai2_arc",
                "sha": commit,
                "siblings": [{"rfilename": x} for x in files],
            }
            content = (
                files.get(name) or json.dumps(tree if "/tree/" in self.path else info).encode()
            )
            self.send_response_only(200 if "/datasets/allenai/ai2_arc" in self.path else 404)
            headers = {"Content-Length": len(content), "X-Repo-Commit": commit}
            for key, value in (headers | {"ETag": blobs.get(name, commit)}).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        do_HEAD = do_GET

    def scored(*arguments, **more):
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}
        hub |= {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        command = [*TOKENMILL, "score", runs / "lstm", "--max-length", "900", "--json", *arguments]
        return subprocess.run(command, env=os.environ | hub | more, capture_output=True, text=True)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with_example = scored("--benchmark", "arc_easy", "--shots", "2")
        assert "arc_easy has 1 examples" in with_example.stderr
        assert "pass it as piqa=FILE" in scored("--benchmark", "piqa").stderr
        server.shutdown()
    file = write_jsonl(tmp_path / "test.jsonl", rows[:4])
    wanted = tm.score(runs / "lstm", benchmarks={"arc_easy": file}, max_length=900)
    assert json.loads(scored("--benchmark", "arc_easy", HF_HUB_OFFLINE="1").stdout) == wanted


def test_an_answer_that_could_be_a_choice_or_its_number_is_refused(tmp_path):
    (table := tmp_path / "own.csv").write_text('context,choices,answer\n3,"[""1"", ""2""]",1\n')
    with pytest.raises(tm.TokenmillError, match=r"own\.csv.*could be a choice or"):
        tm.score(FROZEN / "export-v1", benchmarks={"own": table})
