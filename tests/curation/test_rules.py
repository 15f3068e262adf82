"""The quality rules, against a plain twin of their measures and against literal cases."""

import random
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import accumulate, pairwise, permutations
from pathlib import Path

import numpy as np
import pytest

from tokenmill.core.errors import ConfigError
from tokenmill.core.utf8 import PADDING, Utf8Texts
from tokenmill.curation.rules import characters, lexicon
from tokenmill.curation.rules.quality import DEFAULTS, RULE_SETS, Quality
from tokenmill.curation.rules.words import cut_words, with_room

REPETITION, GOPHER, C4, FINEWEB = RULE_SETS
EXCEPTIONS = {"".join(words): list(words) for words in lexicon.exceptions()}
STOP_WORDS = {"the", "be", "to", "of", "and", "that", "have", "with"}
POLICIES = "terms of use|privacy policy|cookie policy|uses cookies|use of cookies|use cookies"
SIGNS = "aAbZsSCU019.,-+*^~:;=/<>@#$%&()[]{}'\"’“…—–°|_!?\\é中。，€©²Яя¿•٣😀\u212a\0𠀀"
SPACES = [*" " * 12, *"\n" * 4, "  ", "\n\n", "\r\n", *"\t\r\v\f\x1c\x1f\x85\xa0\u2028\u2029\u3000"]
FRAGMENTS = [
    *("US$", "C$", "http://", "www.", ".com", "km", "m/s", "10.", "192.168.", "8.8.", "1.2.3.4"),
    *(":80", "..", "...", "--", "foo", "Bar", "[1]", "[]", "[edit]", "[citation needed]", "===="),
    *("Lorem Ipsum", "JavaScript", "use coo\u212aies", *POLICIES.split("|"), *sorted(STOP_WORDS)),
]

# The twin.


def has(character, bit):
    return bool(kind_of(character) & bit)


kind_of = cache(characters.kind_of)


@cache
def patterns():
    alphabet = {*map(chr, range(128)), *SIGNS, *"".join([*EXCEPTIONS, *lexicon.units()])}

    def of(bit):
        return f"[{re.escape(''.join(sorted(each for each in alphabet if has(each, bit))))}]"

    c = characters
    letter, units = of(c.ALPHA), "|".join(map(re.escape, lexicon.units()))
    prefix = rf"{of(c.FRONT)}|\.\.+|\+(?![0-9])|(US|C|A)\$"
    suffix = (
        rf"({of(c.BACK)}|……|\.\.+|['’][sS]|(?<=[0-9])({units}|{of(c.CURRENCY)})"
        rf"|((?<={of(c.BEFORE_DOT)})|(?<={of(c.UPPER)}{{2}})|(?<=°[CFKcfk]))\.)\Z"
    )
    infix = (
        rf"(\.\.+|{of(c.SYMBOL)}|(?<=[0-9])[-+*^](?=[0-9-])|(?<={letter}),(?={letter})"
        rf"|(?<={of(c.LOWER | c.QUOTE)})\.(?={of(c.UPPER | c.QUOTE)})"
        rf"|(?<={of(c.ALPHA | c.DIGIT)})(?:-{{1,3}}|——?|[–~:<>=/])(?={letter}))"
    )
    edge = of(c.HOST)
    name = rf"(({edge}({edge}|[-_]){{0,62}})?{edge}\.)+{of(c.LOWER)}{{2,63}}"
    middle = r"(1?[0-9]{1,2}|2[0-4][0-9]|25[0-5])"
    address = (
        r"(?!(10|127|169\.254|192\.168|172\.(1[6-9]|2[0-9]|3[01]))\.)(?!0|22[4-9]|2[3-5][0-9])"
        rf"({middle}\.){{3}}(?!0|255){middle}"
    )
    url = rf"([-+.\w]{{2,}}://|.+@)?({name}|{address})(:\d{{2,5}})?([/?#].*)?"
    return [re.compile(each) for each in (prefix, suffix, infix, url)]


