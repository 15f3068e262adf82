"""Saves tensors from all ranks through torch.distributed.checkpoint, with no pickle on disk."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.planner import SavePlan
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from tokenmill.core.files import storage_errors
from tokenmill.core.ranks import Ranks
from tokenmill.models.pieces import StoredPiece, Whole, piece_file, pieces_folder, write_index
from tokenmill.models.storage import write_tensors


def write_pieces(path: Path, tensors: Mapping[str, Tensor], ranks: Ranks) -> None:
    """Each piece is written once, by a rank that holds it. `read_tensors(path)` joins them."""
    writer = _Writer(pieces_folder(path), ranks.rank)
    try:
        save(dict(tensors), storage_writer=writer, process_group=ranks.group)
    except CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None


class _Writer(StorageWriter):
    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._rank = folder, rank

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        with storage_errors(self._folder):
            self._folder.mkdir(exist_ok=True)
        return plan

    def write_data(self, plan: SavePlan, planner: Any) -> Future[list[WriteResult]]:
        own = {x.index.fqn: planner.resolve_data(x).detach().cpu().contiguous() for x in plan.items}
        write_tensors(piece_file(self._folder, self._rank), own)
        done: Future[list[WriteResult]] = Future()
        done.set_result(
            [WriteResult(x.index, own[x.index.fqn].nbytes, self._rank) for x in plan.items]
        )
        return done

    def finish(self, metadata: Any, results: list[list[WriteResult]]) -> None:
        pieces: dict[str, list[StoredPiece]] = {}
        for result in (each for of_rank in results for each in of_rank):
            piece = StoredPiece(rank=result.storage_data, offset=tuple(result.index.offset or ()))
            pieces.setdefault(result.index.fqn, []).append(piece)
        wholes = {
            name: Whole(shape=tuple(described.size), pieces=tuple(pieces[name]))
            for name, described in metadata.state_dict_metadata.items()
        }
        write_index(self._folder, wholes)

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """The constructor has all that is needed."""

    def reset(self, checkpoint_id: Any = None) -> None:
        """A writer serves one folder, once."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False
