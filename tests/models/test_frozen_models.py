"""Every later release must read these samples. Never rebuild them."""

import os
import shutil

import pytest
import torch
from support import FROZEN

import tokenmill as tm
from tokenmill.models.storage import read_tensors, write_tensors

MODELS = FROZEN / "models-v1"
LAST_LOGITS = {
    "glm": [-0.1008, 0.4478, -1.5649],
    "llama": [-1.2473, -0.2766, 0.5535],
    "fast": [0.9663, -0.9404, -0.9548],
    "lstm": [-1.7571, 0.3376, -0.2928],
    "classifier": [-0.0687, -0.3745, 0.4049],
    "hf": [-1.411, -1.8446, 1.7828],
    "translator": [-1.5414, -1.605, -1.7421],
}


@pytest.mark.parametrize("kind", LAST_LOGITS)
def test_a_stored_model_gives_its_logits(kind):
    image, ids = torch.arange(4.0).view(1, 1, 2, 2), torch.tensor([[1, 2, 3]])
    inputs = {"classifier": [image], "translator": [ids, ids > 0, ids]}.get(kind, [ids])
    logits = tm.load_model(MODELS / kind)(*inputs)
    assert logits.flatten()[-3:].tolist() == pytest.approx(LAST_LOGITS[kind], abs=1e-4)


def test_a_stored_glm_still_lays_out_its_blanks():
    texts = tm.generate(MODELS / "glm", ["3 [MASK] 4", "3 4"], temperature=0, max_new_tokens=3)
    opener = "<|startofpiece|>"  # Its weights are random.
    assert texts == [f"3{opener * 3} 4", f"3 4{opener * 2}4"]


def test_a_stored_export_still_generates():
    assert tm.generate(FROZEN / "export-v1", "3 4", temperature=0) == "3 4 5 6 7 8 9"


def test_stored_pieces_still_load():
    tensors = read_tensors(FROZEN / "pieces-v1" / "model.safetensors")
    assert tensors["rows"].tolist() == [[0, 1], [2, 3], [4, 5]]
    assert tensors["columns"].tolist() == [[0, 1], [2, 3], [4, 5]]
    assert tensors["step"].tolist() == 7


@pytest.mark.parametrize(
    ("sample", "file", "read"),
    [
        ("models-v1/llama", "model.json", tm.load_model),
        ("export-v1", "tokenmill_decoding.json", lambda folder: tm.generate(folder, "3")),
        ("pieces-v1", "model.pieces/index.json", lambda x: read_tensors(x / "model.safetensors")),
    ],
)
def test_a_later_version_is_refused(sample, file, read, tmp_path):
    folder = shutil.copytree(FROZEN / sample, tmp_path / "copy")
    (folder / file).write_text((folder / file).read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(tm.TokenmillError, match=r"version 2.*Upgrade"):
        read(folder)


def test_weights_are_read_from_a_folder_whose_name_is_not_utf8(tmp_path):
    (folder := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    write_tensors(folder / "model.safetensors", {"x": torch.ones(2)})
    assert read_tensors(folder / "model.safetensors")["x"].tolist() == [1, 1]