def peeled(chunk, exceptions):
    prefix, suffix, infix, url = patterns()
    if chunk in exceptions or not chunk:
        return exceptions.get(chunk, [])
    front = found[0] if (found := prefix.match(chunk)) else ""
    rest = chunk.removeprefix(front)
    back = found[0] if (found := suffix.search(rest)) else ""
    if front and rest in exceptions:
        return [front, *exceptions[rest]]
    if back and chunk.removesuffix(back) in exceptions:
        return [*exceptions[chunk.removesuffix(back)], back]
    if front or back:
        words = [front, *peeled(rest.removesuffix(back), exceptions), back]
    else:
        words = [chunk] if url.fullmatch(chunk) else infix.split(chunk)
    return [word for word in words if word]


@cache
def chunk_words(chunk):
    words = peeled(chunk, EXCEPTIONS)
    spans = [(a, b) for a in range(len(words)) for b in range(a + 2, len(words) + 1)]
    spans = [(a, b) for a, b in spans if "".join(words[a:b]) in EXCEPTIONS]
    spans = [(a, b) for a, b in spans if peeled("".join(words[a:b]), {}) == words[a:b]]
    seen, chosen = set(), []
    for a, b in sorted(spans, key=lambda span: span[0] - span[1]):
        if seen.isdisjoint(range(a, b)):
            chosen.append((a, b))
        seen.update(range(a, b))
    for a, b in sorted(chosen, reverse=True):
        words = [*words[:a], *EXCEPTIONS["".join(words[a:b])], *words[b:]]
    return words


def plain_words(text):
    return [word for chunk in text.split() for word in chunk_words(chunk)]


def plain_sentences(line):
    count, closed = 1, False
    for part in re.split(r"(\s+)", line):
        for word in [part] if part.isspace() and part != " " else plain_words(part):
            if closed and (word.isspace() or any(has(each, characters.OPENS) for each in word)):
                count, closed = count + 1, False
            closed |= len(word) == 1 and has(word, characters.CLOSES)
    return count


def repeats(parts):
    counts = Counter(parts)
    return len(parts) - len(counts), sum(len(part) * (n - 1) for part, n in counts.items())


def plain_repetition(text):
    words, row = plain_words(text), [len(text)]
    for parts in re.split("\n\n+", text.strip()), re.split("\n+", text):
        row += [len(parts), *repeats(parts)]
    for n in 2, 3, 4:
        grams = Counter(" ".join(words[at : at + n]) for at in range(len(words) - n + 1))
        row.append(sum(len(gram) * count for gram, count in grams.most_common(1)))
    for n in range(5, 11):
        seen, at, length = set(), 0, 0
        while at + n <= len(words):
            gram = "".join(words[at : at + n])
            at, length = (at + n, length + len(gram)) if gram in seen else (at + 1, length)
            seen.add(gram)
        row.append(length)
    return row


def plain_gopher(text):
    words, lines = plain_words(text), [line.strip() for line in text.splitlines()]
    content = [word for word in words if any(has(each, characters.CONTENT) for each in word)]
    return [
        len(words),
        len(content),
        len("".join(content)),
        sum(any(map(str.isalpha, word)) for word in words),
        len(STOP_WORDS.intersection(words)),
        text.count("#"),
        text.count("...") + text.count("…"),
        len(lines),
        sum(line.startswith(("•", "-")) for line in lines),
        sum(line.endswith(("...", "…")) for line in lines),
    ]


def plain_c4(text, settings):
    kept, lorem, curly = [], 0, 0
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        pieces, most = line.split(), settings["c4.max_word_length"]
        if settings["c4.remove_citations"]:
            line = re.sub(r"\[(\d*|edit|citation needed)\]", "", line)
        ends_well = line.endswith(tuple(".?!\"'")) and not line.endswith("...")
        if (
            (most is not None and any(len(piece) > most for piece in pieces))
            or len(pieces) < (settings["c4.min_words_per_line"] or 0)
            or (settings["c4.filter_no_terminal_punct"] and not ends_well)
        ):
            continue
        lorem = lorem or number * ("lorem ipsum" in line.lower())
        if settings["c4.filter_javascript"] and "javascript" in line.lower():
            continue
        curly = curly or number * ("{" in line)
        if not (settings["c4.filter_policy"] and re.search(POLICIES, line.lower())):
            kept.append(line)
    return [lorem, curly, sum(map(plain_sentences, kept))], "\n".join(kept).strip()


