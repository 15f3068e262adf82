"""Loss masks: prompts, conversations and GLM's readers."""

import json

import pytest
from support import GOLDEN, make_corpus, run_cli, shared_file, tiny_tokenizer, write_jsonl

import tokenmill as tm
from tokenmill.prepare.layouts import chat_template

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END = "<|endoftext|>"
TURNS = "{% for m in messages %}"


def stretches(corpus, document=0):
    """The document's text, with [ and ] around what has loss."""
    runs = []
    for token, loss in zip(corpus[document], corpus.loss_mask(document), strict=True):
        if not runs or runs[-1][0] != loss:
            runs.append((loss, []))
        runs[-1][1].append(token)
    return "".join(
        ("[{}]" if loss else "{}").format(corpus.tokenizer.decode(r)) for loss, r in runs
    )


def talk(*contents):
    roles = ["user", "assistant"]
    return [{"role": roles[n % 2], "content": content} for n, content in enumerate(contents)]


def chat(folder, *conversations, **options):
    records = [{"messages": messages} for messages in conversations]
    return make_corpus(folder, records, chat=True, **{"append_eod": False, **options})


def test_a_prompt_has_no_loss_and_the_end_token_has(tmp_path, small_blocks):
    records = [{"q": "Why? ", "text": "So."}, {"q": "", "text": "a"}, {"q": "b", "text": ""}] * 40
    corpus = make_corpus(
        tmp_path, [*records, {"q": "", "text": ""}], prompt_key="q", prepend_bos=True
    )
    expected = [f"{END}Why? [So.{END}]", f"{END}[a{END}]", f"{END}b[{END}]"] * 40
    assert [stretches(corpus, n) for n in range(121)] == [*expected, ""]
    corpus.verify()


def test_conversations_get_the_ids_that_transformers_gives(tmp_path):
    from transformers import AutoTokenizer

    conversations = [talk("Hi", "Hello there.", "And?", "Bye"), talk("Hi", "\n\nA gap <|im_end|>")]
    corpus = chat(tmp_path, *conversations, tokenizer=SMOL)
    theirs = AutoTokenizer.from_pretrained(SMOL)
    for ids, messages in zip(corpus, conversations, strict=True):
        assert ids.tolist() == theirs.apply_chat_template(messages, return_dict=False)
    assert stretches(corpus).endswith(
        "user\nHi<|im_end|>\n<|im_start|>assistant\n[Hello there.<|im_end|>]\n"
        "<|im_start|>user\nAnd?<|im_end|>\n<|im_start|>assistant\n[Bye<|im_end|>]\n"
    )
    assert stretches(corpus).count("[") == 2
    assert stretches(corpus, 1).endswith("assistant[\n\n\nA gap <|im_end|><|im_end|>]\n")
    assert corpus.store.manifest.counts == {"spelled_special_tokens": 1}


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            TURNS + "{% if m.role == 'user' %}({{ m.content }}){% else %}!{% generation %}"
            "{{ m.content }}{% endgeneration %}.{% endif %}{% endfor %}",
            "(a)![b].(c)![d].",
        ),
        (  # No prompt of its own.
            TURNS + "{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}",
            f"user:a{END}assistant:[b{END}]user:c{END}assistant:[d{END}]",
        ),
        (  # Only the last turn shows its thinking.
            TURNS + "{{ m.role[0] }}:{% if loop.last and m.role != 'user' %}(?){% endif %}"
            "{{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}a:{% endif %}",
            f"u:a{END}a:[b{END}]u:c{END}a:[(?)d{END}]",
        ),
    ],
)
def test_the_assistants_turns_are_found_in_any_kind_of_template(tmp_path, template, expected):
    assert stretches(chat(tmp_path, talk(*"abcd"), chat_template=template)) == expected


def test_sharegpt_messages_and_a_template_file(tmp_path):
    messages = [{"from": "human", "value": "1"}, {"from": "gpt", "value": "2"}]
    write_jsonl(tmp_path / "in.jsonl", [{"talk": messages}])
    (tmp_path / "t.jinja").write_text(TURNS + "{{ m.role }}:{{ m.content }}{% endfor %}\n")
    tiny_tokenizer().save(tmp_path / "tok")
    result = run_cli(
        *("preprocess", "--input", tmp_path / "in.jsonl", "--output-prefix", tmp_path / "out"),
        *("--tokenizer", tmp_path / "tok", "--chat", "--json-keys", "talk", "--append-eod"),
        *("--chat-template", tmp_path / "t.jinja"),
    )
    assert result.returncode == 0, result.stderr
    assert stretches(tm.Corpus(tmp_path / "out_talk_document")) == f"user:1assistant:[2{END}]"


