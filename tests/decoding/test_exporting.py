"""An export behaves in transformers as it was trained."""

import json

import pytest
import torch
from safetensors.torch import load_file
from support import make_corpus, tiny_tokenizer
from tokenizers import Tokenizer, processors
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedTokenizerFast,
)

import tokenmill as tm

SMALL = {"train.steps": 1, "model.hidden": 16, "data.seq_length": 32, "data.batch_size": 2}
TALK = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
TEMPLATE = (
    "\n{{ mode }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments }}{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def saved_tokenizer(folder, adds_bos):
    base = Tokenizer.from_str(tiny_tokenizer().content.decode())
    base.add_special_tokens(["<s>", "</s>", "<|user|>", "<|assistant|>", "<|tool|>"])
    if adds_bos:
        begin = [("<s>", base.token_to_id("<s>"))]
        base.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=begin)
    theirs = PreTrainedTokenizerFast(tokenizer_object=base, bos_token="<s>", eos_token="</s>")
    theirs.chat_template = "the old template"
    theirs.save_pretrained(folder)
    return folder


def trained(run, corpus, **more):
    settings = {**SMALL, "data.train": corpus.path, "data.split": "1,0,0", **more}
    tm.run_experiment(tm.get_experiment("lm.llama.Tiny", settings), run)
    return run


def end_tokens(export):
    ends = GenerationConfig.from_pretrained(export).eos_token_id
    return AutoTokenizer.from_pretrained(export).convert_ids_to_tokens(ends)


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("prepend_bos", [False, True])
def test_the_begin_token_is_added_only_if_training_saw_it(tmp_path, adds_bos, prepend_bos):
    tokenizer = saved_tokenizer(tmp_path / "tok", adds_bos)
    corpus = make_corpus(tmp_path, ["a b"] * 99, tokenizer=tokenizer, prepend_bos=prepend_bos)
    export = tm.export(trained(tmp_path / "run", corpus), tmp_path / "out")
    assert AutoTokenizer.from_pretrained(export)("a b").input_ids == corpus[0][:-1].tolist()


@pytest.mark.parametrize("recorded", [True, False])
def test_a_chat_export_has_the_template_its_variables_and_its_ends(tmp_path, recorded):
    options = {"chat": True, "chat_template": TEMPLATE, "chat_variables": {"mode": "it's"}}
    options |= {"tokenizer": saved_tokenizer(tmp_path / "tok", False), "prepend_bos": True}
    corpus = make_corpus(tmp_path, [{"messages": TALK}] * 99, append_eod=False, **options)
    config = trained(tmp_path / "run", corpus) / "config.json"
    if not recorded:  # As tokenmill 0.1 left it.
        record = json.loads(config.read_text())
        del record["text_format"]
        config.write_text(json.dumps(record))
    export = tm.export(tmp_path / "run", tmp_path / "out")
    theirs = AutoTokenizer.from_pretrained(export)
    assert theirs.apply_chat_template(TALK, return_dict=False) == corpus[0][:-1].tolist()
    assert end_tokens(export) == ["<|user|>", "<|tool|>"] and theirs.eos_token == "<|user|>"

    plain = make_corpus(tmp_path, ["a b"] * 99, "plain", options["tokenizer"])
    further = trained(tmp_path / "further", plain, **{"model.init_from": str(export)})
    assert end_tokens(tm.export(further, tmp_path / "again")) == ["</s>", "<|user|>", "<|tool|>"]


@pytest.mark.parametrize(
    ("family", "more", "for_transformers"),
    [
        ("gpt", {}, True),
        ("llama", {}, True),
        ("llama", {"model.heads": 3, "model.kv_heads": 3, "model.head_size": 4}, False),
        ("xl", {}, False),
    ],
)
def test_weights_are_written_in_shards_of_a_chosen_type(tmp_path, family, more, for_transformers):
    settings = {**SMALL, "data.train": make_corpus(tmp_path, ["a b"] * 99).path, **more}
    tm.run_experiment(f"lm.{family}.Tiny", tmp_path / "run", settings | {"data.split": "1,0,0"})
    export = tm.export(tmp_path / "run", tmp_path / "out", dtype="bfloat16", shard_bytes=4000)
    files = [load_file(path) for path in export.rglob("*.safetensors")]
    assert len(files) > 2 and {x.dtype for each in files for x in each.values()} == {torch.bfloat16}
    assert all(len(each) == 1 or sum(x.nbytes for x in each.values()) <= 4000 for each in files)
    ours, rounded = tm.load_model(export), tm.load_model(tmp_path / "run", dtype=torch.bfloat16)
    torch.testing.assert_close(ours.state_dict(), rounded.float().state_dict(), rtol=0, atol=0)
    assert (export / "config.json").exists() == for_transformers
    if for_transformers:
        theirs = AutoModelForCausalLM.from_pretrained(export, dtype=torch.float32)
        ids = torch.arange(9)[None]
        torch.testing.assert_close(theirs(ids).logits, ours(ids), rtol=1e-4, atol=1e-4)
        assert family != "gpt" or theirs.config.n_ctx == 32
