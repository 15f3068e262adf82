"""A training step's rows as text, with each token's loss."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tokenmill.core.errors import ConfigError, DataError, require_whole
from tokenmill.core.files import StrPath
from tokenmill.core.remote import is_url
from tokenmill.loader.row_text import row_parts
from tokenmill.runs.folder import RunFolder
from tokenmill.runs.tracing import TracedStep, piece_facts


def read_step(
    run_dir: StrPath,
    step: int,
    *,
    loss: bool = False,
    rows: int | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """What `tokenmill trace --text --json` prints: the first `rows` of a step, or all. Each has
    its `number`, its `pieces` as from `trace`, and `parts` with the `text` of each token.

    With `loss`, each row and token has its `loss`, and the highest row comes first. It is that of
    the nearest earlier `checkpoint`, or of the nearest later one if none is left.
    """
    if rows is not None:
        require_whole(1, rows=rows)
    if loss and is_url(run_dir):
        raise ConfigError(f"--loss reads checkpoints, and {run_dir} is a URL. Copy it to a disk.")
    text = StepText(run_dir, step)
    if loss:
        text.score(device)
    return text.described(text.order(by_loss=loss)[:rows])


class StepText:
    def __init__(self, run_dir: StrPath, step: int) -> None:
        self._traced, self._step = TracedStep(run_dir, step), step
        self._batch, self._pieces = self._traced.batch(), self._traced.pieces()
        self._tokenizer = self._traced.tokenizer()
        self._run = RunFolder(run_dir)
        self._losses: Any = None
        self._checkpoint: int | None = None

    def score(self, device: str, check: Callable[[], None] = lambda: None) -> None:
        """`check` is called between passes, and may raise to end the work."""
        if not (saved := self._run.checkpoints.steps()):
            raise DataError(f"{self._run.path} has no checkpoint yet. Look at the text alone.")
        chosen = max((each for each in saved if each < self._step), default=saved[0])
        if chosen == self._checkpoint:
            return
        from tokenmill.evaluate.token_losses import token_losses  # Needs torch.

        folder = self._run.checkpoints.folder(chosen)
        if self._traced.task and (own := folder / f"task-{self._traced.task}").is_dir():
            folder = own
        losses = token_losses(folder, self._batch, device, check)
        if not np.isfinite(losses).all():
            raise DataError(f"the losses under {folder} are not finite. Look at an earlier step.")
        self._losses, self._checkpoint = losses, chosen

    def _means(self) -> Any:
        """NaN for a row without targets."""
        with np.errstate(invalid="ignore"):
            return self._losses.sum(1) / (self._batch["loss_mask"] != 0).sum(1)

    def order(self, *, by_loss: bool) -> list[int]:
        if by_loss:
            return np.argsort(-self._means(), kind="stable").tolist()
        return list(range(len(self._pieces)))

    def described(self, numbers: Sequence[int]) -> dict[str, Any]:
        found = {"step": self._step, "row_count": len(self._pieces)}
        rows = [self._row(number) for number in numbers]
        if self._losses is None:
            return found | {"rows": rows}
        means = [None if math.isnan(x) else x for x in self._means().tolist()]
        for row in rows:
            row["loss"] = means[row["number"]]
        mean = float(self._losses.sum()) / max(int((self._batch["loss_mask"] != 0).sum()), 1)
        more = {"checkpoint": self._checkpoint, "loss": mean, "row_losses": means}
        return found | more | {"rows": rows}

    def _row(self, number: int) -> dict[str, Any]:
        row, pieces = {key: x[number] for key, x in self._batch.items()}, self._pieces[number]
        losses = None if self._losses is None else self._losses[number]
        return {
            "number": number,
            "targets": int(np.count_nonzero(row["loss_mask"])),
            "pieces": [piece_facts(piece) for piece in pieces],
            "parts": row_parts(row, pieces, self._tokenizer, losses) if pieces else [],
        }
