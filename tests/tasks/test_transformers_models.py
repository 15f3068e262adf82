import json
import logging
import os
import select
import shutil
import socket
import subprocess
from dataclasses import dataclass

import pytest
import torch
import transformers
from support import TOKENMILL, make_corpus, run_cli, tiny_tokenizer
from tiny_transformers import AUTO, MODELS, saved_model, sentences, tokenizer_of

import tokenmill as tm
from tokenmill.models.storage import read_tensors
from tokenmill.runs.folder import RunFolder

SMALL = {"data.seq_length": 32, "data.batch_size": 4, "data.split": "8,2,0", "train.steps": 4}
SMALL |= {"train.precision": "fp32", "train.eval_batches": 2, "train.clip_norm": None}
UNPACKED = ("bloom", "mamba")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("transformers")


def setup(root, name, **more):
    """The experiment's name and its overrides."""
    kind = MODELS[name][0]
    if not (root / name).exists():
        saved_model(root, name)
    if not (root / f"{kind}.jsonl").exists():
        make_corpus(root, sentences(), kind, tokenizer_of(kind), append_eod=kind == "Causal")
    given = {"model.init_from": str(root / name), "data.train": f"{root}/{kind}_text_document"}
    return f"lm.hf.{kind}", SMALL | given | {k.replace("__", "."): x for k, x in more.items()}


def losses(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line["loss"] for line in lines if "set" not in line and "loss" in line]


@pytest.mark.parametrize("name", MODELS)
def test_a_batch_has_the_loss_and_the_gradients_of_transformers(root, name):
    job = tm.get_experiment(*setup(root, name)).prepare()
    batch = next(iter(job.batches))
    loss = job.driver.train_step(batch, 1, 0.0).metrics["loss"]

    theirs = AUTO[MODELS[name][0]].from_pretrained(root / name).train()
    arguments = tm.to_huggingface(batch)
    if name in UNPACKED:  # Mamba ignores shift_labels.
        logits = theirs(batch["input_ids"]).logits
        wanted = torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch["targets"])
    else:
        wanted = theirs(**arguments).loss
    wanted.backward()
    assert loss == pytest.approx(wanted.item(), abs=1e-5)
    ours = dict(job.driver.task.model.inner.named_parameters())
    for key, weight in theirs.named_parameters():
        torch.testing.assert_close(ours[key].grad, weight.grad, atol=1e-5, rtol=0, msg=key)
    assert not job.driver.task.model.inner.use_kernels  # Those are code from the hub.
    assert job.driver.task.model.gives_logits == (name == "gemma2")


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2", "phi"])
def test_a_packed_document_has_the_loss_that_it_has_alone(root, name):
    job = tm.get_experiment(*setup(root, name, data__packing="whole")).prepare()
    batch, theirs = next(iter(job.batches)), AUTO["Causal"].from_pretrained(root / name)
    total = 0.0
    for ids, targets, mask, segments in zip(
        *(batch[key] for key in ("input_ids", "targets", "loss_mask", "segment_ids")), strict=True
    ):
        for own in (segments == number for number in range(1, segments.max() + 1)):
            logits = theirs(ids[None, own]).logits[0]
            each = torch.nn.functional.cross_entropy(logits, targets[own], reduction="none")
            total += (each * mask[own]).sum().item()
    assert batch["segment_ids"].max() > 1
    assert job.driver.evaluate(batch)["loss"][0] == pytest.approx(total, rel=1e-5)


@pytest.mark.parametrize("name", UNPACKED)
def test_packing_is_refused_where_documents_would_mix(root, name):
    with pytest.raises(tm.TokenmillError, match=r"cannot keep packed documents apart.*=none"):
        tm.get_experiment(*setup(root, name, data__packing="whole")).prepare()
    job = tm.get_experiment(*setup(root, name, data__packing="none")).prepare()
    assert job.driver.train_step(next(iter(job.batches)), 1, 1e-3).metrics["loss"] > 0


@pytest.mark.parametrize("name", ["gemma2", "bert", "t5"])
def test_a_run_resumes_exactly_and_is_traced_evaluated_and_exported(root, tmp_path, name):
    torch.set_num_threads(1)
    experiment, given = setup(root, name, train__decay_steps=4, train__lr=0.01)
    given["train.activation_checkpointing"] = True
    tm.run_experiment(experiment, tmp_path / "whole", given)
    tm.run_experiment(experiment, tmp_path / "run", given | {"train.steps": 2})
    tm.run_experiment(experiment, tmp_path / "run", given)
    assert losses(tmp_path / "run") == losses(tmp_path / "whole")
    assert tm.trace(tmp_path / "run", 3)[0][0].path.endswith(".jsonl")
    assert tm.evaluate_run(tmp_path / "run")[0].scores["valid"]["loss"] > 0

    folder = tm.export(tmp_path / "run", tmp_path / "export")
    theirs, report = AUTO[MODELS[name][0]].from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    trained, first = tm.load_model(tmp_path / "run").inner, tm.load_model(root / name).inner
    torch.testing.assert_close(theirs.state_dict(), trained.state_dict(), rtol=0, atol=0)
    assert not torch.equal(next(first.parameters()), next(trained.parameters()))
    assert transformers.AutoTokenizer.from_pretrained(folder).encode("the mill")


