"""Made-up English that passes the quality rules, and copies of it with a known similarity."""

import random

STOP_WORDS = ["the", "of", "and", "to", "with", "that"]


def words(count, seed):
    draw = random.Random(seed)

    def word():
        return "".join(
            draw.choices("bdfgklmnprst", k=1)[0] + draw.choice("aeiou") for _ in range(3)
        )

    return [draw.choice(STOP_WORDS) if number % 4 == 0 else word() for number in range(count)]


def prose(seed, sentences=8):
    some = words(12 * sentences, seed)
    return "\n".join(" ".join(some[at : at + 12]) + "." for at in range(0, len(some), 12))


def similarity(first, second):
    one, other = (
        set(zip(*(text.split()[n:] for n in range(5)), strict=False)) for text in (first, second)
    )
    return len(one & other) / len(one | other)


def altered(text, share, seed):
    """With that share of its words, at the end, replaced."""
    kept = text.split()
    count = round(share * len(kept))
    return " ".join([*kept[: len(kept) - count], *words(count, f"other {seed}")])


def verdicts(curation):
    return {drop.line: (drop.reason, drop.twin and drop.twin.line) for drop in curation.dropped()}
