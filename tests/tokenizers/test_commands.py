import json
import pickle

import pytest
from support import GOLDEN, make_corpus, shared_file, tiny_tokenizer

import tokenmill as tm
from tokenmill.tokenizers.commands import command_ids, sentence_ends, with_commands
from tokenmill.tokenizers.engines import ReferenceEngine, fastest_engine

GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"
ROLES = ("eos", "cls", "mask", "sep", "unk", "sop", "eop", "gmask", "smask", "dblock")
TABLE = {
    BERT: [0, 101, 103, 102, 100, *range(30522, 30527)],
    GPT2: [50256, 50259, 50260, 50261, 50262, 50257, 50258, 50263, 50264, 50265],
    "FacebookAI/roberta-base": [2, 0, 50264, 2, 3, *range(50265, 50270)],
}
TEXTS = ["a [MASK] b<|endoftext|>[UNK] </s> <mask>", " \n\u3000", "", "plain text"]


@pytest.mark.parametrize("name", TABLE)
def test_command_ids_are_glms(name, tmp_path):
    base, glm = tm.load_tokenizer(name), tm.load_tokenizer(f"glm:{name}")
    ids, size = command_ids(base.special_ids, base.vocab_size)
    assert ([ids[role] for role in ROLES], size) == (TABLE[name], TABLE[name][-1] + 1)
    assert (glm.special_ids, glm.vocab_size) == (ids, size) == command_ids(ids, size)
    assert glm.encode("x  [gMASK][CLS]") == [*base.encode("x"), ids["gmask"], ids["cls"]]
    literal = base.encode_reference([t if t.strip() else "" for t in TEXTS], literal=True)
    expected = [row.tolist() for row in literal.rows()]
    assert glm.plain.encode_batch(TEXTS) == expected
    corpus = make_corpus(tmp_path, TEXTS, tokenizer=glm, append_eod=False)
    assert [corpus[number].tolist() for number in range(len(TEXTS))] == expected
    for twin in (corpus.tokenizer, pickle.loads(pickle.dumps(glm))):
        assert twin.fingerprint == glm.fingerprint != base.fingerprint
        assert twin.encode_batch(TEXTS) == glm.encode_batch(TEXTS)


def test_a_fast_engine_can_serve_the_corpus_text_of_glms_gpt2():
    plain = tm.load_tokenizer(f"glm:{GPT2}").plain
    texts = [*TEXTS, "word" + " " * (1 << 19) + "x" + " " * 9]  # Its last piece is blank.
    for engine, name in (fastest_engine, "words"), (ReferenceEngine, "reference"):
        made = engine(plain)
        assert [row.tolist() for row in made.encode(texts).rows()] == plain.encode_batch(texts)
        assert made.name == name


def test_options_leave_commands_out_and_add_sentinels():
    smaller = tm.load_tokenizer(f"glm:{GPT2},task_mask=false")
    assert (smaller.special_ids["dblock"], smaller.vocab_size) == (50263, 50264)
    assert tm.load_tokenizer(f"glm:{GPT2},block_lm=false").vocab_size == 50257
    bert = tm.load_tokenizer(f"glm:{BERT},sentinels=3")
    assert bert.encode("[MASK1]<|startofpiece1|>[MASK2][PAD]") == [30527, 30528, 30529, 0]
    assert bert.decode(bert.encode("Tokenmill's [MASK].")) == "tokenmill ' s [MASK] ."


def test_the_chinese_tokenizer_equals_the_original(tmp_path):
    golden = json.loads((GOLDEN / "glm/chinese_tokenizer.json").read_text())
    model = shared_file("golden/glm/cog-pretrain.model")
    for prefix, option in [("legacy_", ",legacy_ids=true"), ("", "")]:
        tm.load_tokenizer(f"glm:{model}{option}").save(tmp_path)
        tokenizer = tm.load_tokenizer(tmp_path)
        for name, number in golden[prefix + "commands"].items():
            assert tokenizer.special_ids[name.lower().replace("enc", "cls")] == number
        assert tokenizer.vocab_size == golden[prefix + "size"]
        for case in golden["cases"]:
            assert tokenizer.encode(case["text"]) == case[prefix + "ids"]
    for case in golden["cases"]:
        assert tokenizer.decode(case["ids"]) == case["decoded"]
    assert sentence_ends(tokenizer)[tokenizer.encode("你好，世界。")].tolist() == [0, 0, 0, 1]


def test_any_tokenizer_takes_commands_and_has_sentence_ends():
    base = tiny_tokenizer()
    tokenizer = with_commands(base)
    assert with_commands(tokenizer) is tokenizer
    text = "a[sMASK]\n<|startofpiece|>b?<|endoftext|>"
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert ids[3] == base.vocab_size
    assert sentence_ends(tokenizer)[ids].tolist() == [0, 0, 1, 0, 0, 1, 0]
