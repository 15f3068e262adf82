"""Installs tokenmill as a user would, into new environments outside the checkout, and uses it.

It installs the committed HEAD for the Python that runs it, and needs PyPI and the Hugging Face hub.
"""

import argparse
import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import urllib.request
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOKENIZER = "google-bert/bert-base-uncased"  # Its engine is a numba kernel.
BATCHES = """
import importlib.util, sys
import tokenmill as tm

assert tm.__file__.startswith(sys.prefix), tm.__file__
assert importlib.util.find_spec("torch") is None, "torch was installed"
corpus = tm.Corpus("corpus_text_document")
assert corpus.tokenizer.decode(corpus[0]).startswith("the mill turns 0 times"), corpus[0]
for objective in tm.Causal(64), tm.BlankInfilling(64):
    batch = next(tm.Loader(corpus, objective, batch_size=4))
    assert len(batch.input_ids) == 4 and batch.loss_mask.any()
"""
# File modes do not bind root, so the folders are mounted read-only, for this one command.
READ_ONLY = 'while [ "$1" != -- ]; do mount -o bind,ro "$1" "$1" || exit; shift; done; shift; "$@"'


def require(condition, problem):
    if not condition:
        sys.exit(f"FAILED: {problem}")


def passed(what):
    print(f"ok: {what}", flush=True)


def run(*command, code=0, **options):
    """What the command printed, on both streams."""
    command = list(map(str, command))
    done = subprocess.run(
        command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
    )
    problem = f"{shlex.join(command)} exited with {done.returncode}:\n{done.stdout}"
    require(done.returncode == code, problem)
    return done.stdout


class User:
    """A new environment, with a working folder and caches of its own."""

    def __init__(self, folder):
        self.venv, self.work, self.cache = folder / "venv", folder / "work", folder / "cache"
        self.python, self.tokenmill = self.venv / "bin/python", self.venv / "bin/tokenmill"
        run(sys.executable, "-m", "venv", self.venv)
        self.work.mkdir()
        self.cache.mkdir()
        rows = ({"text": f"The mill turns {n} times. Grain goes in. " * 40} for n in range(3000))
        (self.work / "text.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        self.variables = {
            **{k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "NUMBA_"))},
            "HF_HUB_CACHE": str(folder / "hub"),
            "NUMBA_DEBUG_CACHE": "1",
            # Only what gets imported is compiled, which halves the time.
            "PIP_NO_COMPILE": "0",  # pip reads this one as "compile: no".
            "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
        }

    def run(self, *command, read_only=(), code=0, timeout=None, **variables):
        if read_only:
            namespace = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
            command = [*namespace, "sh", "-c", READ_ONLY, "sh", *read_only, "--", *command]
        variables = self.variables | variables
        return run(*command, code=code, timeout=timeout, cwd=self.work, env=variables)

    def install(self, *arguments):
        self.run(self.python, "-m", "pip", "install", *arguments)

    def build(self, **options):
        flags = ["--input", "text.jsonl", "--output-prefix", "corpus", "--tokenizer", TOKENIZER]
        flags += ["--overwrite", "--append-eod", "--eod-token", "[SEP]"]
        for old in self.work.glob("corpus_text_document.json"):
            old.unlink()
        options["XDG_CACHE_HOME"] = str(self.cache)
        printed = self.run(self.tokenmill, "preprocess", *flags, **options)
        require(
            "3,000 documents" in printed and "words engine" in printed, f"no kernel ran:\n{printed}"
        )
        return printed

    def batches(self, **options):
        return self.run(self.python, "-c", BATCHES, XDG_CACHE_HOME=str(self.cache), **options)


