"""Private torch interfaces are used only in gnnsparse/_torch_compat.py."""

import ast
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from gnnsparse import _torch_compat

ROOT = Path(__file__).parents[1]
COMPAT_PATH = ROOT / "gnnsparse" / "_torch_compat.py"
SOURCE_PATHS = [
    ROOT / "train.py",
    *(path for name in ("gnnsparse", "models", "datasets") for path in (ROOT / name).rglob("*.py")),
]
TORCH_OBJECTS = [
    torch.ones(1),
    nn.Module(),
    nn.modules.module,
    nn.modules.batchnorm,
    nn.modules.lazy.LazyModuleMixin,
    torch.optim.Optimizer,
    torch.autograd.Function,
    forward_ad,
]


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


# Attributes that identify a private interface on an object of unknown type.
PRIVATE_ATTRIBUTES = {name for instance in TORCH_OBJECTS for name in dir(instance) if is_private(name)}
PRIVATE_MODULE_METHODS = {name for name in dir(nn.Module) if is_private(name)}


def get_root_name(node):
    while isinstance(node, ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def find_private_uses(source):
    """The line numbers and names of the private torch interfaces in `source`."""
    nodes, torch_names, uses = list(ast.walk(ast.parse(source))), set(), set()
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            parts = (
                f"{node.module}.{alias.name}".split(".") if isinstance(node, ast.ImportFrom) else alias.name.split(".")
            )
            if parts[0] == "torch":
                torch_names.add(alias.asname or alias.name.split(".")[0])
                uses.update((node.lineno, part) for part in parts if is_private(part))
    # A class may have a private attribute of its own with the name of one of torch's, such as `_indices`.
    assigned = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own_attributes = (assigned | defined) - set(dir(nn.Module()))
    for node in nodes:
        match node:
            case ast.Attribute(value=owner, attr=name) if is_private(name):
                is_own = get_root_name(owner) == "self" and isinstance(owner, ast.Name) and name in own_attributes
                if get_root_name(owner) in torch_names or (name in PRIVATE_ATTRIBUTES and not is_own):
                    uses.add((node.lineno, name))
            case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[owner, ast.Constant(value=str(name)), *_]):
                if is_private(name) and (get_root_name(owner) in torch_names or name in PRIVATE_ATTRIBUTES):
                    uses.add((node.lineno, name))
            case ast.ClassDef(bases=[_, *_], body=body):
                methods = [member for member in body if isinstance(member, ast.FunctionDef)]
                uses.update((method.lineno, method.name) for method in methods if method.name in PRIVATE_MODULE_METHODS)
    return sorted(uses)


def test_no_other_source_file_uses_a_private_torch_interface():
    assert COMPAT_PATH in SOURCE_PATHS

    uses = [
        f"{path.relative_to(ROOT)}:{line}: {name}"
        for path in SOURCE_PATHS
        if path != COMPAT_PATH
        for line, name in find_private_uses(path.read_text(encoding="utf-8"))
    ]

    assert not uses, "move these to gnnsparse/_torch_compat.py:\n" + "\n".join(uses)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch; torch._foreach_add_(a, 1)", ["_foreach_add_"]),
        ("import torch; torch.ops.aten._unsafe_view(a, b)", ["_unsafe_view"]),
        ("import torch.nn.functional as F; F._pad(a)", ["_pad"]),
        ("from torch.utils._pytree import tree_map", ["_pytree"]),
        ("from torch.utils import _pytree as pytree", ["_pytree"]),
        ("import torch; getattr(torch, '_C')", ["_C"]),
        ("tensor._version, self.layer._forward_hooks", ["_forward_hooks", "_version"]),
        ("self._buffers = {}", ["_buffers"]),
        ("class Layer(Module):\n  def _apply(self): ...", ["_apply"]),
        ("self._indices = a; self._indices, fields._replace(b=1)", []),
        ("import torch; torch.__version__", []),
    ],
)
def test_private_interface_detection(source, expected):
    assert [name for _, name in find_private_uses(source)] == expected


@pytest.mark.parametrize("is_global", [False, True], ids=["own", "global"])
@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_has_hooks_detects_all_hook_types(kind, is_global):
    module = nn.Identity()
    register = (
        getattr(nn.modules.module, f"register_module_{kind}_hook")
        if is_global
        else getattr(module, f"register_{kind}_hook")
    )

    with register(lambda *_: None):
        assert _torch_compat.has_hooks(module)

    assert not _torch_compat.has_hooks(module)


def test_forward_ad_level_is_current_in_compiled_code():
    compiled = torch.compile(lambda x: x + _torch_compat.get_forward_ad_level(), fullgraph=True, backend="eager")

    outside = compiled(torch.zeros(()))
    with forward_ad.dual_level():
        inside = compiled(torch.zeros(()))

    assert (outside.item(), inside.item()) == (-1, 0)
