import io
import random
import threading
from types import SimpleNamespace

import pytest

from lazyres._os.private import python
from tests.support import eventually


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


@pytest.mark.parametrize(
    ("statement", "names", "missing"),
    [
        ("with lock: pass", ["lock"], {"__enter__"}),
        ("with free, box.lock: pass", ["box", "lock"], {"__enter__"}),
        ("free.acquire(); take(\n True)", ["take"], set()),
        ("box.take(box.wait)", ["box", "take", "box", "wait"], set()),
        ("free, locks[key].acquire()", ["locks", "key"], {"acquire"}),
        # A call that has run often is specialized.
        ("for one in [*many, lock]: one.acquire()", ["lock", "acquire"], set()),
    ],
)
def test_the_operands_of_a_blocked_call_show_in_code_that_has_no_source(statement, names, missing):
    lock = threading.Lock()
    known = {"lock": lock, "take": lock.acquire, "wait": True, "acquire": type(lock).acquire}
    known.update(box=SimpleNamespace(**known), free=threading.Lock(), locks=[lock], key=0)
    known["many"] = [threading.Lock() for _ in range(99)]
    exec(f"def work(locks, key):\n {statement}", namespace := dict(known))
    thread = threading.Thread(target=namespace["work"], args=([lock], 0), daemon=True)
    expected = [known[name] for name in names], missing
    with lock:
        thread.start()
        # If this never holds, CPython has changed its opcodes or sys._current_frames.
        eventually(lambda: python.operands(python.thread_frames()[thread.ident]) == expected)
    thread.join()


def test_globals_are_told_from_attributes_also_in_inner_code():
    code = (lambda self: [random.choice(self.rows) for _ in "ab"]).__code__
    assert python.names_in(code) == ({"random"}, {"choice", "rows"}), "CPython has new opcodes"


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
