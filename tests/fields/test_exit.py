import os
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.versions

# dill keeps every module alive. Python then sets their globals to None, and the script's last.
SCRIPT = """
import dill, lazyres

def connect(*self):
    yield [1]
    print("closed")

class Plain:
    value, part = lazyres.resource(connect), lazyres.pool(connect)

class Slotted:
    __slots__ = ()
    value = lazyres.resource(connect)

class Adopted:
    def __init__(self):
        self.file = open(__file__, "rb")

    def __del__(self):
        self.file.close()

plain, slotted, adopted = Plain(), Slotted(), lazyres.adopt(Adopted())
client, rows = lazyres.per_worker(connect), lazyres.share([1])
with plain.part(0) as part:
    assert part == plain.value == slotted.value == client == rows
"""


def test_global_datasets_are_cleaned_up_without_a_word(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr, done.stdout) == (0, "", "closed\n" * 4)
