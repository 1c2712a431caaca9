"""The manual's code runs as it is printed. A page's `python` blocks are one script.

`tests/pages/<page>.py`, if there is one, is imported first, in the main process only. It makes the
files and servers that the page takes for granted. The page sees only the names in its `__all__`.
A block that shows just a fragment is fenced as `py`.
"""

import re

import pytest

from tests.support import ROOT, available, run_script
from tests.support.pages import BLOCK

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
PRELUDE = """\
if __name__ == "__main__":
    __import__("multiprocessing").set_start_method({method!r})
    if {has_setup}:
        _given = __import__("importlib").import_module("tests.pages.{name}")
        globals().update({{name: getattr(_given, name) for name in getattr(_given, "__all__", ())}})
"""
# torch does not wait for its queues' threads. If Python ends one of them while it removes a
# semaphore, that semaphore is reported as leaked.
POSTLUDE = """
for _thread in __import__("threading").enumerate():
    if _thread.name == "QueueFeederThread":
        _thread.join(0.2)
print("the end of the page in", __name__)
"""


def code_of(page):
    return "\n".join(BLOCK.findall(page.read_text(encoding="utf-8")))


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def runs():
    """Spawn, as on Windows and macOS. And fork, where a page starts workers."""
    for page in filter(code_of, PAGES):
        for method in ("spawn", "fork") if "num_workers" in code_of(page) else ("spawn",):
            yield pytest.param(page, method, id=f"{page.stem}-{method}")


@pytest.mark.timeout(300)
@pytest.mark.parametrize(("page", "method"), list(runs()))
@pytest.mark.programs
def test_code_runs(page, method, tmp_path, moto_url):
    name = page.stem.lower().replace("-", "_")
    has_setup = (ROOT / "tests" / "pages" / f"{name}.py").exists()
    prelude = PRELUDE.format(method=available(method), has_setup=has_setup, name=name)
    script = f"{prelude}{code_of(page)}{POSTLUDE}"
    printed = run_script(tmp_path, script, timeout=280, env={"AWS_ENDPOINT_URL": moto_url})
    assert "the end of the page in __main__" in printed


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    def is_there(path, anchor):
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    text = re.sub(r"`[^`\n]*`", "", prose_of(page))
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text)
    assert [link for link in links if not is_there(*link)] == []


def test_the_design_page_names_only_files_that_exist():
    text = (ROOT / "docs/dev/design.md").read_text(encoding="utf-8")
    paths = re.findall(r"`([\w/-]+(?:/|\.pyi?))`", text)
    assert len(paths) > 50
    assert [
        p for p in paths if not (ROOT / p).exists() and not (ROOT / "lazyres" / p).exists()
    ] == []
