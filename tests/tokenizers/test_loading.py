import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest
import tokenizers
from support import GOLDEN, tiny_tokenizer

import tokenmill as tm
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.tokenizers.tiktoken_files import TEKKEN

GPT2, BERT, T5 = "openai-community/gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"
TEXTS = ["Hello, wörld! It's 2°C.", "", " a\t\n b ", "你好 🙂", "x <|endoftext|> [SEP] </s>"]


@pytest.fixture
def folder(tmp_path):
    for name in ("vocab.json", "merges.txt"):
        shutil.copyfile(GOLDEN / "megatron/input" / f"tiny-{name}", tmp_path / name)
    return tmp_path


def reference_ids(name):
    file = huggingface_hub.hf_hub_download(name, "tokenizer.json")
    reference = tokenizers.Tokenizer.from_file(file)
    return [reference.encode(text, add_special_tokens=False).ids for text in TEXTS]


@pytest.mark.parametrize(
    ("name", "vocab_size", "eod", "template"),
    [(GPT2, 50257, 50256, ([], [])), (BERT, 30522, 102, ([101], [102])), (T5, 32100, 1, ([], [1]))],
)
def test_a_hub_name_gives_the_references_ids(name, vocab_size, eod, template, tmp_path):
    tokenizer = tm.load_tokenizer(name)
    assert tokenizer.encode_batch(TEXTS) == reference_ids(name)
    assert (tokenizer.vocab_size, tokenizer.special_ids["eod"]) == (vocab_size, eod)
    assert tokenizer.template() == template
    tokenizer.save(tmp_path)
    saved = tm.load_tokenizer(tmp_path)
    assert (saved.fingerprint, saved.special_ids) == (tokenizer.fingerprint, tokenizer.special_ids)


@pytest.mark.parametrize(
    ("name", "files"), [(GPT2, ["vocab.json", "merges.txt"]), (BERT, ["vocab.txt"])]
)
def test_vocabulary_files_are_the_same_tokenizer_as_the_hubs(name, files, tmp_path):
    for file in files:
        shutil.copyfile(huggingface_hub.hf_hub_download(name, file), tmp_path / file)
    tokenizer = tm.load_tokenizer(tmp_path / files[0])
    assert tokenizer.encode_batch(TEXTS) == reference_ids(name)
    assert tokenizer.fingerprint == tm.load_tokenizer(name).fingerprint


def test_folder_file_copy_and_pickle_are_one_tokenizer(folder):
    tokenizer = tiny_tokenizer()
    tokenizer.save(folder / "saved")
    renamed = shutil.copyfile(folder / "saved/tokenizer.json", folder / "renamed.json")
    twins = [tm.load_tokenizer(each) for each in (folder, str(folder / "vocab.json"), renamed)]
    for twin in [*twins, pickle.loads(pickle.dumps(tokenizer)), tm.load_tokenizer(tokenizer)]:
        assert (twin.fingerprint, twin.special_ids["eod"]) == (tokenizer.fingerprint, 0)
        assert [twin.decode(ids) for ids in twin.encode_batch(TEXTS)] == TEXTS


def test_swapped_ids_or_merges_change_the_fingerprint(folder):
    prints = {tm.load_tokenizer(folder).fingerprint}
    vocab = json.loads((folder / "vocab.json").read_text())
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (folder / "vocab.json").write_text(json.dumps(vocab))
    prints.add(tm.load_tokenizer(folder).fingerprint)
    header, *merges = (folder / "merges.txt").read_text().splitlines()
    (folder / "merges.txt").write_text("\n".join([header, *reversed(merges)]))
    assert len(prints | {tm.load_tokenizer(folder).fingerprint}) == 3


def test_stored_truncation_padding_and_added_tokens(folder):
    reference = tokenizers.Tokenizer.from_buffer(tiny_tokenizer().content)
    reference.add_special_tokens(["<stop>"])
    expected = [reference.encode(text).ids for text in TEXTS]
    reference.enable_truncation(2)
    reference.enable_padding(length=50)
    reference.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": {"content": "<stop>"}}')
    tokenizer = tm.load_tokenizer(folder)
    assert tokenizer.encode_batch(TEXTS) == expected
    assert tokenizer.special_ids["eod"] == tokenizer.vocab_size - 1 == tiny_tokenizer().vocab_size


def test_a_config_names_the_special_tokens_of_vocabulary_files(folder):
    vocab = json.loads((folder / "vocab.json").read_text())
    (folder / "vocab.json").write_text(json.dumps({**vocab, "</s>": len(vocab)}))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    tokenizer = tm.load_tokenizer(folder)
    assert [tokenizer.special_ids["eod"]] == tokenizer.encode("</s>") == [len(vocab)]
    (folder / "added_tokens.json").write_text(json.dumps({"<new>": len(vocab) + 1}))
    assert tm.load_tokenizer(folder).encode("a<new>") == [vocab["a"], len(vocab) + 1]
    (folder / "added_tokens.json").write_text(json.dumps({"<new>": len(vocab) + 7}))
    with pytest.raises(DataError, match="does not continue that vocabulary"):
        tm.load_tokenizer(folder)


def test_a_config_sets_the_options_of_vocabulary_files(folder):
    (folder / "tokenizer_config.json").write_text('{"add_prefix_space": true}')
    assert tm.load_tokenizer(folder).encode("a") == tiny_tokenizer().encode(" a")
    (folder / "vocab.txt").write_text("[UNK]\ne\né\n", encoding="utf-8")
    assert tm.load_tokenizer(folder / "vocab.txt").encode("É") == [1]
    (folder / "tokenizer_config.json").write_text('{"strip_accents": false}')
    assert tm.load_tokenizer(folder / "vocab.txt").encode("É") == [2]


