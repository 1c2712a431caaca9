"""Before Python 3.12 the garbage collector can run in the middle of any allocation."""

import pytest

from tests.support import run_script

pytestmark = pytest.mark.versions

# Each round moves the collection to a later allocation, so some land inside `ContextVar.set`.
SCRIPT = """
import contextvars, gc, sys
import lazyres
from lazyres._fields.closing import release_after
from lazyres._fields.state import FieldValue
from lazyres._runtime.scopes import current_process

variable, closed = contextvars.ContextVar("variable"), []

def close(*_):
    variable.set("closing")
    closed.append(True)

class Declared:
    value = lazyres.resource(lambda self: [], close=close)

class Adopted:
    def __init__(self):
        self.file = open(__file__, "rb")

    __del__ = close

class Sample:
    pass

def declared():
    owner = Declared()
    owner.value
    return owner

def adopted():
    return lazyres.adopt(Adopted())

def closed_beside_a_sample():
    sample = Sample()
    release_after([sample], [FieldValue(None, close, current_process())])
    return sample

make = globals()[sys.argv[1]]
gc.freeze()
for allocations in range(20):
    gc.disable()
    garbage = make()
    garbage.itself = garbage
    del garbage
    gc.set_threshold(gc.get_count()[0] + allocations)
    gc.enable()
    tokens = [variable.set(number) for number in range(20)]
    gc.collect()
print(len(closed))
"""


@pytest.mark.parametrize("garbage", ["declared", "adopted", "closed_beside_a_sample"])
def test_cleanup_in_the_middle_of_setting_a_context_variable_does_not_crash(tmp_path, garbage):
    env = {"PYTHONMALLOC": "debug"}  # which overwrites freed memory
    assert run_script(tmp_path, SCRIPT, garbage, env=env) == "20\n"
