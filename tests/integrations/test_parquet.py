"""pandas leaves the opening of a Parquet file to pyarrow, which does that in C."""

import pandas
import pytest

from tests.support import run_script


@pytest.mark.parametrize("order", ["{imports}\n{mounts}", "{mounts}\n{imports}"])
def test_mounted_parquet_file_is_read_in_any_order_of_imports(tmp_path, order):
    start = order.format(
        imports="import pandas\nfrom pyarrow.parquet import read_table",
        mounts="root = lazyres.mount(sys.argv[1])",
    )
    source = f"""import lazyres, sys
{start}
print(pandas.read_parquet(root + "/rows.parquet", columns=["a"])["a"].tolist())
print(read_table(source=root + "/rows.parquet", memory_map=True)["b"].to_pylist())
"""
    (data := tmp_path / "data").mkdir()
    pandas.DataFrame({"a": [1, 2], "b": [3, 4]}).to_parquet(data / "rows.parquet")
    assert run_script(tmp_path, source, data).splitlines() == ["[1, 2]", "[3, 4]"]
