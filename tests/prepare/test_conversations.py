"""Conversations as people publish them, and templates of each kind."""

import csv
import datetime
import json
import random
import shutil

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import make_corpus, run_cli, tiny_tokenizer, with_loss, write_jsonl

import tokenmill as tm
from tokenmill.prepare import preprocess as preprocess_module
from tokenmill.prepare.conversations import template as template_module

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END = "<|endoftext|>"
TURNS = "{% for m in messages %}"
PLAIN = (
    "{% if tools %}tools:{{ tools | tojson }}{% endif %}" + TURNS + "{{ m.role }}:{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def talk(*contents):
    roles = ["user", "assistant"]
    return [{"role": roles[n % 2], "content": content} for n, content in enumerate(contents)]


def chat(folder, *conversations, **options):
    records = [{"messages": messages} for messages in conversations]
    return make_corpus(folder, records, chat=True, **{"append_eod": False, **options})


def shown(folder, *records, **options):
    options = {"chat": True, "chat_template": PLAIN, "append_eod": False, **options}
    corpus = make_corpus(folder, list(records), **options)
    return [with_loss(corpus, n).replace(END, "$") for n in range(len(corpus))]


def test_conversations_get_the_ids_that_transformers_gives(tmp_path):
    from transformers import AutoTokenizer

    conversations = [talk("Hi", "Hello there.", "And?", "Bye"), talk("Hi", "\n\nA gap <|im_end|>")]
    corpus = chat(tmp_path, *conversations, tokenizer=SMOL)
    theirs = AutoTokenizer.from_pretrained(SMOL)
    for ids, messages in zip(corpus, conversations, strict=True):
        assert ids.tolist() == theirs.apply_chat_template(messages, return_dict=False)
    assert with_loss(corpus).endswith(
        "user\nHi<|im_end|>\n<|im_start|>assistant\n[Hello there.<|im_end|>]\n"
        "<|im_start|>user\nAnd?<|im_end|>\n<|im_start|>assistant\n[Bye<|im_end|>]\n"
    )
    assert with_loss(corpus).count("[") == 2
    assert with_loss(corpus, 1).endswith("assistant[\n\n\nA gap <|im_end|><|im_end|>]\n")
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
    assert with_loss(chat(tmp_path, talk(*"abcd"), chat_template=template)) == expected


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
    assert with_loss(tm.Corpus(tmp_path / "out_talk_document")) == f"user:1assistant:[2{END}]"


@pytest.mark.parametrize(
    ("messages", "template", "cause"),
    [
        ("hello", "{{ 1 }}", "not a list of messages"),
        (talk("a"), "{{ 1 }}", "no message has the role 'assistant'"),
        (talk("a", None), "{{ 1 }}", "'content' of message 2 is null"),
        (talk("a", "b"), "{{ 1 }}", "leaves out message 1"),
        (talk("a", "b"), "{{ raise_exception('no way') }}", "no way"),
        (talk("a", "b"), "{{ ''.__class__.__mro__ }}", "unsafe"),
        (talk("a", "b"), "{{ messages.clear() }}", "unsafe"),
        (talk("a", "b"), "{{ 'x' * 10**12 }}", "too large"),
    ],
)
def test_a_conversation_that_cannot_be_used_names_its_line(tmp_path, messages, template, cause):
    with pytest.raises(tm.TokenmillError, match=f"line 1: .*{cause}"):
        chat(tmp_path, messages, chat_template=template)


def test_a_template_that_never_ends_stops_the_build_even_when_skipping(tmp_path, monkeypatch):
    monkeypatch.setattr(template_module, "_MAX_SECONDS", 0.2)
    endless = "{% for _ in range(99999) %}" * 3 + "{% endfor %}" * 3
    with pytest.raises(tm.TokenmillError, match="ran for more"):
        chat(tmp_path, talk("a", "b"), chat_template=endless, on_bad_record="skip")


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def turn(source, value, **more):
    return {"from": source, "value": value, **more}


QA = "user:q$assistant:[a$]"
CALLED = 'user:q$assistant:[tide{"port": "Brest"}$]tool:low$assistant:[a$]'
USER, ANSWER = talk("q", "a")
RESULT = {"role": "tool", "content": "low"}
BREST = call("tide", {"port": "Brest"})


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": json.dumps([USER, ANSWER])}, QA),
        ({"conversations": [turn("Human", "q"), turn("chatgpt", "a")]}, QA),
        ({"prompt": [USER], "completion": [ANSWER]}, QA),
        ({"prompt": "q", "completion": "a"}, QA),
        ({"prompt": "q", "completion": [USER, ANSWER]}, QA),
        ({"prompt": "q", "completion": json.dumps(turn("gpt", "a"))}, QA),
        (
            {"prompt": "q", "completion": '[{"from": "Oslo"}]'},
            QA.replace("[a", '[[{"from": "Oslo"}]'),
        ),
        ({"messages": ["q", "a"]}, QA),
        ({"messages": {"role": ["user", "assistant"], "content": ["q", "a"]}}, QA),
        ({"messages": [USER, {"role": "assistant", "content": "", "refusal": "a"}]}, QA),
        ({"messages": [USER, ANSWER], "system": {"os": "linux"}, "functions": "none"}, QA),
        ({"messages": [USER, ANSWER], "system_prompt": "s"}, "system:s$" + QA),
        (
            {"messages": [USER, {"role": "observation", "content": "o"}, ANSWER]},
            "user:q$observation:o$assistant:[a$]",
        ),
        ({"prompt": "ignored", "messages": [USER, ANSWER]}, QA),
        ({"prompt": talk("x", "y", "q"), "completion": [ANSWER]}, "user:x$assistant:y$" + QA),
        ({"messages": talk(*([{"type": "text", "text": x}] for x in "qa"))}, QA),
        ({"messages": talk("q", [{"type": "text", "text": x} for x in ("a", "")])}, QA),
        (
            {"system": "s", "conversations": [turn("human", "q"), turn("gpt", "a")]},
            "system:s$" + QA,
        ),
        ({"system": "", "tools": "", "messages": [USER, ANSWER]}, QA),
        ({"messages": [{"role": "narrator", "content": "n"}, USER, ANSWER]}, "narrator:n$" + QA),
        ({"messages": [USER, {**ANSWER, "weight": 0}, USER, ANSWER]}, "user:q$assistant:a$" + QA),
        ({"messages": [USER, ANSWER, USER]}, QA + "user:q$"),
        ({"messages": talk("q", "")}, "user:q$assistant:[$]"),
        ({"messages": talk("", "a")}, "user:$assistant:[a$]"),
        ({"messages": talk("assistant:a", "a")}, "user:assistant:a$assistant:[a$]"),
        ({"tools": '[{"name": "t"}]', "messages": [USER, ANSWER]}, 'tools:[{"name": "t"}]' + QA),
        *(
            ({"messages": [USER, {"role": "assistant", **fields}, RESULT, ANSWER]}, CALLED)
            for fields in (
                {"content": None, "tool_calls": [BREST]},
                {"content": "", "tool_calls": [call("tide", '{"port":"Brest"}')]},
                {"tool_calls": json.dumps([BREST])},
                {"tool_calls": [BREST["function"]]},
                {"tool_calls": [{"name": "tide", "args": {"port": "Brest"}, "type": "tool_call"}]},
                {"content": None, "function_call": BREST["function"]},
            )
        ),
        (
            {
                "conversations": [
                    *(turn("human", "q"), turn("function_call", json.dumps(BREST["function"]))),
                    *(turn("observation", "low"), turn("gpt", "a")),
                ]
            },
            CALLED,
        ),
    ],
)
def test_every_layout_becomes_one_form_of_message(tmp_path, record, expected):
    assert shown(tmp_path, record) == [expected]


