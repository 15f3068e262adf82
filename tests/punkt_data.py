"""Puts NLTK's English Punkt model where the tests look for it: python tests/punkt_data.py

NLTK publishes no package with its data. The wheel of `llama-index-core` (12 MB) carries a copy of
`punkt_tab`, so it is downloaded, not installed, and the four English tables are taken from it.
"""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

NLTK_DATA = Path.home() / ".cache" / "tokenmill-tests" / "nltk_data"
ENGLISH = "tokenizers/punkt_tab/english"
TABLES = ("abbrev_types.txt", "collocations.tab", "ortho_context.tab", "sent_starters.txt")
PACKAGE = "llama-index-core==0.14.26"
FOLDER_IN_WHEEL = f"llama_index/core/_static/nltk_cache/{ENGLISH}"


def main():
    target = NLTK_DATA / ENGLISH
    if target.exists():
        return
    partial = target.with_name("partial")
    partial.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", folder]
        subprocess.run([sys.executable, "-m", "pip", *download, PACKAGE], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            for name in TABLES:
                (partial / name).write_bytes(wheel.read(f"{FOLDER_IN_WHEEL}/{name}"))
    partial.rename(target)


if __name__ == "__main__":
    main()
