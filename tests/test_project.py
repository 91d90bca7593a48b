"""The shape of the project: its layers, its packaging, its public names and its documentation."""

import ast
import re
import tomllib

import pytest

import zenjit as zj
from tests.support import ROOT, run_python


def sources(folder):
    return [path for path in (ROOT / folder).rglob("*.py") if path.resolve().is_relative_to(ROOT.resolve() / folder)]


def imports(path):
    package = ["zenjit", *path.relative_to(ROOT).parts[:-1]]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            yield from (".".join([*base, *filter(None, [node.module]), alias.name]) for alias in node.names)


@pytest.mark.parametrize(("folder", "below"), [("kernels", ["kernels"]), ("dispatch", ["dispatch", "kernels"])])
def test_imports_run_downward(folder, below):
    ours = {name.split(".")[1] for path in sources(folder) for name in imports(path) if name.startswith("zenjit.")}
    assert sorted(ours) == below


def test_only_the_vocabulary_builds_llvm_ir():
    users = [path for folder in ("kernels", "dispatch") for path in sources(folder) if "llvmlite.ir" in imports(path)]
    assert {path.parent.name for path in users} == {"simd"}


def test_every_package_is_shipped():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {
        path.parent.relative_to(ROOT).parts for top in ("zenjit", "kernels", "dispatch") for path in sources(top)
    }
    assert sorted(listed) == sorted(
        ".".join(parts if parts[0] == "zenjit" else ("zenjit", *parts)) for parts in folders
    )
    assert not (ROOT / "kernels" / "__init__.py").exists()  # transformers would take it for Hugging Face's package


def test_the_public_names_are_declared():
    subpackages = {"dispatch", "kernels", "onnx", "distributed"}  # attributes only because they were imported
    assert {name for name in dir(zj) if not name.startswith("_")} - subpackages == set(zj.__all__)


def test_importing_loads_no_extra():
    script = (
        "import sys; print([m for m in ('onnx', 'dask', 'torch', 'rich', 'matplotlib', 'IPython') if m in sys.modules])"
    )
    assert run_python(script).stdout == "[]\n"


def private_names_in(path):
    """Those in scripts for other processes count too, so this reads the text."""
    public = {*zj.__all__, "onnx", "distributed"}
    text = path.read_text()
    ours = re.findall(r"(?<![\w/-])(?:zenjit|zj)\.(\w+)", text)
    for names in re.findall(r"from zenjit import (\([^)]*\)|.*)", text):
        ours += re.findall(r"(?<!as )\b(?!as\b)\w+", names)
    yield from (name for name in ours if name not in public and not name.startswith("__"))
    yield from re.findall(r"(?<=[\w)\]])\._(?!_|repr_)[a-z]\w*|from zenjit\S* import .*\b_\w+", text)
    yield from re.findall(r"\.(?:why|tile|tasks|kernel|asm|inner_loop|llvm_ir)\b(?!\()|explain\(.*\)\.name", text)
    yield from re.findall(r"\btests\.(?!api\b|support\b)\w+|from tests import .*", text)


def test_the_tests_of_the_api_know_no_private_name_and_no_choice_of_kernel():
    paths = [*sources("tests/api"), *sources("tests/support"), ROOT / "tests" / "conftest.py"]
    found = {path.name: names for path in paths if (names := sorted(set(private_names_in(path))))}
    assert found.pop("internals.py") and not found
