import io

import numpy as np

from lazyres._os.private import numpy as private


def test_the_global_generator_is_where_it_was():
    assert private.global_random_state() is np.random.rand.__self__, "NumPy has moved mtrand._rand"


def test_the_view_follows_an_mt19937():
    view = private.bit_generator_memory(generator := np.random.MT19937(1))
    assert view is not None, "NumPy has changed the C layout of MT19937"
    before = view.raw
    generator.random_raw()
    assert view.raw != before


def test_another_generator_or_layout_is_refused(monkeypatch):
    assert private.bit_generator_memory(np.random.PCG64(1)) is None
    for layout in (">624Ii", "624Qi"):  # the second is larger than the object
        monkeypatch.setattr(private, "_MT19937_LAYOUT", layout)
        assert private.bit_generator_memory(np.random.MT19937(1)) is None


def test_loadtxt_opens_files_through_its_table(tmp_path, monkeypatch):
    (tmp_path / "rows").write_text("1")
    monkeypatch.setitem(private.file_openers(), None, lambda *_, **__: io.StringIO("2"))
    assert np.loadtxt(tmp_path / "rows") == 2, "NumPy has changed lib._datasource._file_openers"
