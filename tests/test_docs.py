"""The manual: its code runs, its links lead somewhere, and its reference is that of the real API."""

import ast
import inspect
import linecache
import operator
import re
import sys
import textwrap
import types
from pathlib import Path

import pytest
from torch import nn

import anyrnn

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


@each_page
def test_the_code_runs(page, tmp_path, monkeypatch):
    """A page's blocks are one program."""
    text, module = page.read_text(), types.ModuleType("page")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    blocks = list(FENCED.finditer(text))
    assert 2 * len(blocks) == text.count("```")
    for block in blocks:
        assert block[2] in ("python", "sh", "text", "c"), "a block must say what it is, so that no Python goes untested"
        if block[2] == "python":
            source = "\n" * text.count("\n", 0, block.start(3)) + textwrap.dedent(block[3])  # at the page's own lines
            name = f"<{page.name}, block at {block.start()}>"  # its source is kept, as a notebook's is
            monkeypatch.setitem(linecache.cache, name, (len(source), None, source.splitlines(True), name))
            exec(compile(source, name, "exec"), vars(module))


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_the_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
    for name in re.findall(r"`((?:examples|benchmarks|tests)/\w+\.py)`", prose(page)):
        assert (ROOT / name).exists(), name


def reference():
    """By section: each name, with the text of its parameters or else an empty one."""
    sections = re.split(r"^## (.*)", (ROOT / "docs/api.md").read_text(), flags=re.MULTILINE)[1:]
    rows = [dict(re.findall(r"^\| `([\w.]+)(\(.*?\))?` \|", text, re.MULTILINE)) for text in sections[1::2]]
    return dict(zip(sections[::2], rows))


def test_the_reference_has_every_public_name():
    def methods(owner):
        return {name for name in dir(owner) if name[0] != "_" and not hasattr(nn.Module, name)}

    assert {section: set(rows) for section, rows in reference().items()} == {
        "anyrnn": set(anyrnn.__all__),
        "anyrnn.Stateful": {"forward", *methods(anyrnn.Stateful)},
        "anyrnn.nn": {*anyrnn.nn.__all__, "LSTM.forward", "Recurrent.forward"},
        "anyrnn.cells": set(anyrnn.cells.__all__),
        "anyrnn.data": {*anyrnn.data.__all__, *(f"Lanes.{name}" for name in methods(anyrnn.data.Lanes))},
    }


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return str(inspect.Signature([one.replace(annotation=one.empty) for one in found if one.name != "self"]))


def test_the_references_signatures_are_the_real_ones():
    for section, rows in reference().items():
        for name, written in rows.items():
            real = operator.attrgetter(f"{section}.{name}".removeprefix("anyrnn."))(anyrnn)
            if inspect.ismodule(real) or real is anyrnn.NotFusable:
                assert not written
            else:
                assert f"({ast.unparse(ast.parse(f'def f{written}: ...').body[0].args)})" == parameters(real), name
