"""Compares the engines with the reference on every code point, in several contexts.

Usage: python benchmarks/sweep.py [--assigned] [TOKENIZER...]

A TOKENIZER is a name in tests/tokenizer_zoo.py (default: all), a hub name or a path. --assigned
leaves out planes 4 to 13, which are empty, and the private planes. Run it after raising the
version of `tokenizers` or `sentencepiece`.
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import tokenizer_zoo as zoo

STEP = 0x4000


def main() -> int:
    names = [name for name in sys.argv[1:] if name != "--assigned"]
    starts = range(0, 0x110000, STEP)
    if "--assigned" in sys.argv:
        starts = [start for start in starts if start < 0x40000 or start == 0xE0000]
    failed = False
    for name in names or zoo.NAMES:
        wrong = []
        for start in starts:
            texts = zoo.in_contexts(range(start, start + STEP))
            wrong += [f"{ord(text[0]):X}" for text in zoo.differing(name, texts)]
        print(f"{name} ({zoo.engine(name).name}): {len(wrong)} differ", *wrong[:40], flush=True)
        failed |= bool(wrong)
    return failed


if __name__ == "__main__":
    sys.exit(main())
