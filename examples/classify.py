"""Train and score a sentence classifier, in torch or in Paddle.

    python examples/classify.py torch [sentences.tsv]
    python examples/classify.py paddle [sentences.tsv]

The TSV has the columns `text` and `label`. Without one, the task is to tell which package of
Python's standard library a docstring comes from. docs/migrating/fastnlp.ipynb explains each step.
"""

import argparse
import ast
import csv
import sysconfig
import tempfile
from pathlib import Path

import tokenmill as tm

PACKAGES = ("asyncio", "email", "logging", "importlib")
WIDTH = 32


def torch_model(vocab_size, classes, pad):
    import torch
    from torch import nn

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(vocab_size, WIDTH), nn.Linear(WIDTH, classes)
            nn.init.normal_(self.embed.weight, std=0.01)

        def forward(self, input_ids, target):
            real = (input_ids != pad).unsqueeze(-1).float()
            pred = self.head((self.embed(input_ids) * real).sum(1) / real.sum(1))
            return {"pred": pred, "loss": nn.functional.cross_entropy(pred, target)}

    torch.manual_seed(0)
    model = Classifier()
    return model, torch.optim.Adam(model.parameters(), lr=0.02)


def paddle_model(vocab_size, classes, pad):
    import paddle
    from paddle import nn

    class Classifier(nn.Layer):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(vocab_size, WIDTH), nn.Linear(WIDTH, classes)

        def forward(self, input_ids, target):
            real = (input_ids != pad).unsqueeze(-1).astype("float32")
            pred = self.head((self.embed(input_ids) * real).sum(1) / real.sum(1))
            return {"pred": pred, "loss": nn.functional.cross_entropy(pred, target)}

    paddle.seed(0)
    model = Classifier()
    return model, paddle.optimizer.Adam(0.02, parameters=model.parameters())


MODELS = {"torch": torch_model, "paddle": paddle_model}


def classify(tsv, backend):
    parts = tm.DataSet.from_file(tsv).split({"train": 0.8, "dev": 0.1, "test": 0.1}, seed=0)
    bundle = tm.DataBundle(datasets=parts)

    bert = tm.load_tokenizer("google-bert/bert-base-uncased")
    first, last, pad = (bert.special_ids[role] for role in ("cls", "sep", "pad"))
    bundle.apply_field_more(lambda text: {"input_ids": [first, *bert.encode(text), last]}, "text")

    labels = tm.Vocabulary(padding=None, unknown=None)
    labels.from_dataset(*parts.values(), field_name="label")
    labels.index_dataset(*parts.values(), field_name="label", new_field_name="target")

    bundle.set_pad("input_ids", pad_val=pad)
    bundle.set_ignore("text", "label")
    loaders = tm.prepare_dataloader(bundle, batch_size=32, backend=backend)

    model, optimizer = MODELS[backend](bert.vocab_size, len(labels), pad)
    metrics = {"acc": tm.Accuracy(), "macro": tm.ClassifyFPreRecMetric(labels, f_type="macro")}
    trainer = tm.Trainer(
        model,
        loaders["train"],
        optimizer,
        n_epochs=4,
        evaluate_dataloaders={"dev": loaders["dev"]},
        metrics=metrics,
        monitor="acc#acc#dev",
        callbacks=[tm.LoadBestModelCallback(), tm.GradClipCallback()],
    )
    trainer.run()
    for scores in trainer.history:
        print(f"epoch {scores['epoch']}: dev accuracy {scores['acc#acc#dev']:.3f}")
    return tm.Evaluator(model, {"dev": loaders["dev"], "test": loaders["test"]}, metrics).run()


def write_docstrings(tsv):
    """The first paragraph of each docstring, once, so that no test sentence is trained on."""
    rows = {}
    for package in PACKAGES:
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                    words = (ast.get_docstring(node) or "").split("\n\n")[0].split()
                    if len(words) >= 4:
                        rows.setdefault(" ".join(words), package)
    with open(tsv, "w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter="\t").writerows([("text", "label"), *rows.items()])
    return tsv


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("backend", choices=MODELS)
    parser.add_argument("tsv", nargs="?", help="a file with the columns text and label")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        tsv = options.tsv or write_docstrings(Path(folder, "docstrings.tsv"))
        for name, value in classify(tsv, options.backend).items():
            print(f"{name} {value:.3f}")


if __name__ == "__main__":
    main()
