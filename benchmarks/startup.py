"""How soon `tokenmill --help` answers, beside a Python that only imports argparse."""

import resource
import subprocess
import sys
from functools import partial
from pathlib import Path

from measure import alternate

ROUNDS = 41
TOKENMILL = Path(sys.executable).with_name("tokenmill")
PEER = 'python -c "import argparse"'
COMMANDS = {
    PEER: [sys.executable, "-c", "import argparse"],
    "the help of an empty argparse parser": [
        sys.executable,
        "-c",
        "import argparse; argparse.ArgumentParser().print_help()",
    ],
    "tokenmill --help": [TOKENMILL, "--help"],
    "tokenmill preprocess --help": [TOKENMILL, "preprocess", "--help"],
    "tokenmill train --help": [TOKENMILL, "train", "--help"],
}


def cpu_seconds(command: list[object]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    contenders = {name: partial(cpu_seconds, command) for name, command in COMMANDS.items()}
    medians = alternate(contenders, ROUNDS)
    for name, seconds in medians.items():
        print(f"{name}: {seconds * 1e3:.1f} ms of CPU, {seconds / medians[PEER]:.2f}x")


if __name__ == "__main__":
    main()
