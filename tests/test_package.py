import ast
import inspect
import re
import subprocess
import sys
import textwrap

import pytest

import lazyres
from tests.support import ROOT, not_under_wine, run_script
from tests.support.servers import owner_of

pytestmark = pytest.mark.quick


def test_import_and_declarations_load_no_heavy_library(tmp_path):
    source = """
        import sys, lazyres

        class Fields(lazyres.LazyMixin):
            a, b, c = lazyres.s3_client(), lazyres.object_store("x"), lazyres.filesystem("s3")
            d, e, f = lazyres.h5_file("x"), lazyres.h5_array("x", "y"), lazyres.pickle_dict("x")
            g, h, i = lazyres.rpc_ref("127.0.0.1:1"), lazyres.torch_rref(), lazyres.array("x")

        print([name for name in ("torch", "boto3", "h5py", "fsspec") if name in sys.modules])
    """
    assert run_script(tmp_path, source) == "[]\n"


def test_every_public_name_loads_is_typed_and_is_in_the_reference():
    tree = ast.parse((ROOT / "lazyres/__init__.pyi").read_text())
    typed = {node.asname for node in ast.walk(tree) if isinstance(node, ast.alias) and node.asname}
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert typed == set(lazyres.__all__)
    assert [name for name in typed if not getattr(lazyres, name).__doc__] == []
    assert [name for name in typed if f"`{name}" not in reference.replace("`@", "`")] == []


# Users are handed these, and never call them.
VALUES = {"Array", "H5Array", "ObjectStore", "PickleDict", "Server"}


@pytest.mark.parametrize("name", lazyres.__all__)
def test_a_docstring_has_an_example_and_names_the_arguments(name):
    text = inspect.getdoc(value := getattr(lazyres, name))
    example = re.search(r"(?:^    .*\n\n?)+", f"{text}\n", re.MULTILINE)
    assert ast.parse(textwrap.dedent(example[0])).body
    # The loader's other arguments are torch's.
    if name not in {*VALUES, "DataLoader", "LazyDataset"} and not name.endswith("Error"):
        assert [arg for arg in inspect.signature(value).parameters if arg not in text] == []


def test_missing_extra_says_what_to_install(monkeypatch, tmp_path):
    owner = owner_of(lazyres.h5_file(tmp_path / "rows.h5"))
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match=r"lazyres\[hdf5\]"):
        owner.value.keys()


TYPED = """
import io
from collections.abc import Generator
from typing_extensions import assert_type
import lazyres

class Data(lazyres.LazyDataset[int]):
    plain = lazyres.LazyResource(lambda self: 1.5)
    store = lazyres.object_store("s3://bucket")

    @lazyres.resource
    def file(self) -> io.BytesIO:
        return io.BytesIO()

    @lazyres.resource(per="thread")
    def generated(self) -> Generator[str, None, None]:
        yield ""

    @lazyres.pool(max_open=2)
    def part(self, key: int) -> bytes:
        return b""

data = Data()
assert_type(data.plain, float)
assert_type(data.store["key"], bytes)
assert_type(data.file, io.BytesIO)
assert_type(data.generated, str)
with data.part(1) as part:
    assert_type(part, bytes)
data.part("wrong")  # type: ignore[arg-type]
"""


@pytest.mark.programs
@not_under_wine("mypy does not load")
def test_type_checkers_see_the_values_types(tmp_path):
    # Only the light layers: following torch's types takes minutes.
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nwarn_unused_ignores = True\nfollow_imports = silent\n"
        "[mypy-torch.*,numpy.*,botocore.*,boto3.*,mypy_boto3_s3.*]\n"
        "follow_imports = skip\nfollow_imports_for_stubs = True\n"
    )
    options = ["--config-file", tmp_path / "mypy.ini", "--cache-dir", tmp_path]
    command = [sys.executable, "-m", "mypy", *options, "-c", TYPED]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
