import re

from guide_runner import run_page
from support import write_jsonl
from tiny_transformers import CHATML, saved_model

import tokenmill as tm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_conversations_become_a_model_that_answers_here_and_in_transformers(tmp_path):
    """A folder of the model's name stands in for it: the real one takes minutes on a CPU."""
    base = saved_model(tmp_path, "llama", max_position_embeddings=1024)
    tokenizer = tm.load_tokenizer(base)
    template = CHATML.replace("<|im_end|>", tokenizer.decode([0])).replace("<|im_start|>", "# ")
    tokenizer.with_config({**tokenizer.config, "chat_template": template}).save(base)
    (tmp_path / MODEL).parent.mkdir()
    base.rename(tmp_path / MODEL)
    turns = [({"user": f"What is {n} * 6?", "assistant": f"{n * 6}."}) for n in range(40)]
    talks = [[{"role": role, "content": text} for role, text in x.items()] for x in turns]
    write_jsonl(tmp_path / "chats.jsonl", [{"messages": each} for each in talks])

    page = "docs/manual/fine-tune-a-chat-model.md"
    built, tuned, _, exported, _ = run_page(page, tmp_path)
    assert re.search(r"«\d+\.", built)
    assert "valid loss" in tuned and "Passes over the training data" in tuned
    assert exported.split() == ["tuned", "adapter"]
    assert (tmp_path / "adapter" / "adapter_model.safetensors").is_file()
