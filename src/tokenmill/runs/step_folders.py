"""How the checkpoints of a run are named."""

from __future__ import annotations

import os
import re
from pathlib import Path

from tokenmill.core.files import storage_errors


def step_folder(root: Path, step: int) -> Path:
    return root / f"step-{step:08d}"


def saved_steps(root: Path) -> list[int]:
    """The steps that have a whole checkpoint in `root`, in ascending order."""
    with storage_errors(root):
        names = os.listdir(root) if root.is_dir() else []
    return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-[0-9]{8,}", name))
