"""Jobs of `tokenmill preprocess` and `tokenmill merge`."""

import random
from pathlib import Path

from jobs import Job, digests, file_sizes, require_equal, write_records
from processes import Command, Fault

import tokenmill as tm

KINDS = ["overwrite", "append", "new", "merge", "append to shards", "overwrite", "merge in place"]
# With these, 2 MB pass as many blocks and journal entries as a gigabyte does without them.
_SMALL_STEPS = (
    ("tokenmill.readers.records.BLOCK_BYTES", 32 << 10),
    ("tokenmill.jobs.journal._INTERVAL_SECONDS", 0),
)


class Build(Job):
    commits = r"^(rename|remove|rmdir) .*/out/web_\w+_document(?!.*lock$)"

    def __init__(self, folder: Path, number: int, draw: random.Random, tokenizer: Path) -> None:
        super().__init__(folder)
        self.kind = KINDS[number % len(KINDS)]
        merging, large = "merge" in self.kind, number % 3 == 2
        size = 60 << 20 if large else 2 << 20
        keys = ["text"] if merging else draw.choice([["text"], ["text", "title"]])
        self.names = [f"web_{key}_document" for key in keys]
        options = {"json_keys": keys, "append_eod": True, "on_bad_record": "skip"}

        def shard_tokens() -> int:
            return size // draw.randint(8, 20)

        def make(prefix: Path, size_bytes: int, sharded: bool) -> str:
            source = write_records(folder / f"{prefix.name}.jsonl", draw, size_bytes)
            shards = shard_tokens() if sharded else None
            built = tm.preprocess(source, prefix, tokenizer, shard_tokens=shards, **options)
            return built.corpora[0].path

        if self.kind != "new":
            either = self.kind != "append" and draw.random() < 0.5
            make(self.start / "web", size // 3, self.kind == "append to shards" or either)
        if merging:
            output = self.out / self.names[0]
            sources = [make(folder / name, size // 2, draw.random() < 0.5) for name in "ab"]
            sources += [output] * (self.kind == "merge in place")
            arguments = ["merge", *sources, "--output-prefix", output]
        else:
            ends = draw.choices([".jsonl", ".jsonl.gz"], k=draw.randint(1, 3))
            paths = [folder / f"input-{n}{end}" for n, end in enumerate(ends)]
            inputs = [write_records(path, draw, size // len(paths), bad=True) for path in paths]
            arguments = ["preprocess", "--input", *inputs, "--output-prefix", self.out / "web"]
            arguments += ["--tokenizer", tokenizer, "--json-keys", *keys, "--append-eod"]
            arguments += ["--on-bad-record", "skip", "--workers", draw.randint(1, 3)]
        if draw.random() < 0.5:
            arguments += ["--shard-tokens", shard_tokens()]
        if self.kind != "new":
            arguments.append("--append-to-corpus" if "append" in self.kind else "--overwrite")
        constants = () if large or merging else _SMALL_STEPS
        self.command = Command(list(map(str, arguments)), self.disk, constants=constants)
        self.old = digests(self.start)

    def run_unbroken(self) -> None:
        super().run_unbroken()
        for name in self.names:
            tm.Corpus(self.out / name).verify()
        kept = sum(file_sizes(self.start)) if self.kind == "append to shards" else 0
        self._staged_bytes = sum(self.sizes) - kept

    def result(self) -> dict:
        return digests(self.out)

    def progress(self) -> float:
        stages = self.out.glob("*.partial")
        return sum(sum(file_sizes(stage)) for stage in stages) / self._staged_bytes

    def place(self, operations: list[str], exact: bool) -> str:
        if self._swapping():
            return "during a swap"
        in_fsync = exact and operations[-1].startswith("fsync")
        writing = operations and operations[-1].endswith(".journal.partial")
        return "during a save" if in_fsync or writing else "elsewhere"

    def _swapping(self) -> bool:
        return any(b'"staged"' in path.read_bytes() for path in self.out.glob("*.partial/journal"))

    def check_remains(self) -> None:
        found = digests(self.out)
        for name in self.names:
            old, new = (_files_of(name, files) for files in (self.old, self.wanted))
            is_old, is_new = (bool(x) and x.items() <= found.items() for x in (old, new))
            if not (is_old or is_new):
                if _opens(self.out / name):
                    raise Fault(f"{name} opens, and is neither the old corpus nor the new")
                if not self._swapping() or self.kind == "append to shards":
                    require_equal({key: found.get(key) for key in old}, old, "the old corpus")
        for index in (path.name for path in self.out.glob("*.idx")):  # Megatron reads no more.
            pair = (index, index.removesuffix("idx") + "bin")
            if not any(
                all(found.get(x) == f.get(x) for x in pair) for f in (self.old, self.wanted)
            ):
                raise Fault(f"{index} and its .bin are neither the old pair nor the new")


def _files_of(corpus: str, files: dict[str, str]) -> dict[str, str]:
    return {name: digest for name, digest in files.items() if name.startswith(corpus)}


def _opens(path: Path) -> bool:
    try:
        tm.Corpus(path)
    except tm.TokenmillError:
        return False
    return True
