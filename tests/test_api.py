import inspect
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import pylla

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def api():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "docs" / "generate_api.py")))


def test_the_page_is_current(api):
    page = api.PAGE.read_text(encoding="utf-8")
    assert page.splitlines() == api.render().splitlines(), "run `make api`"
    assert not re.search(r"=<\w", page), "a default's repr may change between runs"


def test_every_public_name_has_a_docstring(api):
    names = api.public_names()
    bare = {f"{home.__name__}.{name}" for home, name, item in names if not api.summary(item)}
    assert not bare


def test_every_exported_module_and_integration_has_a_section(api):
    exported = (getattr(pylla, name) for name in pylla.__all__)
    modules = {item.__name__ for item in exported if inspect.ismodule(item)}
    adapters = ROOT.glob("pylla/integrations/[a-z]*")
    modules |= {f"pylla.integrations.{path.stem}" for path in adapters}
    assert modules <= set(api.MODULES)
