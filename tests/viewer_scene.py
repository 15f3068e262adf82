"""A folder with all that the viewer shows, and the viewer as a process."""

import contextlib
import json
import os
import random
import signal
import subprocess
import urllib.error
import urllib.request
from urllib.parse import urlencode, urlsplit

from support import TOKENMILL, make_corpus, write_jsonl

import tokenmill as tm

MARKUP = "<script>window.ran=1</script><img src=x onerror='window.ran=1'> \x1b[31m"
SMALL = {"data.seq_length": 48, "data.batch_size": 4, "data.split": "9,1,0", "model.hidden": 32}
SMALL |= {"model.layers": 1, "train.lr": 0.01, "train.precision": "fp32", "train.eval_batches": 2}
SMALL |= {"train.checkpoint_every": 20, "train.keep_checkpoints": 20, "train.eval_every": 40}
JUNK_LINE = 151


def documents():
    draw = random.Random(0)
    texts = [f"The mill {n % 7} stands by the river and turns. " * 6 for n in range(300)]
    texts[JUNK_LINE - 1] = MARKUP + "".join(draw.choices("QXZ#@%~^", k=70))
    return texts


def make_scene(root):
    """`runs/` holds the runs, and their corpus lies beside it. Gives a step that read the junk."""
    corpus = make_corpus(root / "data", documents(), "web")
    given = SMALL | {"data.train": corpus.path, "train.decay_steps": 120}
    for seed in range(50):  # One in which the model has learned the rest by then.
        batches = tm.get_experiment("lm.gpt.Tiny", given | {"seed": seed}).prepare().batches
        steps = batches.steps_of(corpus, JUNK_LINE - 1, until=120)
        if steps and 45 < steps[0] < 100:
            break
    given |= {"seed": seed, "data.skip_steps": 7}
    tm.run_experiment("lm.gpt.Tiny", root / "runs/gpt", given | {"train.steps": 40})
    tm.run_experiment("lm.gpt.Tiny", root / "runs/gpt", given | {"train.steps": 120})
    tm.run_experiment("lm.glm.Tiny", root / "runs/glm", given | {"train.steps": 5})
    other = make_corpus(root / "data", documents()[:99], "other").path
    mixed = given | {"train.steps": 8, "data.train": f"3 {corpus.path} 1 {other}"}
    tm.run_experiment("lm.glm.Tiny", root / "runs/glm", mixed, allow_change=True)

    draw = random.Random(1)
    words = [
        "the",
        "of",
        "and",
        "with",
        *(f"word{chr(97 + n % 26)}{chr(97 + n // 26)}" for n in range(400)),
    ]
    pages = [" ".join(["the of", *draw.choices(words, k=size)]) + "." for size in range(20, 140, 2)]
    pages += [pages[-1], pages[-1] + " Extra", MARKUP + " the of " + pages[13]]
    (root / "crawl").mkdir()
    source = write_jsonl(root / "crawl/pages.jsonl", pages)
    tm.curate(source, root / "clean", rules=["gopher-quality"])
    return steps[0]


@contextlib.contextmanager
def viewer(*paths, cwd, command=TOKENMILL):
    """Its address."""
    line = [*command, "view", *map(str, paths), "--port", "0", "--no-browser"]
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(line, cwd=cwd, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.send_signal(signal.SIGTERM)


def fetch(url, method="GET", **headers):
    """The status and the body."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, None, headers, method=method)) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def ask(address, name, **query):
    parts = urlsplit(address)
    url = parts._replace(path=f"/api/{name}", query=f"{parts.query}&{urlencode(query)}").geturl()
    return json.loads(fetch(url)[1])
