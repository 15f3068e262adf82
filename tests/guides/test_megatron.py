import json
import runpy
import shutil
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
from guide_runner import run_page
from support import GOLDEN, write_jsonl

KEYS = {"tokens": "input_ids", "labels": "targets"}
KEYS |= {"loss_mask": "loss_mask", "position_ids": "position_ids"}


def megatrons_training_set(folder):
    """What megatron-core builds for the guide's flags."""
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    vocab = json.loads((folder / "vocab.json").read_text())
    eod = vocab["<|endoftext|>"]
    config = GPTDatasetConfig(
        blend=(["web_text_document", "code_text_document"], [3, 1]),
        split="969,30,1",
        random_seed=1234,
        sequence_length=1024,
        eod_mask_loss=True,
        reset_position_ids=False,
        reset_attention_mask=False,
        create_attention_mask=False,
        path_to_cache=str(folder / "cache"),
        tokenizer=SimpleNamespace(eod=eod, vocab_size=len(vocab), unique_identifiers={}),
    )
    sizes = [5000 * 32, 0, 0]
    return BlendedMegatronDatasetBuilder(GPTDataset, sizes, lambda: True, config).build()[0]


@pytest.mark.filterwarnings("ignore")
def test_the_job_goes_on_with_megatron_cores_own_rows(tmp_path, monkeypatch):
    pytest.importorskip("megatron.core")
    random, texts = np.random.default_rng(0), {}
    for name, words in ("web", "the mill turns and water runs."), ("code", "def f(x): return 2 *"):
        sizes = random.integers(5, 200, 1100)
        texts[name] = [" ".join(random.choice(words.split(), size)) for size in sizes]
        write_jsonl(tmp_path / f"{name}.jsonl", texts[name])
    for name in "vocab.json", "merges.txt":
        shutil.copy(GOLDEN / "megatron" / "input" / f"tiny-{name}", tmp_path / name)

    _, read, moved, resumed = run_page("docs/migrating/megatron.md", tmp_path)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.distributed.get_rank", lambda: 0)  # It asks without a group.
    theirs = megatrons_training_set(tmp_path)
    assert f"1100 sequences; the first is: {texts['web'][0]}<|endoftext|>" in read
    assert f"step 2001 starts with {theirs[64_000]['tokens'][:8].tolist()}" in moved
    assert f"step 2002 starts with {theirs[64_032 + 8]['tokens'][:8].tolist()}" in resumed

    loader = runpy.run_path("job_data.py")["train_loader"]()
    loader.load_state_dict({"consumed_samples": 64_000})
    for step, batch in [*enumerate(islice(loader, 20), 2001), (5000, loader.batch_at(5000))]:
        items = [theirs[number] for number in range((step - 1) * 32, step * 32)]
        for their_key, key in KEYS.items():
            assert np.array_equal(batch[key], [item[their_key].numpy() for item in items]), key

    # The row's second piece is a whole document, so its traced line is in Megatron's sample.
    path, line = [each for each in resumed.splitlines() if ".jsonl:" in each][1].rsplit(":", 1)
    text = json.loads((tmp_path / path).read_text().splitlines()[int(line) - 1])["text"]
    tokenizer = loader.trace(1)[0][0].corpus.tokenizer
    assert text in tokenizer.decode(theirs[1233 * 32 + 8]["tokens"].tolist())
