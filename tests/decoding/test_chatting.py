import json
import os
import pty
import subprocess

import pytest
import transformers
from support import TOKENMILL, make_corpus, run_cli, write_jsonl
from tiny_transformers import CHATML, saved_model, sentences

import tokenmill as tm

ANSWERS = {"a": "héron \x1b[2J", "b": "the river"}
QUICK = {"train.steps": 150, "train.lr": 0.005, "data.seq_length": 64, "data.batch_size": 2}
QUICK |= {"train.precision": "fp32", "train.log_every": 0, "train.micro_batch_size": 2}


def talk(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A base model, which lacks the template's tokens, and conversations."""
    root = tmp_path_factory.mktemp("chats")
    base = saved_model(root, "llama", hidden_size=32, initializer_range=0.05)
    talks = [talk(*pair) for pair in ANSWERS.items()] * 20 + [talk("c", "long " * 99)] * 3
    source = write_jsonl(root / "chats.jsonl", [{"messages": each} for each in talks])
    (root / "chatml.jinja").write_text(CHATML)
    done = run_cli(
        *("preprocess", "--input", source, "--output-prefix", root / "chats", "--tokenizer", base),
        *("--chat", "--chat-template", root / "chatml.jinja"),
        *("--add-tokens", "<|im_start|>", "<|im_end|>"),
    )
    assert "tune.chat.LoRA" in done.stdout, done.stderr
    return root


def tuned(root, way):
    given = QUICK | {
        "model.init_from": root / "llama",
        "data.train": root / "chats_messages_document",
    }
    sets = [word for key, value in given.items() for word in ("--set", f"{key}={value}")]
    done = run_cli("train", f"tune.chat.{way}", "--run-dir", root / way, *sets)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.parametrize("way", ["Full", "LoRA"])
def test_a_base_model_learns_new_tokens_and_its_export_answers_and_stops(root, tmp_path, way):
    tuned(root, way)
    folder = tm.export(root / way, tmp_path / "export")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for question, answer in ANSWERS.items():
        inputs = tokenizer.apply_chat_template(
            talk(question, "")[:1], add_generation_prompt=True, return_tensors="pt"
        )
        new = model.generate(**inputs, max_new_tokens=30)[0, inputs["input_ids"].shape[1] :]
        assert tokenizer.decode(new) == answer + "<|im_end|>"
        for source in root / way, folder:
            chat = tm.Chat(source, temperature=0)
            pieces = list(chat.reply(question))
            assert len(pieces) > 1 and "".join(pieces) == answer
            assert chat.messages == talk(question, answer)


def test_long_conversations_are_dropped_and_counted(root, tmp_path):
    corpus = tm.Corpus(root / "chats_messages_document")
    loader = tm.Loader(corpus, tm.Causal(64, "whole", drop_long=True), batch_size=1, epochs=1)
    steps = range(1, loader.samples_per_epoch + 1)
    assert sorted(p.document for n in steps for p in loader.trace(n)[0]) == list(range(40))
    given = {"model.init_from": root / "llama", "data.train": corpus.path, "data.seq_length": 64}
    job = tm.get_experiment("tune.chat.Full", given | {"data.split": "1,0,0"}).prepare()
    assert job.warnings()[0].startswith("3 of the 43 conversations for training are left out")
    assert job.config.train.steps == -(-3 * loader.samples_per_epoch // 4)
    assert "the data fills only" in job.warnings()[1]
    with pytest.raises(tm.TokenmillError, match="all 43 conversations"):
        tm.get_experiment("tune.chat.Full", given | {"data.seq_length": 8}).prepare()
    plain = make_corpus(tmp_path, sentences()).path
    with pytest.raises(tm.TokenmillError, match="preprocess --chat"):
        tm.get_experiment("tune.chat.Full", given | {"data.train": plain}).prepare()


def test_the_command_reads_a_pipe_or_a_terminal_and_prints_answers_as_text(root):
    tuned(root, "Full")
    command = [*TOKENMILL, "chat", root / "Full", "--temperature", "0", "--max-new-tokens", "20"]
    piped = subprocess.run(
        command, input="\ufeffa\r\n\nb".encode(), capture_output=True, timeout=300
    )
    assert piped.stdout.decode().splitlines()[0] == "héron \\x1b[2J", piped.stderr
    assert piped.returncode == 0 and len(piped.stdout.splitlines()) >= 2

    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"c" * 200 + b"\nb\n\x04")
    typed = subprocess.run(command, stdin=terminal, capture_output=True, text=True, timeout=300)
    os.close(keyboard), os.close(terminal)
    assert "Shorten it" in typed.stderr and "> the river\n" in typed.stdout


def test_the_system_prompt_stays_when_early_turns_make_room(root, tmp_path, caplog):
    tuned(root, "Full")
    chat = tm.Chat(root / "Full", system="hi", max_new_tokens=4)
    for _ in range(4):
        list(chat.reply("b"))
    assert "no room for the first" in caplog.text and len(chat.messages) == 9
    with pytest.raises(tm.TokenmillError, match="no chat template"):
        tm.Chat(root / "llama")
    config = tm.export(root / "Full", tmp_path / "export") / "tokenizer_config.json"
    deaf = CHATML.replace("in messages", "in messages if m.role != 'system'")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": deaf}))
    (config.parent / "chat_template.jinja").unlink(missing_ok=True)
    with pytest.raises(tm.TokenmillError, match="leaves out a system prompt"):
        tm.Chat(config.parent, system="Be brief.")
