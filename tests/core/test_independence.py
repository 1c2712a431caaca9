import re

from tests.helpers import ROOT

# What particular libraries need belongs in lazyres/libraries, behind lazyres/core/hooks.py.
FOREIGN = re.compile(r"lmdb|h5py|hdf5|torch|numpy|boto|fsspec|sys\.modules|scheduling", re.I)


def test_the_core_names_no_backend():
    files = list((ROOT / "lazyres/core").glob("*.py"))
    assert files
    assert [(file.name, name) for file in files for name in FOREIGN.findall(file.read_text())] == []
