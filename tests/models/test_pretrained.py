import argparse
import json
import os
import random
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import FROZEN, GOLDEN, hub_file, run_cli, tiny_tokenizer

import tokenmill as tm
from tokenmill.models.pretrained import find_pretrained

TEXT = "The mill turned 1,024 times; naïve  spaces\nfollow."
IDS = torch.randint(50, (2, 40), generator=torch.Generator().manual_seed(0))
SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32, "rope_theta": 500.0}
RANDOM = {
    "gpt2": ("gpt2", SIZES | {"activation_function": "gelu", "n_inner": 40}),
    "qwen3": ("qwen3", LLAMA | {"head_dim": 16, "tie_word_embeddings": True}),
    "llama3": ("llama", LLAMA | {"rope_parameters": LLAMA3}),
    "linear": (
        "llama",
        LLAMA
        | {"attention_bias": True, "mlp_bias": True}
        | {"rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    ),
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def read_pretrained(name):
    found = find_pretrained(name)
    return found.model(), found.tokenizer()


def theirs(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def saved_random(name, folder, **saving):
    family, settings = RANDOM[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for weight in model.parameters():
        weight.add_(0.2 * torch.randn_like(weight))
    model.save_pretrained(folder, **saving)
    return model


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_published_models_agree_with_transformers_both_ways(name, tmp_path):
    model, tokenizer = read_pretrained(name)
    assert not model.training
    assert model.config == find_pretrained(name, weights=False).config()
    ids = torch.tensor([tokenizer.encode(TEXT)])
    logits = model(ids)
    del model
    expected = theirs(name)(ids).logits
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=1e-5)
    folder = tm.export(name, tmp_path / "out")
    exported = theirs(folder)
    assert torch.equal(exported(ids).logits, expected)
    assert transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT) == ids[0].tolist()
    greedy = exported.generate(ids, do_sample=False, max_new_tokens=6)[0]
    assert tm.generate(folder, TEXT, temperature=0, max_new_tokens=6) == tokenizer.decode(greedy)
    shutil.rmtree(folder)


@pytest.mark.parametrize("name", RANDOM)
def test_variants_in_shards_agree_both_ways(name, tmp_path):
    expected = saved_random(name, tmp_path / "in", max_shard_size="20KB")(IDS).logits
    assert (tmp_path / "in/model.safetensors.index.json").exists()
    logits = tm.load_model(tmp_path / "in")(IDS)
    torch.testing.assert_close(logits, expected, atol=2e-5, rtol=0)
    folder = tm.export(tmp_path / "in", tmp_path / "out")
    assert torch.equal(theirs(folder)(IDS).logits, expected)
    assert torch.equal(tm.load_model(folder)(IDS), logits)


def test_a_torch_file_of_half_precision_is_read_as_fp32_unless_asked(tmp_path):
    model = saved_random("gpt2", tmp_path).half()
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    torch.testing.assert_close(tm.load_model(tmp_path)(IDS), model.float()(IDS).logits)
    assert tm.load_model(tmp_path, dtype=torch.bfloat16)(IDS).dtype == torch.bfloat16


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_code_in_a_torch_file_is_not_run(tmp_path):
    torch.save({"module": Payload(tmp_path / "ran")}, tmp_path / "mp_rank_00_model_states.pt")
    with pytest.raises(tm.TokenmillError, match="mkdir, which could run code"):
        tm.load_model(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gpt2", {"model_type": "mistral"}, "model_type='mistral'"),
        ("gpt2", {"model_type": "glm"}, "GLM-4"),
        ("gpt2", {"activation_function": "relu"}, "activation_function='relu'"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights=False"),
        ("gpt2", {"auto_map": {"AutoModel": "own.Model"}}, "option auto_map"),
        ("gpt2", {"n_layer": 3}, r"h\.2\.attn.* is absent there"),
        ("gpt2", {"n_layer": 1}, r"h\.1\.attn.* and absent here"),
        ("gpt2", {"n_positions": 9}, r"wpe\.weight is \[1024, 32\] there and \[9, 32\]"),
        ("gpt2", {"n_head": "four"}, "cannot be loaded: heads is 'four'"),
        ("qwen3", {"use_sliding_window": True}, "use_sliding_window=True"),
        ("llama3", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type='yarn'"),
        ("llama3", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama3", {"tie_word_embeddings": True}, "but they differ"),
    ],
)
def test_what_we_cannot_honour_is_refused_by_name(name, changes, message, tmp_path):
    saved_random(name, tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(tm.TokenmillError, match=message):
        tm.load_model(tmp_path)


def glm_golden(name):
    golden = load_file(GOLDEN / "glm" / f"model_{name}.safetensors")
    return golden, {k.removeprefix("weights/"): x for k, x in golden.items() if "weights/" in k}


def block_logits(model, golden):
    return model(golden["tokens"], position_ids=golden["position_ids"], sep=golden["sep"])


def save_original(folder, weights, ranks, **more):
    def share(name, tensor, rank):
        if "query_key_value" in name:
            return tensor.unflatten(0, (3, ranks, -1))[:, rank].flatten(0, 1)
        if name.endswith(("attention.dense.weight", "4h_to_h.weight")):
            return tensor.chunk(ranks, 1)[rank]
        cut = any(part in name for part in ("word_emb", "h_to_4h", "relative", "r_w_", "r_r_"))
        return tensor.chunk(ranks)[rank] if cut else tensor

    (folder / "500").mkdir()
    (folder / "latest_checkpointed_iteration.txt").write_text("500\n")
    states = {"np_rng_state": np.random.RandomState(0).get_state()}
    states |= {"random_rng_state": random.Random(0).getstate(), "iteration": 500}
    for rank in range(ranks):
        module = {name: share(name, tensor, rank) for name, tensor in weights.items()}
        path = folder / "500" / f"mp_rank_{rank:02d}_model_states.pt"
        torch.save({"module": module, **states, **more}, path)


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_the_original_glm_is_merged_from_its_ranks(ranks, tmp_path):
    golden, weights = glm_golden("block")
    save_original(tmp_path, weights, ranks)
    with pytest.raises(tm.TokenmillError, match="--heads"):
        tm.load_model(tmp_path)
    assert run_cli("export", tmp_path, "--heads", 4, "--output", tmp_path / "out").returncode == 0
    for model in (tm.load_model(tmp_path / "500", heads=4), tm.load_model(tmp_path / "out")):
        torch.testing.assert_close(block_logits(model, golden), golden["logits"], atol=2e-5, rtol=0)
    if ranks > 1:
        (tmp_path / "500" / f"mp_rank_{ranks - 1:02d}_model_states.pt").unlink()
        with pytest.raises(tm.TokenmillError, match="files of all ranks"):
            tm.load_model(tmp_path, heads=4)


def test_the_original_transformer_xl_takes_its_lengths_from_saved_flags(tmp_path):
    golden, weights = glm_golden("xl")
    flags = argparse.Namespace(mem_length=8, seq_length=6)
    save_original(tmp_path, weights, 2, args=flags)
    model = tm.load_model(tmp_path)
    memory, segments = model.new_memory(), torch.ones(1, 1, dtype=torch.long)
    for step in range(3):
        starts = golden[f"step{step}/attention_mask"].sum(2) == 1
        segments = segments[:, -1:] + starts.cumsum(1)
        logits = model(golden[f"step{step}/tokens"], segment_ids=segments, memory=memory)
        torch.testing.assert_close(logits, golden[f"step{step}/logits"], atol=2e-5, rtol=0)


@pytest.mark.parametrize("prefix", ["", "glm."])
def test_the_hugging_face_glm_has_the_erf_gelu_and_its_commands(prefix, tmp_path):
    golden, weights = glm_golden("block")
    save_file({prefix + name: x for name, x in weights.items()}, tmp_path / "model.safetensors")
    config = {"model_type": "glm", "num_layers": 2, "vocab_size": 64, "hidden_size": 32}
    config |= {"num_attention_heads": 4, "max_sequence_length": 24, "relative_encoding": False}
    config |= {"auto_map": {"AutoModel": "modeling_glm.GLMModel"}, "attention_scale": 1.0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    shutil.copy(hub_file("google-bert/bert-base-uncased", "vocab.txt"), tmp_path)
    added = {"<|startofpiece|>": 30522, "<|endofpiece|>": 30523, "[gMASK]": 30524}
    (tmp_path / "added_tokens.json").write_text(json.dumps(added))
    model, tokenizer = read_pretrained(tmp_path)
    logits = block_logits(model, golden)
    torch.testing.assert_close(logits, golden["logits_erf"], atol=2e-5, rtol=0)
    roles = [tokenizer.special_ids[role] for role in ("eos", "cls", "mask", "sop", "eop", "gmask")]
    assert roles == [0, 101, 103, 30522, 30523, 30524]


def test_a_run_exports_its_weights_or_their_averages(tmp_path):
    run = shutil.copytree(FROZEN / "run-v1", tmp_path / "run")
    model, ids = tm.load_model(run), torch.tensor([[3, 4, 5]])
    assert run_cli("export", run, "--output", tmp_path / "plain").returncode == 0
    torch.testing.assert_close(theirs(tmp_path / "plain")(ids).logits, model(ids))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "plain").encode("3 4") == [3, 4]
    assert "already exists" in run_cli("export", run, "--output", tmp_path / "plain").stderr
    assert "no moving" in run_cli("export", run, "--ema", "--output", tmp_path / "ema").stderr
    averages = {f"ema/{name}": weight / 2 for name, weight in model.named_parameters()}
    save_file(averages, run / "checkpoints/step-00000060/task.safetensors")
    averaged = tm.load_model(tm.export(run, tmp_path / "ema", ema=True))
    assert all(torch.equal(x, averages[f"ema/{n}"]) for n, x in averaged.named_parameters())


def test_an_export_keeps_its_tokenizer_and_appears_whole(tmp_path, monkeypatch):
    saved_random("llama3", tmp_path / "in")
    tokenizer = tiny_tokenizer()
    folder = tm.export(tmp_path / "in", tmp_path / "out", tokenizer=tokenizer)
    assert read_pretrained(folder)[1].fingerprint == tokenizer.fingerprint
    assert transformers.AutoTokenizer.from_pretrained(folder).encode("a b") == tokenizer.encode(
        "a b"
    )

    def fail(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(tm.TokenmillError, match="disk is full"):
        tm.export(tmp_path / "in", tmp_path / "second")
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]