def test_alpaca_becomes_a_conversation(tmp_path):
    records = [{"instruction": "q", "input": given, "output": "a"} for given in ("", "in")]
    found = shown(tmp_path, *records, prompt_key=["instruction", "input"], json_keys="output")
    assert found == [QA, "user:q\n\nin$assistant:[a$]"]


def test_history_and_keys_beside_nested_messages_are_read(tmp_path):
    record = {"history": [["x", "y"]], "in": {"ask": "q", "system": "s"}, "text": "a"}
    found = shown(tmp_path, record, prompt_key="in.ask", json_keys="text")
    assert found == ["system:s$user:x$assistant:[y$]" + QA]


def test_a_long_conversation_is_not_rendered_for_each_turn(tmp_path, monkeypatch):
    renderings, render = [], template_module.ChatTemplate.render
    monkeypatch.setattr(
        template_module.ChatTemplate,
        "render",
        lambda *a, **k: renderings.append(1) or render(*a, **k),
    )
    shown(tmp_path, {"messages": [USER, *[{**ANSWER, "tool_calls": [BREST]}, RESULT] * 200]})
    assert len(renderings) < 50


ONLY_TWO = PLAIN.replace(TURNS, "{% for m in messages if m.role in ('user', 'assistant') %}")


@pytest.mark.parametrize(
    ("record", "template", "cause"),
    [
        (
            {"system": "s", "messages": [USER, ANSWER]},
            ONLY_TWO,
            "message 1, whose role is 'system'",
        ),
        ({"messages": [USER, {"role": "x", "content": "q"}, ANSWER]}, ONLY_TWO, "role is 'x'"),
        (
            {"messages": [USER, {"role": "assistant", "tool_calls": [BREST]}]},
            TURNS + "{{ m.content | trim }}{{ eos_token }}{% endfor %}",
            "leaves out a tool call of message 2",
        ),
        (
            {"messages": [USER, {"role": "tool", "content": {"t": 21}}, ANSWER]},
            ONLY_TWO,
            "is 'tool'",
        ),
        ({"messages": [USER, {**ANSWER, "function_calls": "tide()"}]}, PLAIN, "a call's arguments"),
        (
            {"messages": [USER, {**ANSWER, "tool_calls": [call("tide", {"n": 3})]}]},
            PLAIN.replace("c.function.arguments", "0"),
            "a call's arguments",
        ),
        ({"messages": talk("q", "long")}, PLAIN.replace("m.content", "m.content[:2]"), "checked"),
        ({"messages": talk([{"type": "image"}], "a")}, PLAIN, "part of type 'image'"),
        ({"messages": [USER, {**ANSWER, "weight": "no"}]}, PLAIN, "not 0 or 1"),
        ({"messages": [USER, {**ANSWER, "weight": 0}]}, PLAIN, "weight 0"),
        ({"messages": str([USER, ANSWER])}, PLAIN, "json.dumps"),
        ({"tools": "tide", "messages": [USER, ANSWER]}, PLAIN, "'tools' is text, and not JSON"),
        ({"text": "a"}, PLAIN, "no 'messages'"),
    ],
)
def test_nothing_of_a_record_is_lost_without_a_word(tmp_path, record, template, cause):
    with pytest.raises(tm.TokenmillError, match=f"line 1: .*{cause}"):
        shown(tmp_path, record, chat_template=template)