@pytest.mark.parametrize(
    ("messages", "template", "cause"),
    [
        ("hello", "{{ 1 }}", "not a list of messages"),
        (talk("a"), "{{ 1 }}", "no message has the role 'assistant'"),
        (talk("a", None), "{{ 1 }}", "'content' of message 2 is null"),
        (talk("a", "b"), "{{ 1 }}", "message 2 cannot be found"),
        (talk("a", "b"), "{{ raise_exception('no way') }}", "no way"),
        (talk("a", "b"), "{{ ''.__class__.__mro__ }}", "unsafe"),
        (talk("a", "b"), "{{ messages.clear() }}", "unsafe"),
        (talk("a", "b"), "{{ 'x' * 10**12 }}", "too large"),
        (talk("a", "b"), "{% for _ in range(99999) %}" * 3 + "{% endfor %}" * 3, "ran for more"),
    ],
)
def test_a_conversation_that_cannot_be_used_names_its_line(
    tmp_path, monkeypatch, messages, template, cause
):
    monkeypatch.setattr(chat_template, "_MAX_SECONDS", 0.2)
    with pytest.raises(tm.TokenmillError, match=f"line 1: .*{cause}"):
        chat(tmp_path, messages, chat_template=template)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"chat": True}, "no chat template"),
        ({"chat": True, "chat_template": "{% if"}, "The chat template, line 1"),
        ({"chat_template": "{{ 1 }}"}, "Add --chat"),
        ({"chat": True, "prompt_key": "q"}, "do not go together"),
        ({"prompt_key": "text"}, "each key once"),
        ({"prompt_key": "q", "presplit_sentences": True}, "one sequence"),
        ({"preset": "wudau"}, "Did you mean wudao"),
        ({"preset": "keys"}, "endofpiece"),
    ],
)
def test_options_that_cannot_work_are_refused_before_writing(tmp_path, options, named):
    with pytest.raises(tm.TokenmillError, match=named):
        make_corpus(tmp_path, ["a"], **options)
    assert [file.name for file in tmp_path.iterdir()] == ["corpus.jsonl"]


LONG = "x" * 101


@pytest.mark.parametrize(
    ("preset", "records", "expected"),
    [
        ("wikipedia", [{"text": "“a” – ‘b’"}], ["\"a\" - 'b'"]),
        ("baike", [{"title": "“t”", "content": "c"}, {"abstract": "a"}], ["“t”c", "a"]),
        ("wudao", [{"title": " t ", "content": LONG}, {"content": LONG[1:]}], [f"t {LONG}"]),
        (
            "cc-news",
            [{"title": "t", "description": d, "maintext": LONG} for d in ("xx", " d")],
            [f"t {LONG}", f"t d {LONG}"],
        ),
        (
            "zhihu",
            [
                {"q_title": "t", "q-content": LONG, "ans-content": "a", "ans-up-num": "1001"},
                {"q_title": "t", "ans-content": "a", "ans-up-num": 1000},
            ],
            [f"问题：t问题描述：{LONG[1:]}......回答用户： 回答：[a]"],
        ),
        (
            "zhidao",
            [
                {
                    "title": "t",
                    "best_answer": {"content": LONG[:11]},
                    "other_answers": [{"content": LONG[:11]}, {"content": LONG}],
                }
            ],
            [f"问题：t问题描述：回答：[{text}]" for text in (LONG[:11], LONG)],
        ),
    ],
)
def test_presets_follow_glms_readers(tmp_path, preset, records, expected):
    corpus = make_corpus(tmp_path, records, preset=preset, append_eod=False)
    masked = corpus.loss_mask(0) is not None
    show = (
        (lambda n: stretches(corpus, n)) if masked else lambda n: corpus.tokenizer.decode(corpus[n])
    )
    assert list(map(show, range(len(corpus)))) == expected


def test_the_pile_preset_drops_and_thins_by_source(tmp_path):
    records = [
        {"text": f"{name} {number}", "meta": {"pile_set_name": name}}
        for name in ("Github", "ArXiv", "Books3")
        for number in range(1000)
    ]
    corpus = make_corpus(tmp_path, records, preset="pile")
    names = [corpus.tokenizer.decode(ids).split()[0] for ids in corpus]
    assert (names.count("Github"), names.count("Books3")) == (0, 1000)
    assert 250 < names.count("ArXiv") < 350
    assert corpus.store.manifest.counts == {"filtered_out": 3000 - len(corpus)}


def test_a_record_of_another_corpus_is_bad_and_not_empty(tmp_path):
    with pytest.raises(tm.TokenmillError, match="line 1: the preset reads title, content"):
        make_corpus(tmp_path, [{"text": LONG}], preset="wudao")


@pytest.mark.parametrize(("name", "preset"), [("pairs", "test"), ("keys", "keys")])
def test_glms_own_documents(tmp_path, name, preset):
    model = shared_file("golden/glm/cog-pretrain.model")
    source = GOLDEN / "glm" / "lazy" / f"{name}.jsonl"
    (corpus,) = tm.preprocess(source, tmp_path / "out", f"glm:{model}", preset=preset).corpora
    found = [
        {"tokens": corpus[n].tolist(), "loss_masks": corpus.loss_mask(n).tolist()}
        for n in range(len(corpus))
    ]
    assert found == json.loads(source.with_name("expected.json").read_text())[name]