def plain_fineweb(text, settings):
    lines = [line for line in text.split("\n") if line.strip()]
    return [
        len(plain_words(text)),
        len(text.replace("\n", "")),
        text.count("\n"),
        len(lines),
        sum(has(line[-1], characters.TERMINAL) for line in lines),
        sum(len(line) <= (settings["fineweb-quality.short_line_length"] or 0) for line in lines),
        repeats(lines)[1],
    ]


def plain_measures(text, sets, settings):
    gopher, letters = plain_gopher(text), [each for each in text if each.isalpha()]
    row = [gopher[1], gopher[4], len(letters), sum(has(x, characters.NON_LATIN) for x in letters)]
    for name in sets:
        if name == C4:
            more, text = plain_c4(text, settings)
        elif name == FINEWEB:
            more = plain_fineweb(text, settings)
        else:
            more = plain_repetition(text) if name == REPETITION else plain_gopher(text)
        row += more
    return row, text


# Ways to call the kernels.


def crowded(texts):
    """With bytes between the texts that would change a measure if a kernel counted them."""
    parts = [part for text in texts for part in (b"\n..$]:// {", text.encode())]
    offsets = np.array([*accumulate(map(len, parts))], np.int64)
    data = np.frombuffer(b"".join(parts) + b"." * PADDING, np.uint8)
    return Utf8Texts(data, offsets[::2], offsets[1::2])


def words_of(*texts):
    utf8 = crowded(texts)
    marked = with_room(utf8)
    cut_words(marked, characters.kinds_for(utf8))
    for text, place in zip(map(str.encode, texts), marked.places, strict=True):
        ends = np.flatnonzero(marked.marks[place : place + len(text)] & characters.END) + 1
        yield [text[start:stop].decode().strip() for start, stop in pairwise([0, *ends])]


def quality_of(name, **settings):
    return Quality([name], DEFAULTS | {f"{name}.{key}": value for key, value in settings.items()})


def measures_of(quality, text):
    return quality.measure(Utf8Texts.of([text]))[0]


def reason_of(quality, text):
    return (None, *quality.reasons)[quality.judge(measures_of(quality, text))[0]]


def random_chunk(rng):
    pools = rng.choices([SIGNS, FRAGMENTS, [*EXCEPTIONS], lexicon.units()], [9, 4, 2, 1], k=6)
    return "".join(map(rng.choice, pools[: rng.randint(1, 6)]))


def random_text(rng):
    few = rng.choice([["a", "b", "ab", "aab", "."], [random_chunk(rng) for _ in range(12)]])
    few = [*few, "It.", "end"]
    stretches = [
        "".join(rng.choice(few) + rng.choice(SPACES) for _ in range(rng.randint(0, 14)))
        for _ in range(rng.randint(1, 8))
    ]
    return "".join(rng.choices(stretches, k=rng.randint(0, 9))) + rng.choice(["", *few])


# Words and measures.


@pytest.mark.parametrize(
    "cut",
    [
        "Do|n't ca|n't|'ve can|not I|’m we|'ll well its gon|na y'|all 5|pm John|'s dogs|'",
        '(|"|Mr.|"|) e.g.|, U.S. USA|. end|. i|d. wait|... so|…… 3.14 1,000 a|,|b one|.|Two',
        "$|5 US$|5 5|€ 5|% 10|km 10kms +5 +|x 5|+ C++ 20|°|C|. #|1 a_b _|a|_ =|=|= ----",
        "well|-|known a|---|b a----b 1|-|2 x-1 2|^|3 and/or this|/|that a|=|b a|©|b 好|。",
        "http://a-b.com/c-d a-b.org me@a-b.org|. a|-|b.c 8.8.8.8/dns 10.0.0.1|/|dns",
        ":) :-))) ok|:) (|foo|): ''|a ¯\\(ツ)/¯ <3",
    ],
)
def test_words_are_cut_as_spacy_cuts_them(cut):
    assert next(words_of(cut.replace("|", ""))) == cut.replace("|", " ").split()


def test_words_equal_the_twins():
    rng = random.Random(0)
    texts = [random_chunk(rng) for _ in range(8000)]
    texts += [before + word + after for word in EXCEPTIONS for before, after in ("  ", "(.", "/,")]
    texts += [sign * count for sign in SIGNS for count in (2, 3, 8, 9)]
    for text, words in zip(texts, words_of(*texts), strict=True):
        assert words == plain_words(text), text