def test_what_a_template_cuts_by_design_is_counted(tmp_path):
    template = TURNS + "{{ m.content.split('</think>')[-1] }}{{ eos_token }}{% endfor %}"
    messages = [*talk("q", "<think>t</think>a", "q"), {**ANSWER, "thinking": "t"}]
    record = {"messages": messages, "tools": [{"name": "t"}]}
    corpus = make_corpus(tmp_path, [record], chat=True, chat_template=template)
    assert corpus.store.manifest.counts == {"reasoning_cut": 2, "tool_lists_left_out": 1}


def test_parquet_and_csv_give_the_corpus_of_json_lines(tmp_path):
    def record(name, key):
        parameters = {"type": "object", "properties": {key: {"type": "string"}}}
        asked = {"role": "assistant", "content": None, "tool_calls": [call(name, {key: "v"})]}
        tools = [{"type": "function", "function": {"name": name, "parameters": parameters}}]
        return {"messages": [USER, asked, RESULT, ANSWER], "tools": tools}

    records = [record("tide", "port"), record("time", "zone")]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "in.parquet")
    with open(tmp_path / "in.csv", "w", newline="") as file:
        rows = [[json.dumps(value) for value in each.values()] for each in records]
        csv.writer(file).writerows([["messages", "tools"], *rows])
    expected = make_corpus(tmp_path, records, chat=True, chat_template=PLAIN, append_eod=False)
    assert "zone" not in with_loss(expected, 0)
    for name in ("in.parquet", "in.csv"):
        options = {"chat": True, "chat_template": PLAIN}
        built = tm.preprocess(tmp_path / name, tmp_path / name[3:], tiny_tokenizer(), **options)
        assert built.corpora[0].fingerprint == expected.fingerprint
    loaded = datasets.load_dataset(
        "json", data_files=str(tmp_path / "corpus.jsonl"), cache_dir=tmp_path
    )
    padded = pa.Table.from_pylist(records).to_pylist()
    for number, data in enumerate([loaded["train"], loaded["train"].to_iterable_dataset(), padded]):
        built = tm.preprocess(data, tmp_path / f"data{number}", tiny_tokenizer(), **options)
        assert built.corpora[0].fingerprint == expected.fingerprint


