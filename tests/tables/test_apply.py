import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from collections import UserDict

import pytest

import tokenmill as tm
from tokenmill.core.errors import ConfigError, DataError

either_way = pytest.mark.parametrize("num_proc", [0, 3])


def numbers(size=7):
    return tm.DataSet({"n": range(size), "ids": [[n] for n in range(size)]})


@either_way
def test_results_keep_their_order_and_are_stored_when_named(num_proc):
    data = numbers(1000)
    assert data.apply(lambda row: -row["n"], num_proc=num_proc) == list(range(0, -1000, -1))
    assert data.get_field_names() == ["n", "ids"]
    assert data.apply_field(str, "n", "n", num_proc) == data["n"] == list(map(str, range(1000)))


@either_way
def test_any_mapping_becomes_fields(num_proc):
    data = numbers(2)
    found = data.apply_more(lambda row: UserDict(a=row["n"]), False, num_proc)
    assert found == {"a": [0, 1]} and "a" not in data
    data.apply_field_more(lambda n: UserDict(n=-n, a=[n]), "n", num_proc=num_proc)
    assert data[1] == {"n": -1, "ids": [1], "a": [1]}


def test_results_must_be_mappings_with_the_same_keys():
    data = numbers()
    with pytest.raises(DataError, match="Row 4 lacks the field 'a'"):
        data.apply_field_more(lambda n: {"a" if n < 4 else "b": n}, "n")
    with pytest.raises(DataError, match=r"Field 'n', row 0: .* of type int"):
        data.apply_field_more(abs, "n")
    assert list(data) == list(numbers())


@either_way
def test_an_empty_data_set_calls_nothing(num_proc):
    data = numbers(0)
    assert data.apply(pytest.fail, "a", num_proc) == []
    assert data.apply_field_more(pytest.fail, "n", num_proc=num_proc) == {}
    assert len(data.drop(pytest.fail)) == 0


def test_a_function_cannot_corrupt_the_data_set():
    data, reused = numbers(2), []
    data.apply(lambda row: row["ids"].append(9))
    data.apply_field(list.clear, "ids")
    data.drop(lambda row: row["ids"].clear())
    data.apply_field(lambda n: reused.append(n) or reused, "n", "a")[0].clear()
    data.apply_more(lambda row: {"b": row["ids"]})["b"][0].clear()
    assert data["ids"] == data["b"] == [[0], [1]] and data["a"] == [[0], [0, 1]]
    with pytest.raises(DataError, match="added or removed rows"):
        data.apply(data.append, "c")
    assert len(list(data)) == 4 and "c" not in data


@either_way
def test_a_failure_names_the_field_and_the_row_and_changes_nothing(num_proc):
    data = numbers()
    with pytest.raises(DataError, match=r"Field 'n', row 5: .* ZeroDivisionError") as caught:
        data.apply_field(lambda n: 1 / (n - 5), "n", "n", num_proc)
    assert "division by zero" in str(caught.value.__cause__)
    with pytest.raises(DataError, match=r"Row \d: .* Did you mean ids\?"):
        data.apply(lambda row: row["idz"], "n", num_proc)
    assert list(data) == list(numbers())


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by signal 9"),
        (lambda: sys.exit(0), "exited with code 0"),
        (lambda: {}["x"], "KeyError"),
    ],
)
def test_one_worker_ends_the_others(fail, message):
    def func(n):
        return time.sleep(600) if n == 0 else fail() if n == 5 else n

    before = set(multiprocessing.active_children())
    with pytest.raises(DataError, match=f"Field 'n', row 5: .*{message}"):
        numbers().apply_field(func, "n", num_proc=2)
    assert set(multiprocessing.active_children()) <= before


def test_a_result_that_cannot_travel_names_its_row():
    with pytest.raises(DataError, match="row 2: the result cannot be sent"):
        numbers().apply_field(lambda n: threading.Lock() if n == 2 else n, "n", num_proc=2)


def test_wrong_arguments_are_refused():
    for arguments in ({"func": "n"}, {"num_proc": -1}, {"progress_bar": "big"}):
        with pytest.raises(ConfigError, match=next(iter(arguments))):
            numbers().apply(**{"func": len, **arguments})


SCRIPT = """
import multiprocessing, tokenmill as tm
multiprocessing.set_start_method("{method}", force=True)
class Odd(int): pass
if {guard}:
    data, step = tm.DataSet(dict(n=range(20000))), 2
    found = data.apply_field(lambda n: Odd(n) if n % step else n, "n", num_proc=2)
    print(sum(type(each) is Odd for each in found), "are odd")
"""


@pytest.mark.parametrize(
    ("method", "guard", "expected"),
    [
        ("fork", "True", "10000 are odd"),
        ("spawn", "__name__ == '__main__'", "10000 are odd"),
        ("spawn", "True", "before its first row"),
    ],
)
def test_a_script_can_use_lambdas_and_its_own_classes(tmp_path, method, guard, expected):
    (tmp_path / "script.py").write_text(SCRIPT.format(method=method, guard=guard))
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=120
    )
    assert expected in done.stdout + done.stderr


@either_way
def test_a_bar_is_drawn_only_on_a_terminal(num_proc, capsys, monkeypatch):
    def drawn(**how):
        numbers(1).apply(
            lambda _: time.sleep(0.15), None, num_proc, progress_desc="[bold]Work", **how
        )
        return capsys.readouterr().err

    monkeypatch.delenv("FORCE_COLOR", raising=False)
    assert drawn() == ""
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "[bold]Work" in drawn() and drawn(progress_bar=None) == ""
