"""The built-in multi-task experiment."""

from tokenmill.experiments.registry import experiment
from tokenmill.models.gpt import GPTConfig
from tokenmill.tasks.corpus_data import CorpusData
from tokenmill.tasks.language import LanguageModeling
from tokenmill.tasks.multitask import MultiTask
from tokenmill.tasks.task_schedules import Exponential
from tokenmill.train.settings import TrainConfig


@experiment("multitask.gpt.Tiny")
def gpt_tiny() -> MultiTask:
    """Two tasks on a shared GPT: mostly short rows of single documents at first, then long rows."""
    model = GPTConfig(layers=2, hidden=128, heads=4, max_positions=128)
    inherit = TrainConfig(steps=1)
    data = {
        "long": CorpusData(seq_length=128, batch_size=8),
        "short": CorpusData(seq_length=32, batch_size=32, isolate_documents=True),
    }
    return MultiTask(
        tasks={k: LanguageModeling(data=x, model=model, train=inherit) for k, x in data.items()},
        shared={
            part: (f"long.{part}", f"short.{part}") for part in ("tokens", "positions", "blocks")
        },
        task_schedule=Exponential(
            start={"long": 0.2, "short": 0.8}, end={"long": 0.8, "short": 0.2}, alpha=0.005
        ),
        train=TrainConfig(steps=500, lr=2e-3, log_every=25, eval_every=100, checkpoint_every=100),
    )