def test_a_tool_template_and_named_and_added_tokens_are_as_in_transformers(tmp_path):
    from transformers import AutoTokenizer

    tm.load_tokenizer(SMOL).save(folder := tmp_path / "tok")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    default = PLAIN.replace("eos_token", "eot_token").replace("if tools", "if false")
    config["chat_template"] = default
    config["added_tokens_decoder"]["49152"] = {"content": "<|late|>", "special": False}
    config |= {"eot_token": "<|eot|>", "pad_token": "<|pad|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(default)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}" + default)
    messages = talk("q<|late|><|pad|>", "a")
    records = [{"messages": messages, "tools": tools} for tools in (None, [{"name": "t"}])]
    corpus = make_corpus(tmp_path, records, tokenizer=folder, chat=True, append_eod=False)
    theirs = AutoTokenizer.from_pretrained(folder)
    for ids, record in zip(corpus, records, strict=True):
        expected = theirs.apply_chat_template(messages, tools=record["tools"], return_dict=False)
        assert ids.tolist() == expected
    assert with_loss(corpus).endswith("[a<|eot|>]") and len(corpus[0]) < len(corpus[1])
    assert corpus.vocab_size == len(theirs) == 49155


def test_a_corpus_that_was_built_without_its_configs_tokens_still_opens(tmp_path):
    corpus = make_corpus(tmp_path, ["a"])
    config = tmp_path / "corpus_text_document.tokenizer/tokenizer_config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "pad_token": "<|late|>"}))
    assert tm.Corpus(corpus.path).tokenizer.token_to_id("<|late|>") is None
    assert tm.load_tokenizer(config.parent).fingerprint == corpus.tokenizer_fingerprint
    other = shutil.copytree(config.parent, tmp_path / "other")
    assert tm.load_tokenizer(other).token_to_id("<|late|>") == corpus.vocab_size


DATED = "{{ strftime_now('%d %b %Y') }}{{ '!' if enable_thinking is false }}" + PLAIN


def test_the_date_and_the_variables_are_the_users_and_are_recorded(tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [{"messages": [USER, ANSWER]}])
    tiny_tokenizer().save(tmp_path / "tok")
    result = run_cli(
        *("preprocess", "--input", tmp_path / "in.jsonl", "--output-prefix", tmp_path / "out"),
        *("--tokenizer", tmp_path / "tok", "--chat", "--chat-template", DATED),
        *("--chat-date", "2025-01-31", "--chat-variable", "enable_thinking=false"),
    )
    assert "lm.llama.Tiny" in result.stdout and "data.packing=whole" in result.stdout
    corpus = tm.Corpus(tmp_path / "out_messages_document")
    assert with_loss(corpus).startswith("31 Jan 2025!user")
    options = corpus.store.manifest.build["options"]
    assert options["chat_date"] == "2025-01-31"
    assert options["chat_variables"] == {"enable_thinking": False}


