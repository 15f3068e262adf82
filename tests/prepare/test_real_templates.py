"""The chat templates that the `trl` package keeps, against transformers and known end tokens."""

import json
import re
from importlib.metadata import files
from itertools import compress

import pytest
from jinja2 import TemplateError
from support import tiny_tokenizer, write_jsonl

import tokenmill as tm

TEMPLATES = {file.stem: file.read_text("utf-8") for file in files("trl") if file.suffix == ".jinja"}
HEADER = re.compile(r"<\|(im_start|start_header_id|START_OF_TURN_TOKEN|assistant)\|>")
# What ends a turn in each family, from the models' own generation configs.
ENDS = [
    "<|im_end|>",
    "<|eot_id|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "</s>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<|END_OF_TURN_TOKEN|>",
    "<｜end▁of▁sentence｜>",
    "<|user|>",
    "<|observation|>",
    "<|eot|>",
    "</assistant>",
    "<|content_model_end_sampling|>",
    "<end_of_utterance>",
    "<|endoftext|>",
]
STRING = {"type": "string", "description": "A harbour."}
PARAMETERS = {"type": "object", "properties": {"port": STRING}, "required": ["port"]}
TIDE = {"name": "tide", "description": "The tide.", "parameters": PARAMETERS}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def asks(content, *ports, as_text=False):
    def call(number, port):
        arguments = json.dumps({"port": port}) if as_text else {"port": port}
        function = {"name": "tide", "arguments": arguments}
        return {"id": f"abcdefgh{number}", "type": "function", "function": function}

    return say("assistant", content, tool_calls=[call(*each) for each in enumerate(ports)])


def result(content, number=0):
    return say("tool", content, name="tide", tool_call_id=f"abcdefgh{number}")


def parts(messages):
    return [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]


# The assistant's words begin with Y, its reasoning's with YR, and everyone else's with N.
U1, U2 = say("user", "Nwhich Nfruit?"), say("user", "Nand Nanother?")
A1, A2 = say("assistant", "Ya Ypear."), say("assistant", "Yan Yapple.")
CASES = {
    "plain": [U1, A1, U2, A2],
    "system": [say("system", "Nbe Nbrief."), U1, A1, U2, A2],
    "parts": parts([U1, A1, U2, A2]),
    "spaces": [say("user", " Nwhich\n"), say("assistant", "\nYa Ypear \n"), U2, A2],
    "short": [
        say("user", "Nsay a"),
        say("assistant", "a"),
        say("user", "Nor s"),
        say("assistant", "s"),
    ],
    "empty": [U1, say("assistant", ""), U2, A2],
    "asked again": [U1, A1, U2],
    "think": [
        *(U1, say("assistant", "<think>\nYRfirst\n</think>\n\nYa Ypear.")),
        *(U2, say("assistant", "<think>\nYRsecond\n</think>\n\nYan Yapple.")),
    ],
    "reasoning": [U1, A1 | {"reasoning_content": "YRfirst"}, U2, A2 | {"thinking": "YRsecond"}],
    "call null": [U1, asks(None, "Ybrest"), result("Nlow"), A1],
    "call empty": [U1, A1, U2, asks("", "Ybrest"), result("Nlow"), A2],
    "call void": [U1, asks("", "Ybrest"), result(""), A1],
    "call words": [U1, asks("Ywait", "Ybrest"), result("Nlow"), A1],
    "call text": [U1, asks("", "Ybrest", as_text=True), result("Nlow"), A1],
    "call last": [U1, asks("", "Ybrest")],
    "call two": [U1, asks("", "Ybrest", "Ycork"), result("Nlow"), result("Nhigh", 1), A1],
}
PARSED = [U1, asks("", "Ybrest"), result("Nlow"), A1]


def tokenizer_for(source, folder):
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    base = Tokenizer.from_str(tiny_tokenizer().content.decode())
    base.add_special_tokens([*ENDS, *sorted(set(re.findall(r"<[^<>\s'\"{}]+>", source)))])
    theirs = PreTrainedTokenizerFast(tokenizer_object=base, bos_token="<s>", eos_token="</s>")
    theirs.chat_template = source
    theirs.save_pretrained(folder)
    return theirs


def whole_rendering(theirs, record):
    """What transformers gives, unless it fails, drops words or prints Python's values."""
    try:
        text = theirs.apply_chat_template(record["messages"], record["tools"], tokenize=False)
    except Exception:
        return None
    words = re.findall(r"[YN][a-z]+", json.dumps(record["messages"]))
    garbled = "'type': 'text'" in text or '\\"port' in text or '"text": "' in text
    return text if all(word in text for word in words) and not garbled else None


def marks_its_header(theirs):
    """Whether the template's own `{% generation %}` block, which has the say, holds the header."""
    if "endgeneration" not in theirs.chat_template:
        return False
    try:
        found = theirs.apply_chat_template(CASES["plain"], return_assistant_tokens_mask=True)
    except TemplateError:
        return False
    marked = compress(found["input_ids"], found["assistant_masks"])
    return bool(HEADER.search(theirs.decode(list(marked))))


