import io
import multiprocessing
import random
import threading
import warnings
import zipfile

import pytest

from lazyres._objects.bytecode import names_in
from lazyres._os.private import python

pytestmark = [pytest.mark.versions, pytest.mark.quick]


def test_the_global_generator_and_its_memory_are_where_they_were():
    assert python.global_random() is random.random.__self__, "CPython has moved random._inst"
    view = python.random_memory()
    assert view is not None, "CPython has changed the C layout of _random.Random"
    before = view.raw
    random.random()
    assert view.raw != before


def test_another_layout_is_refused(monkeypatch):
    monkeypatch.setattr(python, "_RANDOM_LAYOUT", ">i624I")
    assert python.random_memory() is None


def process_lock():
    return multiprocessing.Lock().acquire.__self__


@pytest.mark.parametrize("make", [threading.Lock, threading.RLock, process_lock])
def test_a_lock_shows_whether_it_is_taken(make):
    lock = make()
    assert python.is_mutex(lock)
    assert not python.is_taken(lock)
    with lock:
        assert python.is_taken(lock), "CPython has changed a lock's repr, or SemLock._is_zero"


def test_a_semaphore_is_no_mutex_and_shows_whether_it_is_taken():
    semaphore = multiprocessing.Semaphore(1).acquire.__self__
    assert not python.is_mutex(semaphore)
    with semaphore:
        assert python.is_taken(semaphore)


def test_the_warning_state_is_all_that_catch_warnings_replaces():
    with warnings.catch_warnings(record=True) as outer:
        warnings.simplefilter("always")
        state = python.warning_state()
        with warnings.catch_warnings(record=True) as inner:
            warnings.simplefilter("ignore")
            python.set_warning_state(*state)
            warnings.warn("seen", stacklevel=1)
    assert (len(outer), inner) == (1, []), "CPython has changed how warnings keeps its state"


def test_globals_are_told_from_attributes_also_in_inner_code():
    code = (lambda self: [random.choice(self.rows) for _ in "ab"]).__code__
    assert names_in(code) == ({"random"}, {"choice", "rows"}), "CPython has new opcodes"


def test_only_classes_written_in_python_can_be_swapped_for_a_subclass():
    answers = [python.can_subclass(kind) for kind in (threading.Thread, dict, bool)]
    assert answers == [True, False, False], "CPython has changed the bits of type.__flags__"


def test_a_readers_buffer_size_is_known_unless_the_probe_disagrees(monkeypatch):
    class Padded(io.BufferedReader):
        def __sizeof__(self):
            return super().__sizeof__() + 8

    reader = io.BufferedReader(io.BytesIO(), 4321)
    assert python.buffer_size(reader) == 4321, "CPython has changed BufferedReader.__sizeof__"
    monkeypatch.setattr(io, "BufferedReader", Padded)
    assert python.buffer_size(reader) is None


def test_a_call_in_a_with_statement_is_told_from_other_calls():
    package = {"__name__": "inside.module", "ask": python.result_goes_to_with, "seen": []}
    exec(
        "import io\ndef call():\n    seen.append(ask('inside.'))\n    return io.BytesIO()",
        package,
    )
    call = package["call"]

    def generator():
        with call() as file:
            yield file

    with call(), (lambda: call())():
        pass
    with io.TextIOWrapper(call()):
        call()
    list(generator())
    assert package["seen"] == [True, True, False, False, False], "CPython has changed its bytecode"


def test_a_zip_on_another_file_shares_neither_the_file_nor_the_lock():
    with zipfile.ZipFile(first := io.BytesIO(), "w") as written:
        written.writestr("a", "text")
    archive, second = zipfile.ZipFile(first), io.BytesIO(first.getvalue())
    with python.zip_on_other_file(archive, second) as other:
        assert vars(other).keys() == vars(archive).keys(), "CPython has renamed a ZipFile's state"
        assert other._lock is not archive._lock
        member = other.open("a")
    with member:
        assert member.read() == b"text"
    assert (first.closed, second.closed) == (False, True)
