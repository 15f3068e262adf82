"""Kills real builds and training runs at random moments, and fills the disk under them.

After each blow, whatever opens must be whole. The same command must then end with the files of an
unbroken run: every byte of a corpus and of each checkpoint, and every loss, once and bit for bit.

The seed fixes the jobs and the draws. Where a kill from outside lands also depends on the machine.
The full disk is a tmpfs in a private mount namespace. Where `unshare` cannot make one, a limit on
the size of files stands in for it, and the report says so.
"""

import argparse
import os
import random
import re
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import disks
import processes
from builds import Build
from jobs import Job, file_sizes, succeed, write_records
from processes import Ambush, Ended, Fault, Strike
from trainings import MirroredTraining, Training

import tokenmill as tm

KILLS_PER_JOB = 5
FULL_DISKS_PER_JOB = 3
_TRIES_PER_BLOW = 20  # A blow that comes after the command's end does not count.


class Soak:
    """Deals blows to one job, and counts those that land."""

    def __init__(self, job: Job, draw: random.Random, counts: Counter) -> None:
        self.job, self.draw, self.counts = job, draw, counts
        self.history: list[str] = []  # Since the job last started from nothing.

    def kill(self, times: int) -> None:
        job = self.job
        self._start_over()
        for _ in range(times * _TRIES_PER_BLOW):
            blow = self._ambush() if self.draw.random() < 0.45 else self._strike("kill")
            ended = processes.run(job.command, blow)
            if not ended.killed:
                self._finish(ended)
                continue
            operations, exact = ended.operations[blow.rank], isinstance(blow, Strike)
            when = "before" if exact else f"at {job.progress():.0%}, some time after"
            self.history.append(f"killed rank {blow.rank} {when}: {''.join(operations[-1:])}")
            self.counts["kills"] += 1
            self.counts[job.place(operations, exact)] += 1
            self._check_after(ended)
            if (times := times - 1) == 0:
                return self._finish(succeed(job.command))
        raise Fault("too few kills hit a live process")

    def fill_disk(self, times: int, mounted: bool) -> None:
        job = self.job
        room = 2 * (sum(job.sizes) + sum(file_sizes(job.start))) + (4 << 20)
        with disks.small_disk(job.disk, room) if mounted else nullcontext():
            self._start_over()
            for _ in range(times * _TRIES_PER_BLOW):
                ended = self._on_full_disk() if mounted else self._under_file_limit()
                if not any(ended.codes):
                    self._finish(ended)
                    continue
                self.counts["full disks"] += 1
                self._check_after(ended)
                cause = "the disk is full" if mounted else "the file size limit is reached"
                if not re.search(f"error: .*{job.disk}.*{cause}", "".join(ended.outputs)):
                    raise Fault(f"no message names the place and the cause: {ended}")
                if (times := times - 1) == 0:
                    return self._finish(succeed(job.command))
        raise Fault("too few full disks stopped the command")

    def _on_full_disk(self) -> Ended:
        job, strike = self.job, None
        if self.draw.random() < 0.5:
            left = max(1 - job.progress(), 0.2) * sum(job.sizes)
            disks.fill(job.disk, free_bytes=(free := int(self.draw.random() * left)))
            self.history.append(f"left {free:,} bytes free")
        else:
            strike = self._strike(self.draw.choice(["fill", "fill inodes"]))
        ended = processes.run(job.command, strike)
        if strike:
            last = "".join(ended.operations[strike.rank][-1:])
            self.history.append(f"{strike.action} before: {last}")
        disks.free(job.disk)
        return ended

    def _under_file_limit(self) -> Ended:
        limit = int(self.draw.uniform(0.2, 1) * max(self.job.sizes))
        self.history.append(f"limited files to {limit:,} bytes")
        return processes.run(self.job.command, file_limit=limit)

    def _ambush(self) -> Ambush:
        job, done = self.job, self.job.progress()
        target = done + self.draw.uniform(0.02, 0.6) * max(1 - done, 0.05)
        rank = self.draw.randrange(job.command.ranks)
        return Ambush(lambda: job.progress() >= target, self.draw.uniform(0, 0.02), rank)

    def _strike(self, action: str) -> Strike:
        job, rank = self.job, self.draw.randrange(self.job.command.ranks)
        pattern = self.draw.choice(["", job.commits])
        count = sum(bool(re.search(pattern, line)) for line in job.unbroken.operations[rank])
        if isinstance(job, Training):  # A resumed build has its whole swap ahead, but fewer saves.
            count = int(count * (1 - job.progress()))
        if self.history and self.draw.random() < 0.25:  # While it recovers from the last blow.
            pattern, count = "", 15
        return Strike(action, pattern, self.draw.randint(1, max(count, 1)), rank)

    def _check_after(self, ended: Ended) -> None:
        for code, output in zip(ended.codes, ended.outputs, strict=True):
            if code not in (1, -9) or "Traceback" in output:
                raise Fault(f"it did not end with exit code 1 and a plain message: {ended}")
        self.job.check_remains()

    def _finish(self, ended: Ended) -> None:
        if any(ended.codes):
            raise Fault(f"it failed with {ended}")
        self.job.check_end()
        self.counts["equal results"] += 1
        self._start_over()

    def _start_over(self) -> None:
        self.job.reset()
        self.history.clear()