def build_wheel(folder, clone):
    """From the sdist, which so proves complete."""
    builder = User(folder)
    builder.install("build")
    builder.run(builder.python, "-m", "build", "--outdir", folder / "dist", clone)
    (wheel,) = (folder / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    others = {name for name in names if not (name.startswith("tokenmill/") and name[-3:] == ".py")}
    typing = {"tokenmill/py.typed", "tokenmill/__init__.pyi"}
    page = {
        f"tokenmill/viewer/page/{x.name}" for x in (ROOT / "src/tokenmill/viewer/page").iterdir()
    }
    require(others == typing | page, f"beside its modules, the wheel has {others}")
    passed("the sdist builds a wheel of modules, py.typed and the viewer's page")
    return wheel


def check_read_only(user):
    locked = {"read_only": [user.venv]}
    user.run("touch", user.venv / "probe", code=1, **locked)

    def kernels():
        return {path: path.stat().st_mtime_ns for path in user.cache.rglob("*") if path.is_file()}

    for use in user.build, user.batches:
        before = kernels()
        use(**locked)
        compiled = kernels()
        use(**locked)
        require(compiled != before, "no kernel was cached")
        require(kernels() == compiled, "the kernels were compiled again")
    passed("a corpus and batches with read-only site-packages; kernels compile once")
    require("[cache]" not in user.batches(read_only=[user.venv, user.cache]), "a cache was used")
    passed("batches where no cache can be written")


def check_offline(user):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for variables in {"HF_HUB_OFFLINE": "1"}, {}:
            user.build(read_only=[user.venv], timeout=120, HF_ENDPOINT=endpoint, **variables)
        flags = ["--input", "text.jsonl", "--output-prefix", "other", "--tokenizer", "not/cached"]
        said = user.run(
            user.tokenmill, "preprocess", *flags, code=2, timeout=120, HF_ENDPOINT=endpoint
        )
    require(said.startswith("error: ") and said.count("\n") == 1, f"not one line:\n{said}")
    passed("offline, a cached tokenizer serves and any other gets a one-line error")


def check_demo(user):
    require("A sample:" in user.run(user.tokenmill, "demo"), "the demo printed no sample")
    passed("tokenmill demo")


def check_viewer(user):
    advice = user.run(user.tokenmill, "view", ".", code=1).partition("Run: ")[2]
    user.run(*shlex.split(advice))
    command = [user.tokenmill, "view", ".", "--port", "0", "--no-browser"]
    with subprocess.Popen(command, cwd=user.work, stdout=subprocess.PIPE, text=True) as viewer:
        try:
            base, token = viewer.stdout.readline().strip().split("?")
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            for name in "?", "plotly.js?", "api/documents?corpus=corpus_text_document&":
                answer = opener.open(base + name + token).read()
        finally:
            viewer.terminate()
    require(b"mill" in answer, "the viewer shows no document")
    passed("the viewer, with its extra and without torch")


def from_wheel(folder, clone, train):
    wheel = build_wheel(folder / "builder", clone)
    user = User(folder / "wheel")
    user.install(wheel)
    check_read_only(user)
    check_offline(user)
    check_viewer(user)
    advice = user.run(user.tokenmill, "demo", code=1).partition("Run: ")[2]
    require("[train]" in advice, "without torch, the demo does not name its extra")
    if train:
        user.run(*shlex.split(advice), "--constraint", clone / "constraints.txt")
        passed("the command in the message installs the missing extra")
        check_demo(user)


def from_git(folder, clone, train):
    user = User(folder / "git")
    user.install(f"git+{clone.as_uri()}")
    user.build()
    user.batches()
    passed("a corpus and batches from a git URL, without torch")
    if train:
        requirement = f"tokenmill[train] @ git+file://localhost{clone}"  # Older pips want a host.
        user.install(requirement, "--constraint", clone / "constraints.txt")
        check_demo(user)


def main():
    checks = {"wheel": from_wheel, "git": from_git}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=checks, help="one kind of install (default: both)")
    parser.add_argument("--no-train", action="store_true", help="leave out torch and the demo")
    args = parser.parse_args()
    print(f"Python {sys.version.split()[0]}", flush=True)
    with tempfile.TemporaryDirectory(prefix="tokenmill-install-") as name:
        folder = Path(name).resolve()
        run("git", "clone", ROOT, folder / "clone")
        for kind in [args.only] if args.only else checks:
            checks[kind](folder, folder / "clone", not args.no_train)


if __name__ == "__main__":
    main()
