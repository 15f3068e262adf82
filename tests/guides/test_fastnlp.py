"""The notebook in a real Jupyter kernel, and then what else a notebook's user gets to see."""

import ast

import nbformat
from guide_runner import ROOT
from nbclient import NotebookClient
from support import hub_file

NOTEBOOK = ROOT / "docs" / "migrating" / "fastnlp.ipynb"
FURTHER_CELLS = {
    "markup": """tm.DataSet({"<i>": ["<script>alert(1)</script> $x$", "\\x1b[2J"]})""",
    "bars": """
import tokenmill.tables.progress

tokenmill.tables.progress._REFRESH_SECONDS = 0  # Draw however fast this machine is.
data[:3].apply(len, progress_desc="<b>Work")
trainer.n_epochs += 1
trainer.run()
""",
}


class Watching(NotebookClient):
    """Keeps every state of what is redrawn in place."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.drawn = []

    def process_message(self, message, *place):
        if message["msg_type"] == "update_display_data":
            self.drawn.append(message["content"]["data"].get("text/html", ""))
        return super().process_message(message, *place)


def test_the_notebook_trains_a_classifier_and_shows_text_as_text(tmp_path, monkeypatch):
    hub_file("google-bert/bert-base-uncased", "tokenizer.json")
    for name in "IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR":  # Not the user's kernels.
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)  # They would go stale.
    for name, code in FURTHER_CELLS.items():
        notebook.cells.append(nbformat.v4.new_code_cell(code, id=name))
    client = Watching(notebook, resources={"metadata": {"path": tmp_path}})
    client.execute()
    outputs = {cell.id: cell.get("outputs", []) for cell in notebook.cells}

    def result(cell, form="text/plain"):
        return outputs[cell][-1]["data"][form]

    scores = ast.literal_eval(result("score"))
    assert scores["acc#acc"] > 0.8  # The commonest of four labels has about a third.
    assert scores["f#macro"] > 0.8
    assert ast.literal_eval(result("predict")) == ["asyncio", "email"]
    assert result("train", "text/html").count("<tr>") == 1 + 5

    table = result("markup", "text/html")
    assert "<code>&lt;script&gt;alert(1)&lt;/script&gt; $x$</code>" in table
    assert "<i>" not in table and "\x1b" not in table + result("markup")

    bars = "\n".join(client.drawn)
    assert '<progress value="3" max="3"></progress> <code>&lt;b&gt;Work 3/3' in bars
    assert "Epoch 6, loss" in bars and "acc#acc#dev 0." in bars
    for cell in "train", "bars":  # No bar stays, and nothing is printed.
        left = [out for out in outputs[cell] if out.output_type != "execute_result"]
        assert all(out.get("data") == {"text/plain": ""} for out in left), left
