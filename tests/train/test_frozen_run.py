from dataclasses import replace

import pytest
from support import FROZEN

from tokenmill import load_model
from tokenmill.core.config import to_data
from tokenmill.train.decoding import generate
from tokenmill.train.language import LanguageModeling
from tokenmill.train.run_folder import RunFolder
from tokenmill.train.settings import TrainConfig
from tokenmill.train.token_tasks import PredictTokens
from tokenmill.train.torch_driver import TorchDriver

RUN = RunFolder(FROZEN / "run-v1")  # Trained to count from 1 to 9.


def test_a_stored_run_still_generates():
    assert generate(RUN.path, "3 4", temperature=0) == "3 4 5 6 7 8 9"


def test_a_stored_checkpoint_loads_and_saves_unchanged(tmp_path):
    driver = TorchDriver(PredictTokens(load_model(RUN.path), "count"), TrainConfig(steps=1), 0)
    assert RUN.checkpoints.load(driver, 60).step == 60
    driver.save(tmp_path)
    for name in ("model.safetensors", "optimizer.safetensors"):
        assert (tmp_path / name).read_bytes() == (RUN.newest_checkpoint() / name).read_bytes()
    assert RUN.read_record().config["train"]["lr"] == pytest.approx(0.03)


def test_a_stored_config_is_rebuilt_and_keys_added_since_are_no_change():
    old = RUN.read_record()
    assert isinstance(old.experiment(), LanguageModeling)
    assert replace(old, config=to_data(old.experiment())).changes_since(old) == {}
