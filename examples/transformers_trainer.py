"""tokenmill's loader under transformers' `Trainer`. It needs `transformers` and `accelerate`.

    python examples/transformers_trainer.py web_text_document run --steps 200
    torchrun --nproc-per-node 2 examples/transformers_trainer.py web_text_document run

The same command again goes on from the last checkpoint, with the next batch.
"""

import argparse
import os

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import tokenmill as tm

SEQ_LENGTH = 64
BATCH_SIZE = 4  # Rows in one forward pass, over all ranks.


def make_model(vocab_size):
    transformers.set_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=vocab_size, num_hidden_layers=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", help="what `tokenmill preprocess` made, without `.bin`")
    parser.add_argument("folder", help="where the checkpoints go")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args(argv)

    training = transformers.TrainingArguments(
        args.folder,
        max_steps=args.steps,  # A loader has no length.
        gradient_accumulation_steps=2,
        learning_rate=3e-3,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_steps=50,
        use_cpu=not torch.cuda.is_available(),
    )
    corpus = tm.Corpus(args.corpus)
    # The arguments have started the process group, from which the loader takes its rank.
    loader = tm.Loader(corpus, tm.Causal(SEQ_LENGTH, packing="whole"), batch_size=BATCH_SIZE)
    trainer = tm.LoaderTrainer(loader, model=make_model(corpus.vocab_size), args=training)
    last = get_last_checkpoint(args.folder) if os.path.isdir(args.folder) else None
    # Trainer would take one more step from the checkpoint of a finished run.
    if last is None or int(last.rpartition("-")[2]) < args.steps:
        trainer.train(resume_from_checkpoint=last)
    return trainer


if __name__ == "__main__":
    main()
