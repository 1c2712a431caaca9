"""What the first mount does to a process. Each test has a new one."""

import pytest

from tests.support import run_script
from tests.support.folder_datasets import write_files


def test_other_paths_and_uses_of_the_functions_are_as_before(data, tmp_path):
    (data / "a").write_text("mounted")
    source = """
        import inspect, io, os, pathlib, pickle, sys, types
        import lazyres

        def supports():
            sets = os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks
            return [function in known for known in sets for function in (os.stat, os.listdir)]

        class Early:
            opener = open

            def __init__(self, lister=os.listdir, *, status=os.stat):
                self.lister, self.status = lister, status

        mount, held, before = lazyres.mount, [open, os.stat, os.path.isdir], supports()
        assert type(open) is type(os.stat) is types.BuiltinFunctionType
        root = mount(sys.argv[1])

        class Late:
            opener = open

        for kind in (Early, Late):
            assert kind().opener(f"{root}/a").read() == "mounted"
        assert (Early().lister(root), Early().status(f"{root}/a").st_size) == (["a"], 7)
        assert supports() == before and any(before) and io.open is open
        for functions in (held, [open, os.stat, Late().opener, os.path.isdir]):
            assert pickle.loads(pickle.dumps(functions)) == functions
        assert inspect.signature(os.stat) == inspect.signature(held[1])
        assert (open.__name__, open.__doc__) == ("open", held[0].__doc__)

        alike = pathlib.Path(os.path.basename(root)).absolute()  # real, with the mount's name
        alike.mkdir()
        (alike / "b").write_text("real")
        assert os.listdir(alike) == os.listdir(alike.name) == ["b"]
        assert os.listdir not in os.supports_fd or os.listdir(os.open(alike, 0)) == ["b"]
        assert type(open(alike / "b", "rb")) is io.BufferedReader
        assert alike.name in os.listdir() and not os.path.exists(f"{root}0")
        for wrong in (lambda: open(), lambda: open(1.5), lambda: os.stat(None)):
            try:
                wrong()
            except TypeError:
                continue
            raise AssertionError

        class Finalized:  # while Python clears the globals of all modules
            def __del__(self, unlink=os.unlink):
                unlink("script.py")

        os.finalized = Finalized()
    """
    run_script(tmp_path, source, data)
    assert not (tmp_path / "script.py").exists()


@pytest.mark.parametrize("order", ["imports\nmounts", "mounts\nimports"])
def test_libraries_see_it_in_any_order_of_imports(data, tmp_path, order):
    write_files(data, 1)
    source = order.replace("mounts", "root = lazyres.mount(sys.argv[1])").replace(
        "imports",
        "from cv2 import imread\nfrom h5py import File\nfrom numpy import loadtxt\nloadtxt(['1'])",
    )
    (data / "rows").write_text("7")
    source += """
assert imread(f"{root}/class0/000.png").shape == (24, 24, 3)
assert File(f"{root}/class0/000.h5")["group/pixels"].shape == (24, 24, 3)
assert loadtxt(f"{root}/rows") == 7
assert "torch" not in sys.modules
"""
    run_script(tmp_path, f"import lazyres, sys\n{source}", data)


def test_python_on_which_a_function_misses_the_files_is_refused(data, tmp_path):
    (data / "a").touch()
    source = """
        import lazyres, os, pathlib, sys

        def bound_early(listdir):
            return lambda self: (self / name for name in listdir(self))

        pathlib.Path.iterdir = bound_early(os.listdir)
        for _ in range(2):
            try:
                lazyres.mount(sys.argv[1])
            except RuntimeError as error:
                print(error)
    """
    assert run_script(tmp_path, source, data).count("mounted folder: Path.iterdir. Upgrade") == 2


def test_mount_works_after_one_under_a_tests_mocks(data, tmp_path):
    (data / "a").write_text("mounted")
    source = """
        import contextlib, io, os, shutil, sys, lazyres, numpy
        from unittest import mock

        with (
            mock.patch("builtins.open", wraps=open),
            mock.patch("os.access", return_value=False) as access,
            mock.patch("os.path.exists", return_value=False),
            mock.patch("shutil.copyfile", lambda source, target: None),
            contextlib.suppress(RuntimeError),
        ):
            try:
                lazyres.mount(sys.argv[1])
            finally:
                assert os.access is access and isinstance(access, mock.Mock)

        path = lazyres.mount(sys.argv[1]) + "/a"
        assert os.access(path, os.R_OK) and open is io.open
        assert open(path).read() == open(shutil.copyfile(path, "copy")).read() == "mounted"
        assert numpy.loadtxt(path, str) == "mounted"
        patched = os.stat
        lazyres.mount(sys.argv[1])
        assert os.stat is patched
    """
    run_script(tmp_path, source, data)
