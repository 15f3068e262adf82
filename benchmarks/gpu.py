"""Tokens per second on a GPU, in bf16. Nothing is downloaded. It needs 40 GB on the GPU.

lm.gpt.Small runs beside transformers' GPT-2 in a plain loop, and a Llama of 0.5 B on whole packed
documents beside itself on a plain stream: each once without torch.compile, and once with it.
"""

import argparse
import multiprocessing
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from itertools import count
from pathlib import Path

import torch
from measure import alternate

import tokenmill as tm
from tokenmill.train.loop import run_loop

VOCABULARY = 50_257  # GPT-2's, whichever tokenizer made the corpus.
WARM_UP = 3
LLAMA = {"model.layers": 24, "model.hidden": 1280, "model.heads": 20, "model.kv_heads": 4}
LLAMA |= {"model.inner": 3584, "data.seq_length": 4096, "data.batch_size": 32}
MICRO_BATCH = {"lm.gpt.Small": 16, "lm.llama.Tiny": 2}  # With 80 GB, where two runs must fit.

# Takes a step, and returns its tokens and the seconds that it would take at the GPU's peak.
Step = Callable[[], tuple[float, float]]


def experiment(name: str, corpus: str, compiled: bool, **more: object) -> tm.Experiment:
    shared = {"data.train": corpus, "data.split": "1,0,0", "model.vocab_size": VOCABULARY}
    shared |= {"train.device": "cuda", "train.precision": "bf16", "train.compile": compiled}
    shrink = 1 if torch.cuda.get_device_properties().total_memory > 70e9 else 4
    shared |= {"train.micro_batch_size": max(MICRO_BATCH[name] // shrink, 1)}
    return tm.get_experiment(name, shared | more)


def ours(config: tm.Experiment) -> Step:
    """The loop of `tokenmill train`, without the hooks that write its log."""
    job, numbers = config.prepare(), count(1)
    batches = iter(job.batches)
    print(f"  {job.summary}", flush=True)

    def step() -> tuple[float, float]:
        seen, number, start = [], next(numbers), time.perf_counter()
        run_loop(job.driver, batches, lambda _: 1e-4, [seen.append], first=number, last=number)
        seconds, metrics = time.perf_counter() - start, seen[0].metrics
        assert "skipped" not in metrics
        return metrics["tokens_per_second"] * seconds, metrics.get("mfu", 0) * seconds

    return step


def gpt(corpus: str, compiled: bool) -> Step:
    return ours(experiment("lm.gpt.Small", corpus, compiled))


def packed(corpus: str, compiled: bool) -> Step:
    return ours(experiment("lm.llama.Tiny", corpus, compiled, **LLAMA, **{"data.packing": "whole"}))


def unpacked(corpus: str, compiled: bool) -> Step:
    return ours(experiment("lm.llama.Tiny", corpus, compiled, **LLAMA))


def transformers(corpus: str, compiled: bool) -> Step:
    """The same batches and micro-batches, prefetched and pinned, and never a wait."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = experiment("lm.gpt.Small", corpus, compiled)
    torch.backends.cuda.matmul.allow_tf32 = True
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    model = GPT2LMHeadModel(GPT2Config(**no_dropout, use_cache=False)).cuda().train()
    model.loss_type = "ForCausalLM"
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    forward = torch.compile(model) if compiled else model
    objective, options = tm.Causal(config.data.seq_length), {"prefetch": 2, "pin_memory": True}
    rows = config.data.batch_size
    batches = tm.Loader(corpus, objective, batch_size=rows, backend="torch", **options)

    def step() -> tuple[float, float]:
        ids = next(batches).input_ids.cuda(non_blocking=True)
        optimizer.zero_grad()
        for some in ids.split(config.train.micro_batch_size):
            with torch.autocast("cuda", torch.bfloat16):
                loss = forward(some, labels=some).loss
            (loss * (len(some) / rows)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return ids.numel(), 0

    return step


PAIRS = {"gpt": (gpt, transformers), "llama": (packed, unpacked)}


@cache
def warmed_up(contender: Callable[[str, bool], Step], corpus: str, compiled: bool) -> Step:
    step = contender(corpus, compiled)
    for _ in range(WARM_UP):
        step()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    return step


def timed(*arguments: object) -> tuple[float, float, int]:
    """One step's tokens per second and share of the peak, and the most memory used so far."""
    step, start = warmed_up(*arguments), time.perf_counter()
    tokens, peak_seconds = step()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    return tokens / seconds, peak_seconds / seconds, torch.cuda.max_memory_allocated()


def compare(contenders: tuple[Callable, ...], corpus: str, compiled: bool, rounds: int) -> None:
    """Each contender has a process of its own. They warm up together, and then take turns."""
    print("With torch.compile:" if compiled else "Without torch.compile:", flush=True)
    results: dict[Callable, list[tuple[float, float, int]]] = {each: [] for each in contenders}
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {each: stack.enter_context(ProcessPoolExecutor(1, spawn)) for each in contenders}
        for first in [pool.submit(timed, each, corpus, compiled) for each, pool in pools.items()]:
            first.result()

        def rate(each: Callable) -> float:
            results[each].append(pools[each].submit(timed, each, corpus, compiled).result())
            return results[each][-1][0]

        rates = alternate({each: lambda each=each: rate(each) for each in contenders}, rounds)
    for each, found in results.items():
        share, memory = sorted(found)[len(found) // 2][1], found[-1][2]
        print(
            f"  {each.__name__:13}{rates[each]:9,.0f} tokens/s"
            f"{rates[each] / rates[contenders[-1]]:6.2f}x{memory / 1e9:6.1f} GB at the peak"
            + (f"  MFU {share:.1%}" if share else ""),
            flush=True,
        )


def python_source(folder: Path) -> str:
    """A corpus of the standard library's modules, under a BPE that is learned from them."""
    library = Path(sysconfig.get_path("stdlib"))
    names = sys.stdlib_module_names
    files = [
        x for x in library.rglob("*.py") if Path(x.relative_to(library).parts[0]).stem in names
    ]
    texts = [text for file in sorted(files) if (text := file.read_text("latin-1")).strip()]
    from tokenmill.tokenizers.training import train_byte_level_bpe

    tokenizer = train_byte_level_bpe(texts, 2**14)
    return tm.preprocess(iter(texts), folder / "python", tokenizer, append_eod=True).corpora[0].path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PAIRS))
    parser.add_argument("--corpus", help="(default: the source of Python's standard library)")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device, and torch finds none.")
    with tempfile.TemporaryDirectory() as folder:
        corpus = args.corpus or python_source(Path(folder))
        opened = tm.Corpus(corpus)
        print(
            f"torch {torch.__version__}, {opened.num_tokens / len(opened):,.0f} tokens a document"
        )
        for name in args.names or PAIRS:
            for compiled in False, True:
                compare(PAIRS[name], corpus, compiled, args.rounds)


if __name__ == "__main__":
    main()
