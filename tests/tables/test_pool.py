import multiprocessing
import signal
import time

import pytest

from tokenmill.tables.pool import Pool


def work(pipe, load):
    if load() == "deaf":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pipe.send("ready")
    time.sleep(600)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("deaf", "cause"), [(False, signal.SIGTERM), (True, signal.SIGKILL)])
def test_a_worker_is_killed_only_if_it_must_be(deaf, cause, request, monkeypatch):
    before = signal.signal(signal.SIGTERM, lambda *_: None)  # A program's own, which forks inherit.
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, before))
    context = multiprocessing.get_context("fork")
    codes = []
    monkeypatch.setattr(context.Process, "close", lambda process: codes.append(process.exitcode))
    pool = Pool(context, daemon=True)
    pool.start(work, "deaf" if deaf else "obedient")
    assert list(pool.receive([0], 60)) == [(0, "ready")]
    pool.close()
    assert codes == [-cause]