def plan(kills: int) -> dict[str, tuple[type[Job], int, int]]:
    """By name: each job's class, its number in that class, and its share of the kills."""
    count = max(-(-kills // KILLS_PER_JOB), min(kills, 2))
    jobs = {}
    for place in range(count):
        name, kind = (("build", Build), ("train", Training))[place % 2]
        kind = MirroredTraining if place % 6 == 5 else kind
        jobs[f"{name}-{place // 2}"] = (kind, place // 2, len(range(place, kills, count)))
    return jobs


def soak(root: Path, jobs: dict, seed: int, mounted: bool) -> int:
    """The number of faults."""
    text = write_records(root / "text.jsonl", random.Random(seed), 200_000)
    tm.train_tokenizer(text, tokenizer := root / "tokenizer", vocab_size=400)
    totals = {kind: Counter() for kind, _, _ in jobs.values()}
    for name, (kind, number, kills) in jobs.items():
        started, draw, counts = time.monotonic(), random.Random(f"{seed} {name}"), Counter()
        job = kind(root / name, number, draw, tokenizer)
        blows = Soak(job, draw, counts)
        try:
            job.run_unbroken()
            blows.kill(kills)
            blows.fill_disk(min(kills, FULL_DISKS_PER_JOB), mounted)
        except Fault as fault:
            counts["faults"] += 1
            command = " ".join(["tokenmill", *job.command.arguments])
            print(f"FAULT in {name}: {command}", *blows.history, fault, sep="\n  ")
        seconds = time.monotonic() - started
        print(f"{name} ({job.kind}), {seconds:.0f} s: {_described(counts)}", flush=True)
        totals[kind] += counts
        shutil.rmtree(job.folder)
    for kind, counts in totals.items():
        print(f"{kind.__name__}s: {_described(counts)}")
    total = sum(totals.values(), Counter())
    print(f"Seed {seed}, in all: {_described(total)}")
    if not mounted:
        print("No disk could be mounted here, so a limit on file sizes stood in for a full one.")
    return total["faults"]


def _described(counts: Counter) -> str:
    return (
        f"{counts['kills']} kills ({counts['during a save']} during a save, "
        f"{counts['during an upload']} during an upload, "
        f"{counts['during a swap']} during a swap), {counts['full disks']} full disks, "
        f"{counts['equal results']} equal results, {counts['faults']} faults"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=100, help="in all jobs (default: 100)")
    parser.add_argument("--only", nargs="+", metavar="JOB", help="build, train, or such as train-3")
    parser.add_argument("--no-mount", action="store_true", help="limit file sizes instead")
    args = parser.parse_args()
    if args.kills < 1:
        parser.error("--kills must be 1 or more")
    jobs = plan(args.kills)
    if args.only:
        if unknown := set(args.only) - {*jobs, *(name.split("-")[0] for name in jobs)}:
            parser.error(f"there is no job {min(unknown)}. Choose from: {', '.join(jobs)}")
        jobs = {name: job for name, job in jobs.items() if {name, name[:5]} & set(args.only)}
    mounted = not args.no_mount and disks.enter_namespace()
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}  # For equal arithmetic.
    with tempfile.TemporaryDirectory(prefix="soak-") as root:
        sys.exit(1 if soak(Path(root).resolve(), jobs, args.seed, mounted) else 0)


if __name__ == "__main__":
    main()