def test_hosts_equal_the_twins():
    rng = random.Random(0)
    numbers = [0, "01", 1, 10, 16, 31, 32, 127, 168, 169, 172, 192, 223, 224, 254, 255, 256, "001"]
    labels = [
        "a",
        "Z",
        "com",
        "a-b",
        "-",
        "a_",
        "é",
        "中",
        "𠀀𠀀",
        "",
        *("x" * n for n in (63, 64, 65)),
    ]
    texts = [
        rng.choice(["", "", "ftp://", "f://", "me@", "a@b@", "@"])
        + ".".join(map(str, rng.choices(pool, k=4 if pool is numbers else rng.randint(2, 3))))
        + rng.choice(["", "", ":8", ":80", ":123456"])
        + rng.choice(["/a-b", "?a=b", "-b"])
        for pool in [numbers, labels] * 3000
    ]
    cut = list(words_of(*texts))
    assert cut == [plain_words(text) for text in texts]
    assert 300 < sum(len(words) == 1 for words in cut) < 3000


@pytest.mark.parametrize("seed", range(24))
def test_measures_and_cleaned_texts_equal_the_twins(seed):
    rng, sets = random.Random(seed), [*permutations(RULE_SETS)][seed]
    sets = sets if seed % 3 else sets[: rng.randint(1, 3)]
    settings = DEFAULTS | {
        "c4.max_word_length": rng.choice([None, 7, 20, 1000]),
        "c4.min_words_per_line": rng.choice([None, 1, 3]),
        "c4.remove_citations": rng.random() < 0.8,
        "c4.filter_no_terminal_punct": rng.random() < 0.2,
        "c4.filter_javascript": rng.random() < 0.7,
        "c4.filter_policy": rng.random() < 0.7,
        "fineweb-quality.short_line_length": rng.choice([None, 5, 30]),
    }
    texts, quality = [random_text(rng) for _ in range(80)], Quality(sets, settings)
    measures, cleaned = quality.measure(crowded(texts))
    assert measures.dtype == np.int32 and measures.shape == (80, len(quality.columns))
    for text, row, clean in zip(texts, measures.tolist(), cleaned, strict=True):
        assert (row, clean) == plain_measures(text, sets, settings), text
    assert list(quality.clean(crowded(texts))) == list(cleaned)


@pytest.mark.parametrize("filler", ["x", "x ", " ", "é", "1.", ". "])
def test_nothing_is_lost_at_the_edge_of_a_block(filler):
    """The kernels look at 64 bytes at a time."""
    things = ["…", "...", ".......", "\u2028", "\r\n", "\u3000", "[1]", "{", " dont ", "a-b", "#"]
    things += ["Lorem Ipsum", "JavaScript", "terms of use", "privacy policy", "use cookies"]
    texts = [
        (filler * size).encode()[:size].decode(errors="ignore") + thing + end
        for size in (*range(50, 67), *range(114, 131))
        for thing in things
        for end in ("", "b c d.")
    ]
    measures, cleaned = Quality(RULE_SETS, DEFAULTS).measure(crowded(texts))
    for text, row, clean in zip(texts, measures.tolist(), cleaned, strict=True):
        assert (row, clean) == plain_measures(text, RULE_SETS, DEFAULTS), text


@pytest.mark.parametrize("vocabulary", [2, 12, 3000])
def test_long_texts_equal_the_twins(vocabulary):
    rng = random.Random(vocabulary)
    words = ["".join(rng.choices("ab", k=rng.randint(1, 24))) for _ in range(vocabulary)]
    text = "".join(rng.choice(words) + rng.choice("   \n") for _ in range(30_000))
    expected = plain_measures(text, RULE_SETS, DEFAULTS)[0]
    assert measures_of(Quality(RULE_SETS, DEFAULTS), text)[0].tolist() == expected


def test_characters_have_pythons_classes():
    text = "".join(chr(point) for point in range(0x3100))
    quality = quality_of(GOPHER)
    row = dict(zip(quality.columns, measures_of(quality, text)[0], strict=True))
    assert row["language.letters"] == sum(map(str.isalpha, text))
    assert row["gopher-quality.lines"] == len(text.splitlines())
    assert "".join(next(words_of(text))) == "".join(text.split())
    assert [has(each, characters.CONTENT) for each in "１’。a‘•"] == [False] * 3 + [True] * 3
    assert sum(has(chr(point), characters.TERMINAL) for point in range(0x1E000)) == 159


