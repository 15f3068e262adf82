"""tokenmill's loader in a plain torch loop that saves and resumes.

    python examples/torch_loop.py web_text_document run.pt --steps 200

Stop it at any moment and run it again: it goes on from the last save, with the same batches.
"""

import argparse
import os

import torch
from torch import nn

import tokenmill as tm

WIDTH = 64


class Model(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocab_size, WIDTH), nn.Linear(WIDTH, vocab_size)
        self.recurrent = nn.GRU(WIDTH, WIDTH, batch_first=True)

    def forward(self, input_ids):
        return self.head(self.recurrent(self.embed(input_ids))[0])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", help="what `tokenmill preprocess` made, without `.bin`")
    parser.add_argument("checkpoint", help="the file to save to, and to resume from")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=50)
    args = parser.parse_args(argv)

    corpus = tm.Corpus(args.corpus)
    loader = tm.Loader(corpus, tm.Causal(seq_length=64), batch_size=8, backend="torch")
    torch.manual_seed(0)
    model = Model(corpus.vocab_size)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    # The loader is saved like the others, and in the same file, so that all are of one step.
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    os.makedirs(os.path.dirname(args.checkpoint) or ".", exist_ok=True)
    if os.path.exists(args.checkpoint):
        for name, state in torch.load(args.checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)

    while loader.step < args.steps:
        batch = next(loader)
        logits = model(batch.input_ids).flatten(0, 1)
        # The targets are aligned with the logits already: do not shift them.
        losses = nn.functional.cross_entropy(logits, batch.targets.flatten(), reduction="none")
        loss = (losses * batch.loss_mask.flatten()).sum() / batch.loss_mask.sum().clamp(min=1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {loader.step} loss {loss.item():.4f}", flush=True)

        if loader.step % args.save_every == 0 or loader.step == args.steps:
            partial = f"{args.checkpoint}.partial"
            torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
            os.replace(partial, args.checkpoint)  # A kill never leaves half a checkpoint.


if __name__ == "__main__":
    main()
