"""Puts NLTK's English Punkt model where the tests look for it: python tests/punkt_data.py [PICKLE]

It takes conda-forge's `nltk_data` (500 MB, through micromamba), which has the older pickled form,
and writes today's tables. Where NLTK's own downloader works, `punkt_tab` from it serves as well.
"""

import collections
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from pickle import Unpickler

NLTK_DATA = Path.home() / ".cache" / "tokenmill-tests" / "nltk_data"
ENGLISH = NLTK_DATA / "tokenizers" / "punkt_tab" / "english"


class Attributes:
    """Stands in for NLTK's classes."""

    def __setstate__(self, state):
        self.state = state


def write_tables(folder, abbreviations=(), starters=(), collocations=(), contexts=None):
    tables = {
        "abbrev_types.txt": abbreviations,
        "sent_starters.txt": starters,
        "collocations.tab": map("\t".join, collocations),
        "ortho_context.tab": (f"{word}\t{flags}" for word, flags in (contexts or {}).items()),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, lines in tables.items():
        (folder / name).write_text("\n".join(sorted(lines)), encoding="utf-8")


def convert(pickle):
    classes = ("SentenceTokenizer", "LanguageVars", "Token", "Parameters")
    allowed = {f"nltk.tokenize.punkt.Punkt{name}": Attributes for name in classes}
    allowed |= {"builtins.set": set, "builtins.int": int}
    allowed["collections.defaultdict"] = collections.defaultdict

    class PunktUnpickler(Unpickler):
        def find_class(self, module, name):
            return allowed[f"{module}.{name}"]

    with pickle.open("rb") as file:
        model = PunktUnpickler(file).load().state["_params"].state
    partial = ENGLISH.with_name("partial")
    names = ("abbrev_types", "sent_starters", "collocations", "ortho_context")
    write_tables(partial, *(model[name] for name in names))
    partial.rename(ENGLISH)


def main():
    if ENGLISH.exists():
        return
    if sys.argv[1:]:
        return convert(Path(sys.argv[1]))
    if not shutil.which("micromamba"):
        sys.exit("Install micromamba, or run: python -m nltk.downloader punkt_tab")
    with tempfile.TemporaryDirectory() as folder:
        command = ["micromamba", "create", "--quiet", "--yes", "--no-deps", "-c", "conda-forge"]
        subprocess.run([*command, "-r", folder, "-p", f"{folder}/data", "nltk_data"], check=True)
        convert(Path(folder, "data/lib/nltk_data/tokenizers/punkt/PY3/english.pickle"))


if __name__ == "__main__":
    main()