@pytest.mark.parametrize(
    "unit",
    [*"a=.\n [(@-'1…中😀", "a.", "a@", "a-", "[1", ":)", "a b c\n", "x\n\n", "a.b@", "+1", "1km"],
)
def test_two_megabytes_of_one_thing_are_measured(unit):
    """The test's time limit catches a quadratic method."""
    text = unit * (2_000_000 // len(unit.encode()))
    quality = Quality(RULE_SETS, DEFAULTS | {"c4.max_word_length": None})
    measures = measures_of(quality, text)
    assert measures[0, quality.columns.index("gopher-repetition.length")] == len(text)
    assert quality.judge(measures)[0]


def test_threads_get_the_same_measures():
    rng = random.Random(0)
    unseen = [chr(point) for point in range(0x5000, 0x5000 + 16)]
    batches = [crowded([random_text(rng) + new for _ in range(50)]) for new in unseen]
    quality = Quality(RULE_SETS, DEFAULTS)
    with ThreadPoolExecutor(4) as pool:
        together = [measures.tolist() for measures, _ in pool.map(quality.measure, batches)]
    assert together == [quality.measure(batch)[0].tolist() for batch in batches]


@pytest.mark.parametrize("sets", [(), RULE_SETS])
@pytest.mark.parametrize("count", [0, 1])
def test_there_may_be_no_rules_or_no_texts(sets, count):
    quality = Quality(sets, DEFAULTS)
    measures, cleaned = quality.measure(Utf8Texts.of([""] * count))
    assert measures.shape == (count, len(quality.columns)) and list(cleaned) == [""] * count
    assert quality.judge(measures).tolist() == [int(bool(sets))] * count
    assert quality.foreign(measures).tolist() == [False] * count


def test_only_c4_changes_texts():
    texts, quality = Utf8Texts.of([" a [1] "]), Quality([REPETITION, GOPHER, FINEWEB], DEFAULTS)
    assert quality.measure(texts)[1] is texts and quality.clean(texts) is texts


def test_compiled_rules_run_without_numba():
    program = (
        "import sys; from tokenmill.curation.rules.quality import *;"
        "Quality(RULE_SETS, DEFAULTS).measure(Utf8Texts.of(['a'])); print('numba' in sys.modules)"
    )
    measures_of(Quality(RULE_SETS, DEFAULTS), "a")
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


# Verdicts.


def filler(count, start=0):
    """Different words of five letters."""
    letters = str.maketrans("0123456789", "bcdfghjkpq")
    return " ".join(f"a{number:04}".translate(letters) for number in range(start, start + count))


def lines(count, form="{}", words=8, start=0):
    return "".join(form.format(filler(words, start + n * words)) + "\n" for n in range(count))


def repeating(n, times, others):
    """An n-gram so many times, with other words between."""
    return " ".join(f"{filler(n)} {filler(others, 100 * (1 + k))}" for k in range(times))


GOOD = "the and "
CASES = [  # The set, the reason, a text that has it, and a like text that passes.
    (REPETITION, "empty", "", " "),
    (REPETITION, "dup_para_frac", lines(5, "{}\n") + "x\n\n" * 4, lines(6, "{}\n") + "x\n\n" * 4),
    (REPETITION, "dup_para_char_frac", *(lines(n, "{}\n") + lines(1) for n in (3, 19))),
    (REPETITION, "dup_line_frac", *((lines(n) + "x\n" * 4).strip() for n in (5, 6))),
    (REPETITION, "dup_line_char_frac", lines(3) + lines(1), lines(19) + lines(1)),
    (REPETITION, "top_2_gram", repeating(2, 9, 7), repeating(2, 9, 8)),
    (REPETITION, "top_3_gram", repeating(3, 9, 12), repeating(3, 9, 13)),
    (REPETITION, "top_4_gram", repeating(4, 9, 19), repeating(4, 9, 20)),
    *(
        (REPETITION, f"duplicated_{n}_n_grams", repeating(n, 9, most), repeating(n, 9, most + 1))
        for n, most in [(6, 25), (7, 32), (8, 41), (9, 51), (10, 64)]
    ),
    (
        REPETITION,
        "duplicated_5_n_grams",
        *(
            " ".join(f"{filler(5, 5 * (k // 2))} {filler(n, 100 + 20 * k)}" for k in range(12))
            for n in (8, 9)
        ),
    ),
    (GOPHER, "gopher_short_doc", GOOD + filler(47) + "!", GOOD + filler(48)),
    (GOPHER, "gopher_long_doc", GOOD * 50_000 + "one", GOOD * 50_000),
    (GOPHER, "gopher_below_avg_threshold", GOOD * 25 + "on", GOOD * 25),
    (GOPHER, "gopher_above_avg_threshold", *(GOOD * 25 + "x" * n for n in (361, 360))),
    (GOPHER, "gopher_too_many_hashes", GOOD * 27 + "# " * 7, GOOD * 27 + "# " * 6),
    (GOPHER, "gopher_too_many_ellipsis", *("... … " * 3 + x + GOOD * 27 for x in ("… ", ""))),
    (GOPHER, "gopher_too_many_bullets", *(GOOD + "\n" + lines(n, " • {}") for n in (10, 9))),
    (GOPHER, "gopher_too_many_end_ellipsis", *(GOOD + lines(n) + lines(3, "{}… ") for n in (6, 7))),
    (GOPHER, "gopher_below_alpha_threshold", GOOD * 20 + "123 " * 11, GOOD * 20 + "123 " * 10),
    (GOPHER, "gopher_enough_stop_words", "the the And " + filler(50), GOOD + filler(50)),
    (C4, "lorem_ipsum", lines(5) + "So LOREM ipsum {", lines(5) + "lorem ipsum"),
    (C4, "lorem_ipsum", lines(5) + "javascript lorem ipsum", lines(5) + "javascript { x"),
    (C4, "curly_bracket", lines(5) + "a { b\nSo lorem ipsum", lines(5) + "a } b\n{"),
    (C4, "curly_bracket", lines(5) + "{ privacy policy", lines(5) + "a privacy policy"),
    (C4, "too_few_sentences", lines(4), lines(5)),
    (C4, "too_few_sentences", "Go. Now! Mr. X? (No.)", "Go. Now! Mx. X? (No.)"),
    (FINEWEB, "empty", " \n\t", lines(1, "{}.")),
    (FINEWEB, "line_punct_ratio", *(lines(3, "{}。") + lines(n, '{}."') for n in (23, 22))),
    (
        FINEWEB,
        "short_line_ratio",
        *(lines(n, "{}.", 5) + lines(100 - n, "{}!!", 5) for n in (68, 67)),
    ),
    (FINEWEB, "char_dup_ratio", *(lines(n, "{}.") + lines(1, "{}.") for n in (98, 99))),
    (FINEWEB, "list_ratio", filler(9) + "." + "\n" * 4, filler(9) + "." + "\n" * 3),
]


@pytest.mark.parametrize(("name", "reason", "bad", "good"), CASES, ids=lambda value: value[:28])
def test_a_reason_begins_just_beyond_its_threshold(name, reason, bad, good):
    quality = quality_of(name)
    assert (reason_of(quality, bad), reason_of(quality, good)) == (reason, None)
    if reason != "empty":
        (key,) = re.findall(rf"{name}\.\w+", quality.explain(measures_of(quality, bad)[0]))
        relaxed = Quality([name], DEFAULTS | {key: False if DEFAULTS[key] is True else None})
        assert relaxed.scan_settings == quality.scan_settings
        assert reason_of(relaxed, bad) != reason


def test_every_reason_has_a_case_and_every_key_is_in_the_manual():
    reasons = Quality(RULE_SETS, DEFAULTS).reasons
    assert sorted(reasons) == sorted({reason for _, reason, _, _ in CASES})
    page = (Path(__file__).parents[2] / "docs" / "reference" / "curation-rules.md").read_text()
    names = [*reasons, *(key.partition(".")[2] for key in DEFAULTS)]
    assert [name for name in names if f"`{name}`" not in page] == []


@pytest.mark.parametrize(
    ("line", "cleaned", "settings"),
    [
        ("a b " + "é" * 1001, None, {"max_word_length": 1001}),
        ("two words", None, {"min_words_per_line": 2}),
        (" a[1][٣] b[] [edit]c[citation needed] [x]\t", "a b c [x]", {"remove_citations": False}),
        ("[1] two words", " two words", {"remove_citations": False}),
        ("Enable Java[1]Script now", None, {"remove_citations": False}),
        ("Enable JAVASCRIPT now", None, {"filter_javascript": False}),
        *((f"Our {x.title()}.", None, {"filter_policy": False}) for x in POLICIES.split("|")),
    ],
    ids=lambda value: str(value)[:28],
)
def test_each_line_rule_of_c4_can_be_changed(line, cleaned, settings):
    texts = Utf8Texts.of([f"a b c\r\n{line}\u2028d e f\n"])
    assert quality_of(C4).clean(texts)[0] == "\n".join(filter(None, ["a b c", cleaned, "d e f"]))
    assert quality_of(C4, **settings).clean(texts)[0] == f"a b c\n{line.strip()}\nd e f"
    assert quality_of(C4, **settings).scan_settings != quality_of(C4).scan_settings


def test_c4_can_ask_for_terminal_marks():
    texts = Utf8Texts.of(['a b c\na b c...\na b c.[1]\na b c。\na b "c"'])
    assert quality_of(C4, filter_no_terminal_punct=True).clean(texts)[0] == 'a b c.\na b "c"'


def test_a_later_ban_counts_when_the_earlier_is_off():
    text = lines(5) + "a { b\nSo lorem ipsum"
    assert reason_of(quality_of(C4, filter_curly_bracket=False), text) == "lorem_ipsum"


def test_texts_without_any_terminal_mark_can_be_spared():
    quality = quality_of(FINEWEB, line_punct_exclude_zero=True)
    assert reason_of(quality, lines(9)) is None
    assert reason_of(quality, lines(9) + lines(1, "{}.")) == "line_punct_ratio"


def test_the_order_of_the_sets_decides_the_reason_and_the_text():
    text = "Menu\n" * 30 + lines(5, "{}.")
    assert reason_of(Quality([FINEWEB, C4], DEFAULTS), text) == "short_line_ratio"
    assert reason_of(Quality([C4, FINEWEB], DEFAULTS), text) is None


def test_a_ratio_of_nothing_passes_without_a_warning(recwarn):
    assert reason_of(quality_of(GOPHER, min_doc_words=None, min_stop_words=None), "") is None
    assert not recwarn


def test_an_explanation_has_the_value_the_threshold_and_the_key():
    def explained(quality, text):
        return quality.explain(measures_of(quality, text)[0])

    assert explained(quality_of(GOPHER), "a b") == (
        "The number of words is 2, below the limit of 50 (gopher-quality.min_doc_words)."
    )
    assert explained(quality_of(GOPHER), GOOD * 5000 + "on") == (
        "The mean length of a word is 2.9999, below the limit of 3.0 "
        "(gopher-quality.min_avg_word_length)."
    )
    assert explained(quality_of(C4), "\na { b") == (
        'Line 2 of the text holds "{", which c4.filter_curly_bracket forbids.'
    )


def test_other_languages_are_noticed_before_cleaning():
    texts = [
        "这是中文。 ok",
        "Это русский текст",
        filler(50),
        filler(49),
        GOOD + filler(50),
        "été à",
    ]
    quality = quality_of(C4)
    measures = quality.measure(Utf8Texts.of(texts))[0]
    assert quality.foreign(measures).tolist() == [True, True, True, False, False, False]


@pytest.mark.parametrize(
    ("sets", "settings", "message"),
    [
        (["c5"], {}, "no rule set 'c5'"),
        ([C4, C4], {}, "named twice"),
        ([C4], {"c4.max_word_length": -1}, "c4.max_word_length is -1.*none to switch it off"),
        ([FINEWEB], {"fineweb-quality.new_line_ratio": float("nan")}, "finite number"),
        ([FINEWEB], {"fineweb-quality.short_line_thr": 67}, "is 67, but it is a share"),
        ([GOPHER], {"gopher-quality.min_stop_words": 9}, "only 8 stop words"),
        ([GOPHER], {"gopher-quality.max_doc_words": 49}, "no document would stay"),
    ],
)
def test_senseless_settings_are_refused(sets, settings, message):
    with pytest.raises(ConfigError, match=message):
        Quality(sets, DEFAULTS | settings)
