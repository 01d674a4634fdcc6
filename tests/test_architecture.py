"""What import-linter cannot see."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pmjoint

PACKAGE = Path(pmjoint.__file__).parent
OF_PYTHON = {"_replace", "_asdict", "_make"}


def test_no_layer_reads_anothers_private_attributes():
    defined, read = {}, set()
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef):
                defined.setdefault(layer, set()).add(node.name)
            elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                defined.setdefault(layer, set()).add(node.target.id)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                defined.setdefault(layer, set()).add(node.attr)
            elif isinstance(node, ast.Attribute) and node.attr[:1] == "_" != node.attr[1:2]:
                read.add((layer, node.attr))
    assert len(read) > 50
    assert not {(layer, name) for layer, name in read if name not in defined[layer] | OF_PYTHON}


def test_importing_leaves_the_garbage_collector_and_pymc_alone():
    code = "import gc, sys; gc.disable = gc.enable = gc.freeze = None; import pmjoint; "
    code += "assert 'pymc' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_public_signature_can_be_shown():
    public = [getattr(pmjoint, name) for name in pmjoint.__all__]
    classes = [each for each in public if inspect.isclass(each)]
    members = [member for each in classes for member in vars(each).items()]
    calls = [call for name, call in members if name == "__init__" or not name.startswith("_")]
    shown = [str(inspect.signature(call)) for call in calls + public if inspect.isfunction(call)]
    assert any("pymc_model" in text for text in shown)
