"""Draws the README's two pictures: the chart of its table of ratios, and a real preview."""

import io
import os
import re
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
from rich.console import Console

import tokenmill as tm

DOCS = Path(__file__).resolve().parent
TEXTS = [
    "The river turns the wheel, and the wheel turns the stone. Grain goes in at the top. "
    "Flour comes out below, warm from the grinding.",
    "A miller listens more than he looks. When the stones run dry they ring, and he opens the "
    "hopper a little wider.",
    "In a dry summer the pond is low by noon. Then the mill stands still until the evening.",
]


def chart():
    readme = (DOCS.parent / "README.md").read_text()
    rows = re.findall(r"(?m)^\| (.+) \| (.+) \| ([\d.]+)× \|$", readme)[::-1]
    plt.rcParams.update({"svg.hashsalt": "tokenmill", "svg.fonttype": "none", "font.size": 10})
    figure, axes = plt.subplots(figsize=(9, 0.32 * len(rows) + 0.9), layout="constrained")
    labels = [f"{work}, beside {peer}".replace("`", "") for work, peer, _ in rows]
    bars = axes.barh(labels, [float(ratio) for *_, ratio in rows], color="#3b7dbf", height=0.65)
    axes.bar_label(bars, [f"{ratio}×" for *_, ratio in rows], padding=4)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="#222222", linestyle=":", linewidth=1)
    axes.set_xlabel("Times the peer's speed (dotted: equal)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.1, y=0.02)
    axes.set_xlim(left=0.8)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


def preview():
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("mill.txt").write_text("\n".join(TEXTS))
        built = tm.preprocess("mill.txt", "mill", "openai-community/gpt2", append_eod=True)
        text = tm.preview(built.corpora[0], tm.BlankInfilling(seq_length=48), rows=2)
    console = Console(file=io.StringIO(), record=True, force_terminal=True, width=112)
    console.print(text)
    title = "tokenmill preview mill_text_document --objective BlankInfilling --seq-length 48"
    picture = console.export_svg(title=title)
    (DOCS / "preview.svg").write_text(re.sub(r"(?s)@font-face \{.*?\}", "", picture))


if __name__ == "__main__":
    chart()
    preview()
