import shutil

import pytest
import torch
from safetensors.torch import load_file
from support import FROZEN, GOLDEN, numbers_tokenizer, run_cli

import tokenmill as tm
from tokenmill.decoding.continuation import CachedSteps, Context
from tokenmill.decoding.conventions import Conventions
from tokenmill.decoding.generation import decode_checkpoint
from tokenmill.models.glm import GLMConfig
from tokenmill.models.glm_names import from_glm_names
from tokenmill.models.gpt import GPTConfig
from tokenmill.models.llama import LlamaConfig
from tokenmill.models.lstm import LSTMConfig
from tokenmill.models.storage import save_model
from tokenmill.models.xl import XLConfig
from tokenmill.tokenizers.commands import with_commands

SIZES = {"vocab_size": 32, "max_positions": 10, "layers": 2, "hidden": 16, "init_std": 0.4}
FAMILIES = {
    "gpt": GPTConfig(heads=2, **SIZES),
    "glm": GLMConfig(heads=2, **SIZES),
    "xl": XLConfig(heads=2, window=4, **SIZES),
    "llama": LlamaConfig(heads=4, kv_heads=2, **SIZES),
    "lstm": LSTMConfig(**SIZES),
}
ROLES = dict(zip(("eos", "cls", "mask", "smask", "gmask", "sop", "eop"), range(7), strict=True))
RUN = FROZEN / "run-v1"