@pytest.mark.parametrize("name", ["gemma2", "granite", "phi", "bloom", "mamba", "t5", "bart"])
def test_generation_and_scores_are_those_of_transformers(root, name):
    setup(root, name)
    kind, prompts = MODELS[name][0], ["the mill stands by", "a river"]
    theirs, tokenizer = AUTO[kind].from_pretrained(root / name), tokenizer_of(kind)
    texts = tm.generate(root / name, prompts, temperature=0, max_new_tokens=12)
    scores = tm.loglikelihoods(root / name, [(prompt, " its wheel") for prompt in prompts])
    targets = tokenizer.encode(" its wheel")
    for prompt, text, (score, _) in zip(prompts, texts, scores, strict=True):
        ids = tokenizer.encode(prompt)
        found = theirs.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0].tolist()
        found = found[kind == "Seq2Seq" :]
        assert text.strip() == tokenizer.decode(found[: -1 if found[-1] == 0 else None]).strip()
        if kind == "Seq2Seq":
            loss = theirs(torch.tensor([ids]), labels=torch.tensor([targets])).loss
        else:
            labels = torch.tensor([[-100] * len(ids) + targets])
            loss = theirs(torch.tensor([ids + targets]), labels=labels).loss
        assert score == pytest.approx(-loss.item() * len(targets), abs=1e-3)
    assert len(tm.generate(root / name, prompts, beams=3, max_new_tokens=4)) == 2


def test_a_masked_model_fills_blanks_and_scores_no_text(root):
    setup(root, "bert")
    tokenizer, prompt = tokenizer_of("Masked"), "the[MASK] stands"
    ids = tokenizer.encode(prompt)
    logits = AUTO["Masked"].from_pretrained(root / "bert")(torch.tensor([ids])).logits
    best = logits[0, ids.index(tokenizer.special_ids["mask"]), 1:-3].argmax() + 1
    assert tm.generate(root / "bert", prompt) == f"the{tokenizer.decode([best])} stands"
    with pytest.raises(tm.TokenmillError, match="no probability"):
        tm.loglikelihoods(root / "bert", [("the", " mill")])


def test_glms_encoder_decoder_batches_train_a_model_that_gains_its_commands(root, tmp_path):
    experiment, given = setup(root, "t5", data__corruption="glm", train__lr=0.02, train__steps=20)
    tm.run_experiment(experiment, tmp_path, given)
    assert losses(tmp_path)[-1] < losses(tmp_path)[0] - 1
    model, tokenizer = tm.load_model(tmp_path), tm.load_tokenizer(tmp_path / "tokenizer")
    assert model.vocab_size == tokenizer.vocab_size > tokenizer_of("Seq2Seq").vocab_size
    assert model.inner.config.decoder_start_token_id == tokenizer.special_ids["sop"]
    assert isinstance(tm.generate(tmp_path, "the [MASK] stands", max_new_tokens=3), str)


def test_ready_masked_records_train_and_resume(root, tmp_path):
    examples = [
        {
            "input_ids": [5 + n, 6, 7, 8, 0, 0],
            "input_mask": [1, 1, 1, 1, 0, 0],
            "segment_ids": [0, 0, 1, 1, 0, 0],
            "masked_lm_positions": [1, 0],
            "masked_lm_ids": [20 + n % 2, 0],
            "masked_lm_weights": [1.0, 0.0],
            "next_sentence_labels": [0],
        }
        for n in range(10)
    ]
    tm.write_tfrecords(tmp_path / "bert.tfrecord", map(tm.encode_example, examples))
    pattern = f"tfrecord:{tmp_path}/bert.tfrecord"
    name, given = setup(root, "bert", data__train=pattern, data__valid=pattern, train__lr=0.0)
    tm.run_experiment(name, tmp_path / "run", given | {"train.steps": 2})
    tm.run_experiment(name, tmp_path / "run", given)
    batch = next(tm.bert_records(tmp_path / "bert.tfrecord", batch_size=8, shuffle=False))
    arguments = tm.to_huggingface(batch)
    del arguments["next_sentence_label"]
    wanted = AUTO["Masked"].from_pretrained(root / "bert")(**arguments).loss.item()
    assert tm.evaluate_run(tmp_path / "run")[0].scores["valid"]["loss"] == pytest.approx(wanted)
    assert len(losses(tmp_path / "run")) == 4


