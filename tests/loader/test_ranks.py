import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import tokenmill as tm
from tokenmill.order.shuffle import WindowShuffle


def loaders(corpus, world_size, **options):
    return [
        tm.Loader(corpus, tm.Causal(4), rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


@pytest.mark.parametrize(("samples", "world_size"), [(96, 2), (101, 4), (97, 4), (1, 8)])
def test_ranks_take_equal_steps_that_stack_to_the_one_rank_batch(counting, samples, world_size):
    corpus = counting(samples * 4 + 1)
    [whole] = loaders(corpus, 1, batch_size=8, epochs=1)
    targets = 0
    for batch, *parts in zip(
        whole, *loaders(corpus, world_size, batch_size=8, epochs=1), strict=True
    ):
        for key in batch:
            np.testing.assert_array_equal(
                np.stack([p[key] for p in parts]).reshape(8, 4), batch[key]
            )
        targets += batch.loss_mask.sum()
    assert targets == samples * 4


def test_ranks_with_their_own_copies_agree(counting):
    _, second = loaders(counting(385, "copy"), 2, batch_size=8)
    first, _ = loaders(counting(385), 2, batch_size=8)
    [whole] = loaders(counting(385, "third"), 1, batch_size=8)
    assert next(second).targets.tolist() == whole.batch_at(1).targets[4:].tolist()
    assert next(first).targets.tolist() == whole.batch_at(1).targets[:4].tolist()
    assert first.state_dict() == second.state_dict()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_loader_goes_on_in_another_process(counting, method):
    _, loader = loaders(counting(385), 2, batch_size=8)
    next(loader)
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        batch = pool.submit(next, loader).result()
    assert batch.targets.tolist() == next(loader).targets.tolist()


@pytest.mark.parametrize(
    ("given", "rows"),
    [
        ({}, slice(6, 8)),
        ({"world_size": 4}, slice(6, 8)),
        ({"rank": 1}, slice(2, 4)),
        ({"world_size": 1}, slice(0, 8)),
        ({"rank": 1, "world_size": 2}, slice(4, 8)),
    ],
)
def test_the_launcher_gives_what_is_left_out(counting, monkeypatch, given, rows):
    corpus = counting(385)
    whole = next(tm.Loader(corpus, tm.Causal(4), batch_size=8))
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    part = next(tm.Loader(corpus, tm.Causal(4), batch_size=8, **given))
    assert part.targets.tolist() == whole.targets[rows].tolist()


def test_a_process_group_gives_the_rank_without_the_variables(counting):
    from torch import distributed
    from torch.testing._internal.distributed.fake_pg import FakeStore

    corpus = counting(385)
    whole = next(tm.Loader(corpus, tm.Causal(4), batch_size=8))
    distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    try:
        part = next(tm.Loader(corpus, tm.Causal(4), batch_size=8))
    finally:
        distributed.destroy_process_group()
    assert part.targets.tolist() == whole.targets[4:].tolist()


@pytest.mark.parametrize(
    ("environment", "given", "message"),
    [
        ({}, {"rank": 0, "world_size": 3}, "Set batch_size to 6 or 9"),
        ({}, {"rank": 0, "world_size": 16}, "Set batch_size to 16"),
        ({}, {"rank": 2, "world_size": 2}, "rank is 2 and world_size is 2"),
        ({}, {"rank": -1}, "rank is -1"),
        ({"RANK": "first"}, {}, "RANK='first'"),
        ({"WORLD_SIZE": "2"}, {}, "but no RANK"),
        ({"RANK": "1", "WORLD_SIZE": "4"}, {"world_size": 2}, "data-parallel rank"),
    ],
)
def test_an_impossible_layout_is_refused(counting, monkeypatch, environment, given, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(tm.TokenmillError, match=message):
        tm.Loader(counting(385), tm.Causal(4), batch_size=8, **given)


ALLOCATION = "SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0 "
SRUN = ALLOCATION + "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 "


def launch(monkeypatch, variables):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))


@pytest.mark.parametrize(
    ("variables", "rows"),
    [
        (SRUN, slice(0, 2)),
        (SRUN + "SLURM_PROCID=3", slice(6, 8)),
        (SRUN + "SLURM_PROCID=3 WORLD_SIZE=4", slice(6, 8)),
        (SRUN + "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2", slice(4, 8)),
        (SRUN + "SLURM_PROCID=3 RANK=1 WORLD_SIZE=8", slice(1, 2)),  # srun torchrun
        (SRUN + "SLURM_PROCID=3 OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=8", slice(2, 3)),
        ("PMI_RANK=1 PMI_SIZE=2", slice(4, 8)),
        (ALLOCATION, slice(0, 8)),
        (SRUN + "SLURM_STEP_NUM_TASKS=1", slice(0, 8)),
        (SRUN + "SLURM_STEP_ID=4294967290 SLURM_PTY_PORT=1", slice(0, 8)),  # salloc's shell
        (SRUN + "SLURM_PROCID=3 WORLD_SIZE=1", slice(0, 8)),
    ],
)
def test_a_task_of_srun_or_mpirun_knows_its_rank(counting, monkeypatch, variables, rows):
    corpus = counting(385)
    whole = next(tm.Loader(corpus, tm.Causal(4), batch_size=8))
    launch(monkeypatch, variables)
    part = next(tm.Loader(corpus, tm.Causal(4), batch_size=8))
    assert part.targets.tolist() == whole.targets[rows].tolist()


@pytest.mark.parametrize(
    "variables",
    [
        SRUN + "SLURM_PTY_PORT=1",
        ALLOCATION + "SLURM_STEP_ID=0",
        ALLOCATION + "SLURM_PROCID=2",
        "PMIX_RANK=1",
    ],
)
def test_a_rank_is_not_guessed(counting, monkeypatch, variables):
    corpus = counting(385)
    launch(monkeypatch, variables)
    with pytest.raises(tm.TokenmillError, match="Set RANK and WORLD_SIZE"):
        tm.Loader(corpus, tm.Causal(4), batch_size=8)
    assert len(next(tm.Loader(corpus, tm.Causal(4), batch_size=8, world_size=1)).targets) == 8


@pytest.mark.parametrize("isolate", [False, True])
def test_a_rank_plans_few_rows_of_other_ranks(counting, monkeypatch, isolate):
    corpus, objective = counting(40_001), tm.Causal(4, isolate_documents=isolate)
    whole = tm.Loader(corpus, objective, batch_size=2048).batch_at(60).targets
    planned, items_at = [], WindowShuffle.items_at

    def counted(shuffle, positions):
        planned.append(len(positions))
        return items_at(shuffle, positions)

    monkeypatch.setattr(WindowShuffle, "items_at", counted)
    loader = tm.Loader(corpus, objective, batch_size=2048, rank=5, world_size=1024)
    assert [next(loader) for _ in range(60)][-1].targets.tolist() == whole[10:12].tolist()
    assert len(planned) <= 5 and sum(planned) <= 1000
