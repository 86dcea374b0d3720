import doctest
import importlib
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gnnsparse

ROOT = Path(__file__).parents[1]


def test_import_loads_no_heavy_library():
    heavy = {"pytorch_lightning", "ogb", "scipy", "pandas", "sklearn", "torch._dynamo", "cuda.bindings.nvrtc"}
    code = f"import sys, torch; before = set(sys.modules); import gnnsparse; print({heavy} & set(sys.modules) - before)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_docstring_examples():
    names = {module.name for module in pkgutil.walk_packages(gnnsparse.__path__, "gnnsparse.")}
    # An editable install also finds the checkout's root directory under the package's name.
    names = {name for name in names if not name.startswith(("gnnsparse.gnnsparse", "gnnsparse.benchmarks"))}
    results = [doctest.testmod(importlib.import_module(name), extraglobs={"torch": torch}) for name in sorted(names)]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documentation_examples(page):
    namespace = {}
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        if ">>>" not in example:
            exec(example, namespace)
            continue
        test = doctest.DocTestParser().get_doctest(example, namespace, page.name, str(page), 0)
        assert doctest.DocTestRunner().run(test, clear_globs=False).failed == 0
        namespace = test.globs


LEVELS = [
    {"_torch_compat"},
    {"kernels"},
    {"index_cache", "value_mirror"},
    {"pattern"},
    {"symbolic_pattern"},
    {"ops", "structure"},
    {"indexed_values", "serialization"},
    {"storage"},
    {"tensor"},
    {"degrees", "row_blocks"},
    {"block", "functional", "coordinates", "module", "pytree", "scatter"},
    {"nn", "linalg", "io"},
    {"distributed"},
    {"sampling"},
    {"datasets"},
    {"models"},
    {"dropin"},
    {"pyg"},
]


def test_imports_follow_the_layer_order():
    level = {name: number for number, names in enumerate(LEVELS) for name in names}
    sources = [*ROOT.glob("gnnsparse/[a-z]*"), ROOT / "datasets", ROOT / "models"]
    upward_imports = [
        (str(file.relative_to(ROOT)), imported)
        for source in sources
        for file in ([source] if source.suffix == ".py" else source.rglob("*.py"))
        for imported in re.findall(r"^ *from gnnsparse(?:\.| import )(\w+)", file.read_text(), re.MULTILINE)
        if level.get(imported, level["functional"]) > level[source.stem]
    ]
    assert len(sources) > len(LEVELS)
    assert upward_imports == []
