import multiprocessing
import signal
import time

import pytest

from tokenmill.core import children


def work(ready, deaf):
    children.obey_parent()
    if deaf:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    ready.set()
    time.sleep(600)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("deaf", "cause"), [(False, signal.SIGTERM), (True, signal.SIGKILL)])
def test_a_worker_is_killed_only_if_it_must_be(deaf, cause, request):
    before = signal.signal(signal.SIGTERM, lambda *_: None)  # A program's own, which forks inherit.
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, before))
    context = multiprocessing.get_context("fork")
    worker = context.Process(target=work, args=(ready := context.Event(), deaf))
    worker.start()
    assert ready.wait(60)
    children.end([worker])
    assert worker.exitcode == -cause
