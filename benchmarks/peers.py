"""What `tokenmill preprocess` is timed against.

Usage: python benchmarks/peers.py PEER INPUT TOKENIZER.json OUTPUT.bin DTYPE

  gigatoken  one call for the whole file, as in Megatron's fast script, less that script's imports
  reference  the `tokenizers` library in batches on all cores, as in datatrove

INPUT is JSON Lines; gigatoken also reads .jsonl.gz and .parquet.
Each writes the ids of every "text", end to end. Neither adds a token, an index or a checksum.
"""

import itertools
import sys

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


PEERS = {"gigatoken": gigatoken, "reference": reference}

if __name__ == "__main__":
    if len(sys.argv) != 6 or sys.argv[1] not in PEERS:
        sys.exit(__doc__)
    PEERS[sys.argv[1]](*sys.argv[2:])
