"""The manual's code runs. A page's `python` blocks are one script, in a folder of its own.

`tests/pages/<page>.py`, if there is one, runs first: it makes the files and servers that the page
takes for granted. A block that only shows a fragment is fenced as `py`.
"""

import re

import pytest

from tests.helpers import ROOT, run_script

BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.stem
)
def test_code_runs(page, tmp_path, moto_url):
    setup = ROOT / "tests" / "pages" / f"{page.stem.lower().replace('-', '_')}.py"
    parts = [
        "import multiprocessing; multiprocessing.set_start_method('fork', force=True)",
        setup.read_text() if setup.exists() else "",
        *BLOCK.findall(page.read_text()),
        "print('the end of the page')",
    ]
    printed = run_script(tmp_path, "\n".join(parts), env={"AWS_ENDPOINT_URL": moto_url})
    assert "the end of the page" in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", text)
    assert [target for target in targets if not (page.parent / target).exists()] == []