def test_a_rerun_on_the_next_day_keeps_the_first_date(tmp_path, monkeypatch):
    def build():
        return tm.preprocess(
            source, tmp_path / "c", tiny_tokenizer(), chat=True, chat_template=DATED
        )

    class Later(datetime.date):
        @classmethod
        def today(cls):
            return cls(2100, 1, 1)

    write_jsonl(source := tmp_path / "in.jsonl", [{"messages": [USER, ANSWER]}])
    assert str(datetime.date.today().year) in with_loss(build().corpora[0])
    monkeypatch.setattr(preprocess_module, "date", Later)
    assert build().engine is None


def test_an_append_under_another_template_is_refused_also_after_a_merge(tmp_path):
    def append(prefix, **options):
        options = {"chat": True, "chat_template": PLAIN, "append": True, **options}
        return tm.preprocess(more, tmp_path / prefix, tiny_tokenizer(), **options)

    first = chat(tmp_path, [USER, ANSWER], chat_template=PLAIN)
    tm.merge([first], tmp_path / "merged_messages_document")
    write_jsonl(more := tmp_path / "more.jsonl", [{"messages": [USER, ANSWER]}])
    for prefix in ("corpus", "merged"):
        for change in ({"chat_template": "!" + PLAIN}, {"chat_variables": {"mode": 1}}):
            with pytest.raises(tm.TokenmillError, match="another chat template"):
                append(prefix, **change)
        assert len(append(prefix).corpora[0]) == 2


def test_a_rerun_says_that_the_first_releases_masks_may_be_wrong(tmp_path, caplog):
    write_jsonl(tmp_path / "in.jsonl", [{"messages": [USER, ANSWER]}])
    call = tmp_path / "in.jsonl", tmp_path / "c", tiny_tokenizer()
    tm.preprocess(*call, chat=True, chat_template=PLAIN)
    manifest = json.loads((path := tmp_path / "c_messages_document.json").read_text())
    del manifest["build"]["masks"]
    path.write_text(json.dumps(manifest))
    assert tm.preprocess(*call, chat=True, chat_template=PLAIN).engine is None
    assert "--overwrite to build it again" in caplog.text


def test_a_template_without_an_end_token_is_named(tmp_path, caplog):
    chat(tmp_path, [USER, ANSWER], chat_template=TURNS + "{{ m.role }}:{{ m.content }}{% endfor %}")
    assert "would not learn to stop" in caplog.text


def test_any_record_is_masked_or_bad(tmp_path):
    draw = random.Random(0)
    keys = ["role", "from", "content", "value", "tool_calls", "function_call", "weight", "thinking"]
    keys += ["function", "name", "arguments", "type", "text", "properties"]
    leaves = [None, 0, 1, True, "", " ", "user", "assistant", "tool", "text", "[", "{}", "[1]"]
    leaves += ["</think>", '"\\ud800"', "function_call", "null", "thinking"]

    def value(depth=2):
        kind = draw.randrange(4 if depth else 2)
        if kind == 2:
            return [value(depth - 1) for _ in range(draw.randrange(3))]
        return mutated({}, depth - 1) if kind == 3 else draw.choice(leaves)

    def mutated(message, depth=2):
        return message | {draw.choice(keys): value(depth) for _ in range(draw.randrange(2))}

    asked = {"role": "assistant", "tool_calls": [BREST]}
    records = [
        {
            "messages": [mutated(each) for each in (USER, asked, RESULT, ANSWER)],
            draw.choice(["tools", "system", "messages", "chat_template_kwargs", *"abcd"]): value(),
        }
        for _ in range(3000)
    ]
    corpus = make_corpus(tmp_path, records, chat=True, chat_template=PLAIN, on_bad_record="skip")
    assert len(corpus) + corpus.store.manifest.counts["skipped_records"] == 3000
    assert len(corpus) > 500 and all(corpus.loss_mask(n).any() for n in range(len(corpus)))
