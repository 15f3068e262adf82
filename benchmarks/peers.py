"""What `tokenmill preprocess` is timed against.

Usage: python benchmarks/peers.py PEER INPUT TOKENIZER_FILE OUTPUT.bin DTYPE

  gigatoken  one call for the whole file, as in Megatron's fast script, less that script's imports
  reference  the `tokenizers` library in batches on all cores, as in Megatron's standard script
  sentencepiece  that library in batches on all cores
  datatrove  its MegatronDocumentTokenizer as one task, whose `tokenizers` uses all cores
  chat       transformers' `apply_chat_template` on every "messages", in batches on all cores

INPUT is JSON Lines; gigatoken also reads .jsonl.gz and .parquet.
Each writes the ids of every "text", end to end. None adds a token or a checksum.
"""

import itertools
import sys
from pathlib import Path

import numpy as np

BATCH_DOCUMENTS = 1024


def gigatoken(path: str, tokenizer_json: str, output: str, dtype: str) -> None:
    import awkward
    from gigatoken import JsonlFileSource, ParquetFileSource, Tokenizer

    engine = Tokenizer(tokenizer_json)
    source = ParquetFileSource if path.endswith(".parquet") else JsonlFileSource
    rows = engine.encode_files(source([path], "text"))
    ids = awkward.flatten(rows).to_numpy()
    ids.astype(dtype).tofile(output)


def reference(jsonl: str, tokenizer_json: str, output: str, dtype: str) -> None:
    from msgspec.json import decode
    from tokenizers import Tokenizer

    engine = Tokenizer.from_file(tokenizer_json)
    engine.no_padding()
    engine.no_truncation()
    with open(jsonl, "rb") as file, open(output, "wb") as sink:
        texts = (record["text"] for record in map(decode, file))
        while batch := list(itertools.islice(texts, BATCH_DOCUMENTS)):
            rows = [row.ids for row in engine.encode_batch_fast(batch, add_special_tokens=False)]
            sink.write(np.fromiter(itertools.chain(*rows), dtype))


def sentencepiece(jsonl: str, model: str, output: str, dtype: str) -> None:
    from msgspec.json import decode
    from sentencepiece import SentencePieceProcessor

    engine = SentencePieceProcessor(model_file=model)
    with open(jsonl, "rb") as file, open(output, "wb") as sink:
        texts = (record["text"] for record in map(decode, file))
        while batch := list(itertools.islice(texts, BATCH_DOCUMENTS)):
            sink.write(np.fromiter(itertools.chain(*engine.encode(batch, num_threads=-1)), dtype))


def datatrove(jsonl: str, tokenizer_json: str, output: str, dtype: str) -> None:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens.megatron_tokenizer import MegatronDocumentTokenizer

    source, folder = Path(jsonl), Path(output).parent / "datatrove"
    steps = [
        JsonlReader(str(source.parent), glob_pattern=source.name, recursive=False),
        MegatronDocumentTokenizer(str(folder), "out", tokenizer_json, eos_token=None),
    ]
    LocalPipelineExecutor(steps, logging_dir=str(folder / "logs")).run()
    (written,) = folder.glob("*.bin")
    written.rename(output)


def chat(jsonl: str, tokenizer_json: str, output: str, dtype: str) -> None:
    from msgspec.json import decode
    from transformers import PreTrainedTokenizerFast

    engine = PreTrainedTokenizerFast.from_pretrained(Path(tokenizer_json).parent)
    with open(jsonl, "rb") as file, open(output, "wb") as sink:
        talks = (record["messages"] for record in map(decode, file))
        while batch := list(itertools.islice(talks, BATCH_DOCUMENTS)):
            rows = engine.apply_chat_template(batch, return_dict=False)
            sink.write(np.fromiter(itertools.chain(*rows), dtype))


PEERS = {each.__name__: each for each in (gigatoken, reference, sentencepiece, datatrove, chat)}

if __name__ == "__main__":
    if len(sys.argv) != 6 or sys.argv[1] not in PEERS:
        sys.exit(__doc__)
    PEERS[sys.argv[1]](*sys.argv[2:])