def test_a_config_alone_gives_seeded_weights_and_its_code_never_runs(root, tmp_path, caplog):
    name, given = setup(root, "phi", model__init_from=str(tmp_path))
    config = json.loads((root / "phi" / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with caplog.at_level(logging.INFO):
        one, same, other = (
            tm.get_experiment(name, given | {"seed": seed})
            .prepare()
            .driver.task.model.output_weight
            for seed in (0, 0, 1)
        )
    assert torch.equal(one, same) and not torch.equal(one, other)
    assert "Only the config" in caplog.text
    assert "Parameters: " in tm.describe_run(name, given)
    (tmp_path / "model.h5").touch()
    with pytest.raises(tm.TokenmillError, match=r"holds neither model\.safetensors"):
        tm.get_experiment(name, given).prepare()
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(tm.TokenmillError, match="runs no code"):
        tm.get_experiment(name, given).prepare()
    assert not (tmp_path / "ran").exists()


def test_what_cannot_work_is_refused_before_the_first_step(root, tmp_path):
    name, given = setup(root, "llama")
    setup(root, "bert"), setup(root, "t5")
    other = tm.train_tokenizer(root / "Causal.jsonl", vocab_size=270)
    foreign = make_corpus(tmp_path, sentences(), tokenizer=other).path
    for change, message in [
        ({"data.train": foreign}, "another tokenizer than the corpus"),
        ({"model.init_from": root / "bert"}, "Use lm.hf.Masked"),
        ({"model.init_from": root / "t5"}, "Use lm.hf.Seq2Seq"),
        ({"model.init_from": None}, "model.init_from is not set"),
        ({"data.seq_length": 65}, "beyond"),
        ({"parallel.tensor": 2}, "parallel.shard=true"),
        ({"model.lora.modules": "query"}, "q_proj"),
        ({"model.lora.modules": "embed_tokens"}, "q_proj"),
        ({"model.lora.rank": 2, "model.init_from": saved_model(tmp_path, "mamba")}, "peft refuses"),
    ]:
        sets = [word for k, x in (given | change).items() for word in ("--set", f"{k}={x}")]
        done = run_cli("train", name, "--run-dir", tmp_path / "run", *sets)
        assert done.returncode and message in done.stderr, done.stderr
    assert not (tmp_path / "run").exists()


def test_a_run_of_our_own_family_goes_on_as_a_model_of_transformers(root, tmp_path):
    name, given = setup(root, "llama", model__init_from=str(tmp_path / "own"), train__lr=0.0)
    own = {k: x for k, x in given.items() if k not in ("model.init_from", "train.lr")}
    tm.run_experiment("lm.llama.Tiny", tmp_path / "own", own | {"model.hidden": 16})
    tm.run_experiment(name, tmp_path / "theirs", given)
    ours, theirs = (tm.evaluate_run(tmp_path / x)[0].scores["valid"] for x in ("own", "theirs"))
    assert theirs["loss"] == pytest.approx(ours["loss"], abs=1e-5)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_lora_stores_only_its_adapter_and_exports_either_way(root, tmp_path, name):
    import peft

    experiment, given = setup(root, name, train__lr=0.02, model__lora__rank=2)
    shutil.copytree(root / name, base := tmp_path / "base")
    given["model.init_from"] = str(base)
    job = tm.get_experiment(experiment, given).prepare()
    job.driver.train_step(next(iter(job.batches)), 1, 0.01)
    weights = job.driver.task.model.named_parameters()
    assert all((weight.grad is not None) == ("lora_" in key) for key, weight in weights)

    given["train.precision"] = "bf16"
    tm.run_experiment(experiment, run := tmp_path / "run", given | {"train.steps": 2})
    tm.run_experiment(experiment, run, given)
    stored = read_tensors(RunFolder(run).newest_checkpoint() / "model.safetensors")
    assert stored and all("lora_" in key for key in stored)
    ids = torch.tensor([tiny_tokenizer().encode("the mill stands")])
    wanted, auto = tm.load_model(run)(ids), AUTO["Causal"]
    merged = auto.from_pretrained(tm.export(run, tmp_path / "merged"))
    adapter = tm.export(run, tmp_path / "adapter", adapter=True)
    adapted = peft.PeftModel.from_pretrained(auto.from_pretrained(base), adapter)
    for model in merged, adapted:
        torch.testing.assert_close(model(ids).logits, wanted, atol=1e-4, rtol=0)
    assert (auto.from_pretrained(base)(ids).logits - wanted).abs().max() > 0.1

    merged.save_pretrained(base)
    with pytest.raises(tm.TokenmillError, match="no longer has the weights"):
        tm.load_model(run)


def test_an_export_keeps_the_tokenizers_frame_and_the_settings_for_decoding(root, tmp_path):
    name, given = setup(root, "t5", model__init_from=str(base := saved_model(tmp_path, "t5")))
    spec = json.loads((base / "tokenizer.json").read_text())
    text, end = {"Sequence": {"id": "A", "type_id": 0}}, tiny_tokenizer().decode([0])
    frame = [text, {"SpecialToken": {"id": end, "type_id": 0}}]
    spec["post_processor"] = {"type": "TemplateProcessing", "single": frame, "pair": frame}
    spec["post_processor"]["special_tokens"] = {end: {"id": end, "ids": [0], "tokens": [end]}}
    (base / "tokenizer.json").write_text(json.dumps(spec))
    (base / "generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": 9}')
    given["data.train"] = make_corpus(tmp_path, sentences(), tokenizer=base, append_eod=False).path
    tm.run_experiment(name, tmp_path / "run", given)
    folder = tm.export(tmp_path / "run", tmp_path / "export")
    assert transformers.AutoTokenizer.from_pretrained(folder).encode("the mill")[-1] == 0
    decoding = AUTO["Seq2Seq"].from_pretrained(folder).generation_config
    assert (decoding.temperature, decoding.eos_token_id) == (0.6, 0)


def test_lora_trains_rows_that_the_models_own_tokenizer_adds_and_may_move(tmp_path, monkeypatch):
    base, tokenizer = (
        saved_model(tmp_path / "old", "llama", hidden_act="gelu"),
        tokenizer_of("Masked"),
    )
    assert tm.loglikelihoods(base, [("the", " mill")])[0][0] < 0  # Our own Llama has no GELU.
    tokenizer.save(base)
    monkeypatch.chdir(tmp_path / "old")
    given = {"data.train": make_corpus(tmp_path, sentences(), tokenizer=tokenizer).path}
    given |= {"model.init_from": "llama", "model.lora.rank": 2}
    tm.run_experiment("lm.hf.Causal", "run", SMALL | given)
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new"))
    assert tm.load_model("run").inner.get_input_embeddings().weight.requires_grad


@dataclass(frozen=True, kw_only=True)
class AsItIs(tm.ModelConfig):
    folder: str

    def build(self):
        return AUTO["Causal"].from_pretrained(self.folder)


@dataclass(frozen=True, kw_only=True)
class OnALoader(tm.Task):
    corpus: str

    def batches(self):
        whole = tm.Corpus(self.corpus)
        data = {"late": (whole.select(range(30, 60)), 1), "odd": (whole.select([9, 3, 5, 1, 7]), 1)}
        return tm.Loader(data, tm.Causal(8), batch_size=4, seed=3, schedule={8: {"odd": 1}})

    def metrics(self, model, batch):
        return {"loss": model(**tm.to_huggingface(batch)).loss}


def test_a_task_takes_a_model_of_transformers_and_its_loader_is_traced(root, tmp_path):
    corpus = setup(root, "llama")[1]["data.train"]
    task = OnALoader(model=AsItIs(folder=str(root / "llama")), corpus=corpus, train={"steps": 2})
    tm.run_experiment(task, tmp_path / "run")
    tm.run_experiment(task, tmp_path / "run", {"train.steps": 4})
    for step in range(1, 5):
        rows = zip(
            tm.trace(tmp_path / "run", step),
            task.batches().batch_at(step)["input_ids"],
            strict=True,
        )
        for pieces, ids in rows:
            tokens = [x for p in pieces for x in tm.Corpus(corpus)[p.document][p.start : p.stop]]
            assert tokens[:8] == ids.tolist()
            assert step in tm.steps_of(tmp_path / "run", corpus, pieces[0].document)
    exported = AUTO["Causal"].from_pretrained(tm.export(tmp_path / "run", tmp_path / "export"))
    trained = tm.load_model(tmp_path / "run")
    torch.testing.assert_close(exported.state_dict(), trained.state_dict())


def test_loading_a_model_asks_the_hub_for_no_kernel(root, tmp_path):
    """GPT-Neo's module looks for one as it is imported, so this needs a new process."""
    config = {"model_type": "gpt_neo", "hidden_size": 8, "num_layers": 1, "num_heads": 1}
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"attention_types": [[["global"], 1]]})
    )
    name, given = setup(root, "llama", model__init_from=tmp_path)
    sets = [word for key, x in given.items() for word in ("--set", f"{key}={x}")]
    with socket.create_server(("127.0.0.1", 0)) as hub:
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        command = [*TOKENMILL, "train", name, "--dry-run", *sets]
        subprocess.run(command, env=os.environ | env, check=True, timeout=200)
        assert not select.select([hub], [], [], 0)[0]