@pytest.mark.parametrize(
    ("file", "content", "expected"),
    [
        ("tokenizer.json", b"", "not a valid tokenizer"),
        ("tokenizer.json", b"[]", "not a valid tokenizer"),
        ("tokenizer.json", b'{"model": {"vocab": {"a": 0}}}', "not a valid tokenizer"),
        ("tokenizer.json", b'{"model": {"vocab": {"a": 0}, "merges": 3}}', "not a valid tokenizer"),
        ("tokenizer_config.json", b"[]", "not a JSON object"),
        ("vocab.json", b'["a"]', "does not map tokens to ids"),
        ("merges.txt", b"#version: 0.2\nzzz qqq\n", "line 2"),
        ("merges.txt", b"\xff", "not UTF-8"),
    ],
)
def test_a_broken_file_is_named(folder, file, content, expected):
    (folder / file).write_bytes(content)
    with pytest.raises(DataError, match=expected) as error:
        tokenizer = tm.load_tokenizer(folder)
        assert tokenizer.fingerprint and tokenizer.encode("a")
    assert file in str(error.value)


def test_what_is_missing_is_named(folder):
    with pytest.raises(ConfigError, match="no tokenizer at"):
        tm.load_tokenizer(folder / "nothing")
    with pytest.raises(ConfigError, match="no tokenizer at"):
        tm.load_tokenizer("")
    (folder / "merges.txt").unlink()
    with pytest.raises(tm.TokenmillError, match=r"merges\.txt"):
        tm.load_tokenizer(folder)
    (folder / "vocab.json").unlink()
    with pytest.raises(DataError, match=r"holds none of tokenizer\.json"):
        tm.load_tokenizer(folder)


def test_an_unreachable_hub_gives_a_message(tmp_path):
    with socket.socket() as deaf:  # Bound and not listening, so it refuses at once.
        deaf.bind(("127.0.0.1", 0))
        hub = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}"}
        call = [sys.executable, "-c", "import tokenmill; tokenmill.load_tokenizer('some/name')"]
        result = subprocess.run(call, env=hub, capture_output=True, text=True, cwd=tmp_path)
    assert "ConfigError: some/name is no file or folder" in result.stderr


def test_bad_text_and_bad_ids_are_refused():
    tokenizer = tiny_tokenizer()
    with pytest.raises(DataError, match=r"Text 1 holds a lone surrogate, U\+D83D"):
        tokenizer.encode_batch(["a", "x\ud83d"])
    with pytest.raises(DataError, match="is null"):
        tokenizer.encode(None)
    with pytest.raises(ConfigError, match="call encode"):
        tokenizer.encode_batch("abc")
    for outside in (-1, tokenizer.vocab_size):
        with pytest.raises(DataError, match=f"Id {outside} is outside"):
            tokenizer.decode([1, outside])


def test_no_line_of_merges_is_dropped_and_no_piece_is_guessed(tmp_path):
    vocab = {"a": 0, "b": 1, "c": 2, "ab": 3, "abc": 4}
    (tmp_path / "vocab.json").write_text(json.dumps(vocab))
    (tmp_path / "merges.txt").write_text("a b\nab c")  # No header, and no final newline.
    assert tm.load_tokenizer(tmp_path).encode("abcab") == [4, 3]
    (tmp_path / "merges.txt").write_text("a b\nb c")
    with pytest.raises(DataError, match=r"merges\.txt, line 2"):
        tm.load_tokenizer(tmp_path)


def test_a_url_is_explained_and_its_keys_are_not_shown():
    with pytest.raises(ConfigError, match="Copy it to this machine"):
        tm.load_tokenizer("s3://bucket/web.tokenizer")
    with pytest.raises(ConfigError, match="holds a user name") as refusal:
        tm.load_tokenizer("s3://me:hidden@bucket/web.tokenizer")
    assert "hidden" not in str(refusal.value)


def test_a_tekken_file_has_its_special_tokens_first(tmp_path):
    import tiktoken

    pieces = [*(bytes([n]) for n in range(256)), b"he", b"the", b" the", b"cut"]
    vocab = [{"rank": n, "token_bytes": b64encode(x).decode()} for n, x in enumerate(pieces)]
    config = {"pattern": TEKKEN, "default_vocab_size": 289, "default_num_special_tokens": 30}
    (tmp_path / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab}))
    ranks = {piece: number for number, piece in enumerate(pieces[:-1])}
    theirs = tiktoken.Encoding("t", pat_str=TEKKEN, mergeable_ranks=ranks, special_tokens={})
    ours, text = tm.load_tokenizer(tmp_path), "Then the 12 cut"
    assert ours.encode(text + "[INST]") == [*(n + 30 for n in theirs.encode(text)), 3]
    assert (ours.vocab_size, ours.special_ids["eod"], ours.decode([29])) == (289, 2, "<SPECIAL_29>")


@pytest.mark.parametrize("load", ["load_tokenizer", "load_model"])
def test_a_gated_model_says_to_accept_its_licence(tmp_path, load):
    class Gate(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Gate) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        command = [sys.executable, "-c", f"import tokenmill as tm; tm.{load}('some/llama')"]
        result = subprocess.run(command, env=os.environ | hub, capture_output=True, text=True)
        server.shutdown()
    assert "Accept its licence" in result.stderr and "hf auth login" in result.stderr
