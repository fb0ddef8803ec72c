"""Runs the Python snippets of the README and of docs/, each page's in order in one namespace.

A snippet that follows the line `<!-- needs a GPU -->` runs only where there is one. One that
follows any other `<!-- needs ... -->` line is only compiled.
"""

import re
from pathlib import Path

import pytest

import deltarule
from harness import CUDA

ROOT = Path(__file__).parents[3]
SNIPPET = re.compile(r"^(?:<!-- needs (.*?) -->\n+)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])
    if SNIPPET.search(page.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run(page):
    text, namespace = page.read_text(), {"__name__": page.stem}
    for snippet in SNIPPET.finditer(text):
        need, source = snippet.groups()
        lines_before = "\n" * text.count("\n", 0, snippet.start(2))
        code = compile(lines_before + source, page, "exec")
        if need is None or (need == "a GPU" and CUDA.available):
            exec(code, namespace)


def test_every_keyword_is_documented():
    page = (ROOT / "docs/python-api.md").read_text()
    for keyword in deltarule.Options.__annotations__:
        assert f"`{keyword}`" in page