def problems(corpus, number, messages, expected, own_header):
    spell = corpus.tokenizer.decode
    tokens = [spell([n]) for n in corpus[number]]
    mask = corpus.loss_mask(number).tolist()
    text = spell(corpus[number])
    loss = "".join(t if m else "\0" for t, m in zip(tokens, mask, strict=True))
    rest = "".join("\0" if m else t for t, m in zip(tokens, mask, strict=True))
    turns = [each.strip() for each in re.split("\0+", loss) if each]
    answers = [m for m in messages if m["role"] == "assistant"]
    if expected and text != expected and text not in [expected + end for end in ENDS]:
        yield "the text differs from transformers'"
    if expected and text != expected and expected.rstrip().endswith(tuple(ENDS)):
        yield "an end was added to one that has its own"
    lost = [w for w in re.findall(r"[YN][a-z]+", json.dumps(messages)) if w not in text]
    if lost and not (lost == ["Ywait"] and "reasoning_cut" in corpus.store.manifest.counts):
        yield f"{lost} were lost"
    if re.search(r"\bN(which|fruit|and|another|be|brief|low|high|say|or)|None", loss):
        yield "another's word has loss"
    if re.search(r"Y(R|a\b|an|pear|apple|brest|cork|wait)", rest):
        yield "the assistant's word has no loss"
    if text.find("Ywait") > text.find("Nlow") > 0:  # Gemma 4 puts them after the tool's answer.
        turns = [turns[0], turns[-1]]
    if len(turns) != len(answers):
        yield f"there are {len(turns)} turns"
    for turn, answer in zip(turns, answers, strict=False):
        # Two families write no end token after some calls.
        if not turn.endswith((*ENDS, "<｜tool▁call▁end｜>", "<|tool_call_end|>")):
            yield f"{turn!r} has no end"
        if HEADER.search(turn) and not own_header:
            yield f"{turn!r} has a header"
        if answer["content"] in ("a", "s") and answer["content"] not in re.sub("<[^>]*>", "", turn):
            yield f"{turn!r} is not the answer"


def outcomes(name, folder):
    """For each case, None if it is right, "refused" or "refused whole", or what is wrong."""
    theirs = tokenizer_for(TEMPLATES[name], folder / "tokenizer")
    header = marks_its_header(theirs)
    tools = [{"type": "function", "function": TIDE}]
    records = [{"messages": m, "tools": tools if "call" in k else None} for k, m in CASES.items()]
    write_jsonl(folder / "in.jsonl", records)
    options = {"chat": True, "on_bad_record": "skip", "engine": "reference", "workers": 1}
    built = tm.preprocess(folder / "in.jsonl", folder / "out", folder / "tokenizer", **options)
    (corpus,) = built.corpora
    numbers = {corpus.origin(n).line: n for n in range(len(corpus))}
    for line, (case, record) in enumerate(zip(CASES, records, strict=True), 1):
        expected = whole_rendering(theirs, record)
        if case == "call text":  # JSON stored as text is parsed, for a template that takes that.
            expected = whole_rendering(theirs, record | {"messages": PARSED}) or expected
        if line in numbers:
            wrong = "; ".join(problems(corpus, numbers[line], record["messages"], expected, header))
            yield case, expected is not None, wrong or None
        else:
            yield case, expected is not None, "refused"


@pytest.mark.parametrize("half", [0, 1])
def test_no_mask_is_wrong_and_few_are_refused(tmp_path, half):
    assert len(TEMPLATES) >= 200
    found = [
        (name, *outcome)
        for name in sorted(TEMPLATES)[half::2]
        for outcome in outcomes(name, tmp_path / name)
    ]
    assert [each for each in found if each[3] not in (None, "refused")] == []
    whole = [verdict for _, _, is_whole, verdict in found if is_whole]
    assert len(whole) > 700 and whole.count("refused") <= 0.02 * len(whole)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "glm4moe",
            ["\n<think></think>\nYa Ypear.<|user|>", "\n<think></think>\nYan Yapple.<|user|>"],
        ),
        ("llama3_1_v2", ["Ya Ypear.<|eot_id|>", "Yan Yapple.<|eot_id|>"]),
        ("phi3", ["Ya Ypear.<|end|>", "Yan Yapple.<|end|>"]),
        ("olmo3_instruct", ["Ya Ypear.<|im_end|>", "Yan Yapple.</s>"]),
    ],
)
def test_loss_ends_with_the_token_that_ends_the_turn(tmp_path, name, expected):
    tokenizer_for(TEMPLATES[name], tmp_path / "tokenizer")
    records = [{"messages": CASES["plain"]}]
    (corpus,) = tm.preprocess(records, tmp_path / "c", tmp_path / "tokenizer", chat=True).corpora
    pairs = zip(corpus[0], corpus.loss_mask(0), strict=True)
    loss = "".join(corpus.tokenizer.decode([n]) if has else "\0" for n, has in pairs)
    assert list(filter(None, loss.split("\0"))) == expected