def built(family):
    torch.manual_seed(1)
    return FAMILIES[family].build().eval().requires_grad_(False)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_cache_gives_the_plain_logits_through_padding_reordering_and_overflow(family):
    model, texts = built(family), [[3], [5, 6, 7, 8, 9, 1], [2, 2, 4]]
    step = CachedSteps(model, [Context(ids) for ids in texts], 32)
    generator, parents = torch.Generator().manual_seed(0), torch.arange(3)
    for turn in range(12):
        log_probs, _ = step(torch.tensor([ids[-1] for ids in texts]), parents)
        for ids, row in zip(texts, log_probs, strict=True):
            plain = model(torch.tensor([ids[-(model.position_limit or 0) :]]))[0, -1]
            torch.testing.assert_close(row, plain.log_softmax(0), atol=2e-5, rtol=0)
        parents = torch.randperm(len(texts), generator=generator)
        parents = torch.cat([parents, parents[:1]]) if turn == 1 else parents[: 4 - turn // 5]
        texts = [[*texts[p], int(torch.randint(32, (), generator=generator))] for p in parents]


@pytest.mark.parametrize("family", ["gpt", "xl", "llama", "lstm"])
@pytest.mark.parametrize("options", [{"temperature": 9, "top_k": 0}, {"top_p": 0.9}, {"beams": 3}])
def test_a_batch_gives_each_prompt_its_own_text_and_no_padding_id(family, options, tmp_path):
    save_model(built(family), tmp_path)
    numbers_tokenizer(9, eod=0).save(tmp_path)  # It refuses to decode the other 23 ids.
    prompts, options = ["1", "", "2 3 4 5 6 7 8 1", "5 5"], {"max_new_tokens": 7, **options}
    alone = [tm.generate(tmp_path, prompt, **options) for prompt in prompts]
    assert tm.generate(tmp_path, prompts, **options) == alone
    assert all(text.startswith(prompt) for text, prompt in zip(alone, prompts, strict=True))


@pytest.fixture
def glm(tmp_path):
    golden = load_file(GOLDEN / "glm" / "model_block.safetensors")
    model = GLMConfig(vocab_size=64, max_positions=24, layers=2, hidden=32, heads=4).build().eval()
    weights = {k.removeprefix("weights/"): x for k, x in golden.items() if "weights/" in k}
    model.load_state_dict(from_glm_names(weights))
    save_model(model, tmp_path)
    tokenizer = with_commands(numbers_tokenizer(64), ROLES)
    tokenizer.save(tmp_path)
    return golden, model.requires_grad_(False), tokenizer


def test_filling_reproduces_the_original(glm, tmp_path):
    golden, model, tokenizer = glm
    prompt, output = golden["fill/prompt"].tolist(), golden["fill/output"].tolist()
    flags = ["--temperature", 0, "--max-new-tokens", 6]
    result = run_cli("generate", tmp_path, "--prompt", "20 31 [MASK] 44 9 57", *flags)
    assert result.stdout == tokenizer.decode(prompt[1:3] + output[1:] + prompt[4:-1]) + "\n"
    places = [(position, 0) for position in range(8)] + [(3, 1)]
    step = CachedSteps(model, [Context([*prompt, 5], places, 8)], 64)
    for token, logits in zip(output[:-1], golden["fill/logits"], strict=True):
        log_probs, _ = step(torch.tensor([token]), torch.tensor([0]))
        torch.testing.assert_close(log_probs[0], logits.log_softmax(0), atol=2e-5, rtol=0)


def filled_plainly(model, part_a, limit, block_step):
    """Greedy filling that reads the whole layout again for every token."""
    ids, places, text = list(part_a), [(i, 0) for i in range(len(part_a))], []
    for index, token in list(enumerate(part_a))[1:]:
        if token not in (2, 3, 4):
            text += [token] * (token != 0)
            continue
        ids, places = [*ids, 5], [*places, (index, 1)]
        for _ in range(limit):
            positions = torch.tensor(places).T[None]
            logits = model(torch.tensor([ids]), position_ids=positions, sep=len(part_a))
            if (best := int(logits[0, -1].argmax())) in (0, 6):
                break
            ids, places = [*ids, best], [*places, (index, places[-1][1] + block_step)]
            text.append(best)
    return text


@pytest.mark.parametrize("block_step", [0, 1])
def test_later_blanks_see_earlier_ones_and_all_of_part_a(glm, tmp_path, block_step):
    _, model, tokenizer = glm
    objective = {"objective": "BlankInfilling", "task_mask": True}
    Conventions(objective=objective | {"no_block_position": not block_step}).save(tmp_path)
    cases = {
        "[MASK] 20 [sMASK] 31 12 [MASK]": [1, 2, 20, 3, 31, 12, 2, 0],
        "40 41": [1, 40, 41, 4],
        "9 [gMASK] 10": [1, 9, 4, 10, 0],
    }
    expected = [tokenizer.decode(filled_plainly(model, a, 15, block_step)) for a in cases.values()]
    assert tm.generate(tmp_path, list(cases), temperature=0, max_new_tokens=15) == expected
    searched = [tm.generate(tmp_path, prompt, beams=3) for prompt in cases]
    assert tm.generate(tmp_path, list(cases), beams=3) == searched


def test_the_prompt_stays_as_written_where_the_tokenizer_loses_some(glm, tmp_path):
    assert tm.generate(RUN, "3  4\n", temperature=0) == "3  4\n5 6 7 8 9"
    options = {"temperature": 0, "max_new_tokens": 2}
    plain = tm.generate(tmp_path, "20 31 [MASK] 44 9", **options).split()
    filled = tm.generate(tmp_path, "20\t31 [MASK] 44\n9", **options)
    assert filled == f"20\t31 {plain[2]} {plain[3]} 44\n9"


def test_a_prompt_that_a_glm_cannot_take_is_refused(glm, tmp_path):
    Conventions(objective={"objective": "BlankInfilling"}).save(tmp_path)
    assert "without [gMASK]" in run_cli("generate", tmp_path, "--prompt", "9 [gMASK]").stderr
    assert "room for 23" in run_cli("generate", tmp_path, "--prompt", "9 " * 21).stderr
    with pytest.raises(tm.TokenmillError, match="lacks the commands"):
        tm.generate(tmp_path, "9", tokenizer=numbers_tokenizer(64))


def test_beams_from_the_command_line_flag_an_unfinished_text():
    flags = ["generate", RUN, "--prompt", "3 4", "--beams", 2, "--length-normalization", 0.6]
    whole, cut = run_cli(*flags), run_cli(*flags, "--max-new-tokens", 1)
    assert (whole.stdout, whole.stderr) == ("3 4 5 6 7 8 9\n", "")
    assert cut.stdout == "3 4 5\n"
    assert "unfinished" in cut.stderr


def test_one_checkpoint_decodes_with_its_runs_tokenizer(tmp_path):
    folder = shutil.copytree(RUN / "checkpoints/step-00000060", tmp_path / "best")
    texts = decode_checkpoint(RUN, folder, ["3 4", "6 7"], temperature=0)
    assert texts == ["3 4 5 6 7 8 9", tm.generate(RUN, "6 7", temperature=0)]
    assert tm.generate(RUN / "checkpoints/step-00000060", "6 7", temperature=0) == texts[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--top-p", 1.5], "top_p is 1.5"),
        (["--temperature", "nan"], "temperature is nan"),
        (["--top-k", -1], "top_k is -1"),
        (["--beams", 0], "beams is 0"),
        (["--beams", 2, "--top-p", 0.5], "Leave out temperature"),
        (["--length-normalization", 1], "Add --beams"),
    ],
)
def test_bad_options_are_refused(flags, message):
    result = run_cli("generate", RUN, "--prompt", "3", *flags)
    assert result.returncode == 2
    assert message in result.stderr


def test_sentinels_number_the_blanks_as_in_training(glm, tmp_path):
    _, model, tokenizer = glm
    tokenizer = tokenizer.with_tokens([("[MASK1]", 62), ("<|startofpiece1|>", 63)])
    tokenizer.save(tmp_path)
    objective = {"objective": "BlankInfilling", "seq_length": 24, "sentinel_token": True}
    Conventions(objective=objective).save(tmp_path)
    text = tm.generate(tmp_path, "[MASK] 20 [MASK]", temperature=0, max_new_tokens=1)
    ids, positions = [1, 2, 20, 62, 0], [[0, 1, 2, 3, 4, 24, 24, 24], [0, 0, 0, 0, 0, 1, 2, 1]]
    for opener in (5, 63):
        ids.append(opener)
        position_ids = torch.tensor([positions])[..., : len(ids)]
        ids.append(
            int(model(torch.tensor([ids]), position_ids=position_ids, sep=5)[0, -1].argmax())
        )
    assert text == tokenizer.decode([ids[6], 20, ids[8]])
