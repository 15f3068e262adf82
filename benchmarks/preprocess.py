"""`tokenmill preprocess` beside a peer: whole processes, start-up included, with equal ids.

Without options it runs every row of ROWS. With --corpus, --tokenizer or --peer it runs that one
row. Output goes to the temporary folder, so TMPDIR chooses the disk.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path

import xxhash
from corpora import CORPORA, corpus_file
from measure import alternate
from peers import PEERS

import tokenmill as tm
from tokenmill.corpus.index import dtype_for
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer

GPT2 = "openai-community/gpt2"
BERT, T5 = "google-bert/bert-base-uncased", "google-t5/t5-small"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
OLMO2 = "allenai/OLMo-2-0425-1B-Instruct"
T5_MODEL = f"{T5}/spiece.model"
GLM = os.environ.get("BENCH_GLM_MODEL", "cog-pretrain.model")  # From GLM's repository.
SPLITS = ("falcon", "deepseek-v3")  # Those steps of tests/tokenizer_zoo.py, on OLMo 2's merges.
IDS_FILE = "out_text_document.bin"


@dataclass(frozen=True)
class Row:
    corpus: str = "prose"  # A name in corpora.py, or a file.
    tokenizer: str = GPT2
    peer: str = "gigatoken"  # A name in peers.py, or "none".


ROWS = [
    Row("code500", GPT2, "gigatoken"),
    Row("code", GPT2, "none"),  # Shows that memory is level. The peer's grows with the file.
    *(Row(text, GPT2, "gigatoken") for text in ("prose", "prose-gzip", "prose-parquet", "zh100")),
    Row("prose", GPT2, "datatrove"),
    *(Row("prose", name, "reference") for name in (BERT, SMOLLM2, T5, OLMO2, *SPLITS)),
    *(Row("zh100", name, "reference") for name in (BERT, OLMO2)),
    *(Row(text, GLM, "sentencepiece") for text in ("prose", "zh100")),
    Row("prose", T5_MODEL, "sentencepiece"),
    Row("chats", SMOLLM2, "chat"),
]


@dataclass
class Contender:
    command: Callable[[Path], list[object]]  # Writes one out_*.bin in the folder that it is given.
    peak_bytes: int = 0  # Resident, mapped pages included; the largest of all runs.
    digests: set[str] = field(default_factory=set)  # Of each run's ids.

    def seconds(self) -> float:
        with tempfile.TemporaryDirectory() as folder:
            seconds, peak_bytes = run_process(list(map(str, self.command(Path(folder)))))
            self.peak_bytes = max(self.peak_bytes, peak_bytes)
            (written,) = Path(folder).glob("out_*.bin")
            self.digests.add(file_digest(written))
        return seconds


def run_process(command: list[str]) -> tuple[float, int]:
    """Wall seconds and peak resident bytes.

    A child's peak is never below this process's, which must therefore stay small: no torch here.
    """
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=log, stderr=log) as process:
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
        if code := os.waitstatus_to_exitcode(status):
            log.seek(0)
            sys.exit(f"{log.read()}\nExit code {code} from: {shlex.join(command)}")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def file_digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def load_tokenizer(name: str) -> tm.Tokenizer:
    if name == T5_MODEL:
        from huggingface_hub import hf_hub_download

        return tm.load_tokenizer(hf_hub_download(T5, "spiece.model"))
    if name not in SPLITS:
        return tm.load_tokenizer(name)
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import tokenizer_zoo

    steps = json.loads(tokenizer_zoo.SPLITS[name].__getstate__())
    spec = json.loads(tm.load_tokenizer(OLMO2).content) | {"pre_tokenizer": steps}
    return HuggingFaceTokenizer(json.dumps(spec).encode(), {}, name)


def contenders_of(row: Row, source: Path, tokenizer_folder: Path) -> dict[str, Contender]:
    """Both read the same copy of the tokenizer, so that neither waits for the hub."""
    tokenizer = load_tokenizer(row.tokenizer)
    tokenizer.save(tokenizer_folder)
    file, dtype = tokenizer_folder / next(iter(tokenizer.files())), dtype_for(tokenizer.vocab_size)
    ours = [sys.executable, "-m", "tokenmill", "preprocess", "--input", source, "--tokenizer", file]
    ours += ["--chat", "--json-keys", "messages"] if row.peer == "chat" else []
    peer = [sys.executable, Path(__file__).with_name("peers.py"), row.peer, source, file]
    contenders = {"tokenmill": Contender(lambda out: [*ours, "--output-prefix", out / "out"])}
    if row.peer != "none":
        contenders[row.peer] = Contender(lambda out: [*peer, out / IDS_FILE, dtype])
    return contenders


def run(row: Row, rounds: int) -> None:
    if row.tokenizer == GLM and not Path(GLM).exists():
        print(f"Skipped: {GLM} is not here. Name it in BENCH_GLM_MODEL.")
        return
    source = corpus_file(row.corpus) if row.corpus in CORPORA else Path(row.corpus)
    megabytes = source.stat().st_size / 1e6
    print(f"{source.name} ({megabytes:,.0f} MB), {row.tokenizer}, median of {rounds}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        contenders = contenders_of(row, source, Path(folder))
        timers = {name: contender.seconds for name, contender in contenders.items()}
        timers["tokenmill"]()  # Fills the page cache, and numba's.
        seconds = alternate(timers, rounds)
    digests = {name: contender.digests for name, contender in contenders.items()}
    if len(set().union(*digests.values())) != 1:
        sys.exit(f"The ids differ, so the times mean nothing. Their digests: {digests}")
    for name, value in seconds.items():
        ratio = value / seconds["tokenmill"]
        print(
            f"  {name:<11}{value:7.2f} s{megabytes / value:8.1f} MB/s"
            f"{contenders[name].peak_bytes / 1e6:8,.0f} MB peak"
            + ("" if name == "tokenmill" else f"   tokenmill: {ratio:.2f}x, equal ids"),
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", help=f"{', '.join(CORPORA)} or a file (default: {Row.corpus})")
    parser.add_argument("--tokenizer", help=f"a hub name or a path (default: {Row.tokenizer})")
    parser.add_argument("--peer", choices=[*PEERS, "none"], help=f"(default: {Row.peer})")
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each (default: 5)")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if args.corpus and args.corpus not in CORPORA and not Path(args.corpus).is_file():
        parser.error(f"{args.corpus} is neither a file nor one of {', '.join(CORPORA)}")
    chosen = {key.name: value for key in fields(Row) if (value := getattr(args, key.name))}
    for row in [Row(**chosen)] if chosen else ROWS:
        run(row, args.rounds)


if __name__ == "__main__":
    main()
