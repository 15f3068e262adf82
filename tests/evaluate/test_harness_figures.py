"""Log-likelihoods and figures equal lm-evaluation-harness's: its stored ones, and its own run."""

import gzip
import json

import pytest
import torch
from support import run_cli, shared_file, write_jsonl

import tokenmill as tm

MODEL = "distilbert/distilgpt2"


def golden(name):
    return list(map(json.loads, shared_file(f"golden/harness/{name}").read_text().splitlines()))


@pytest.mark.parametrize("name", ["hellaswag", "lambada"])
def test_the_stored_requests_and_accuracies(name):
    rows = golden(f"{name}100.golden.jsonl")[:12]
    requests = [request for row in rows for request in row["requests"]]
    found = tm.loglikelihoods(MODEL, [(x["context"], x["continuation"]) for x in requests])
    assert [x for x, _ in found] == pytest.approx([x["loglikelihood"] for x in requests], abs=1e-3)
    assert [x for _, x in found] == [x["is_greedy"] for x in requests]
    file = shared_file(f"golden/harness/{name}100.jsonl")
    done = run_cli("score", MODEL, "--benchmark", f"{name}={file}", "--limit", 12, "--json")
    scores = json.loads(done.stdout)[name]
    for metric in {"acc", "acc_norm"} & rows[0].keys():
        assert scores[metric] == pytest.approx(sum(row[metric] for row in rows) / 12)


def test_the_stored_edges(tmp_path, caplog):
    *edges, rolling = golden("edges_max_length_16.golden.jsonl")
    good = [edge for edge in edges if "error" not in edge]
    found = tm.loglikelihoods(
        MODEL, [(x["context"], x["continuation"]) for x in good], max_length=16
    )
    assert found == [(pytest.approx(x["loglikelihood"], abs=1e-3), x["is_greedy"]) for x in good]
    assert "1 contexts are too long" in caplog.text and "1 continuations begin" in caplog.text
    for edge in (edge for edge in edges if "error" in edge):
        with pytest.raises(tm.TokenmillError, match=r"Request 1: the cont"):
            tm.loglikelihoods(MODEL, [("a", " b"), (edge["context"], edge["continuation"])])
    file = write_jsonl(tmp_path / "text.jsonl", [rolling["rolling"]])
    scores = tm.score(MODEL, text=file, max_length=16)["text"]
    assert scores["loss"] * scores["tokens"] == pytest.approx(-rolling["loglikelihood"], abs=1e-3)
    assert (scores["tokens"], scores["bytes"]) == (21, len(rolling["rolling"]))


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    """Random weights, large enough for every token of a prompt to matter."""
    import transformers

    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, initializer_range=0.5)
    config.n_positions = 300
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return str(folder)


def rows_of(file, count):
    text = gzip.decompress(shared_file(f"data/benchmarks/{file}").read_bytes()).decode()
    if file.endswith(".txt.gz"):
        return [{"page": text[:4000]}, {"page": text[50_000:53_000]}]
    rows = list(map(json.loads, text.splitlines()[-count:]))
    return [row | {"label": int(row["answer"])} if "passage" in row else row for row in rows]


def harness_task(template, file, shots):
    """The harness's own task, on a local file."""
    import lm_eval.tasks
    from lm_eval.tasks import TaskManager
    from lm_eval.tasks._yaml_loader import load_yaml

    config = load_yaml(f"{lm_eval.tasks.__path__[0]}/{template}.yaml", resolve_func=True)
    config |= {"dataset_path": "json", "dataset_name": None, "task": "task", "num_fewshot": shots}
    config |= {"dataset_kwargs": {"data_files": {"test": str(file)}, "cache_dir": str(file.parent)}}
    config |= {"training_split": None, "validation_split": None}
    config |= {"test_split": "test", "fewshot_split": "test"}
    config.pop("tag", None)
    return {"tasks": [config], "task_manager": TaskManager(include_defaults=False)}


@pytest.mark.parametrize(
    ("name", "template", "file", "shots"),
    [
        ("lambada", "lambada/lambada_openai", "lambada_openai/test.jsonl.gz", 1),
        ("hellaswag", "hellaswag/hellaswag", "hellaswag/validation.jsonl.gz", 2),
        ("piqa", "piqa/piqa", "piqa/validation.jsonl.gz", 3),
        ("arc_easy", "arc/arc_easy", "arc_easy/validation.jsonl.gz", 2),
        ("winogrande", "winogrande/default", "winogrande/validation.jsonl.gz", 2),
        ("boolq", "super_glue/boolq/default", "boolq/validation.jsonl.gz", 1),
        ("blimp", "blimp/causative", "blimp/causative.jsonl.gz", 0),
        ("wikitext", "wikitext/wikitext", "wikitext2/test.txt.gz", 0),
    ],
)
def test_each_benchmark_beside_the_harness(
    name, template, file, shots, small_model, tmp_path, monkeypatch
):
    import lm_eval

    from tokenmill.evaluate.trees import TreeScorer

    file = write_jsonl(tmp_path / "rows.jsonl", rows_of(file, 14))
    options = {"model": "hf", "model_args": {"pretrained": small_model}, "device": "cpu"}
    theirs = lm_eval.simple_evaluate(
        **options, **harness_task(template, file, shots), bootstrap_iters=100
    )
    answers, real = [], TreeScorer.__call__
    monkeypatch.setattr(TreeScorer, "__call__", lambda *a: answers.extend(real(*a)) or answers)
    ours = tm.score(small_model, benchmarks={name: file}, shots=shots)[name]
    figures = {key.removesuffix(",none"): x for key, x in theirs["results"]["task"].items()}
    for metric in ours.keys() - {"count", "cut", "perplexity_stderr"}:
        assert ours[metric] == pytest.approx(figures[metric], rel=1e-4), metric
    if name != "wikitext":
        sums = [float(x[0]) for row in theirs["samples"]["task"] for x in row["filtered_resps"]]
        assert [x for x, _ in answers] == pytest.approx(sums, abs=1e-3)


@pytest.mark.parametrize("kind", ["choices", "rolling", "generation"])
def test_the_adapter_gives_the_harnesss_own_answers(kind, small_model, tmp_path):
    import lm_eval

    template, file = "piqa/piqa", "piqa/validation.jsonl.gz"
    if kind == "rolling":
        template, file = "wikitext/wikitext", "wikitext2/test.txt.gz"
    file = write_jsonl(tmp_path / "rows.jsonl", rows_of(file, 4))

    def answers(**model):
        task = harness_task(template, file, 0)
        if kind == "generation":
            task["tasks"][0] |= {"output_type": "generate_until", "doc_to_target": "sol1"}
            task["tasks"][0] |= {"doc_to_choice": None, "metric_list": [{"metric": "exact_match"}]}
            task["tasks"][0]["generation_kwargs"] = {"until": ["s "], "max_gen_toks": 9}
        rows = lm_eval.simple_evaluate(**model, **task, bootstrap_iters=0)["samples"]["task"]
        return [x[0] if kind == "choices" else x for row in rows for x in row["filtered_resps"]]

    theirs = answers(model="hf", model_args={"pretrained": small_model}, device="cpu")
    wanted = theirs if kind == "generation" else pytest.approx(theirs, rel=1e-5)
    assert answers(model=tm.harness_model(small_model)) == wanted and all(theirs)
