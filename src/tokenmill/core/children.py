"""Ending the worker processes that tokenmill forks or spawns."""

import signal
from collections.abc import Sequence
from multiprocessing.process import BaseProcess


def obey_parent() -> None:
    """A worker's first act. Ctrl-C is for the parent to act on, and its handlers are not ours."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def end(workers: Sequence[BaseProcess]) -> None:
    """SIGTERM comes first: Jittor quits the whole program when a child dies of another signal."""
    for worker in workers:
        worker.terminate()
    for worker in workers:
        worker.join(1)
        worker.kill()
        worker.join()
