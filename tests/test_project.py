"""The shape of the project: its layers, its packaging, its public names and its documentation."""

import ast
import graphlib
import re
import tomllib

import zenjit as zj
from tests.support import ROOT, run_python


def sources(folder):
    return [path for path in (ROOT / folder).rglob("*.py") if path.resolve().is_relative_to(ROOT.resolve() / folder)]


def name_of(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(parts if parts[0] == "zenjit" else ("zenjit", *parts)).removesuffix(".__init__")


PATHS = {name_of(path): path for top in ("zenjit", "kernels", "dispatch") for path in sources(top)}
TREES = {name: ast.parse(path.read_text()) for name, path in PATHS.items()}

# Lowest first. A module belongs to the longest name that it lies under, and imports from no later line.
LAYERS = [
    "kernels.simd",
    "kernels.lang",
    "kernels.formats",
    "kernels",
    "dispatch dispatch.machine",
    "dispatch.runtime",
    "dispatch.program",
    "dispatch.planners",
    "_tensors.arrays _tensors.dlpack _ipython _keys _options _pickles",
    "_call _checks _lookalikes",
    "_tensors",
    "_chains _ops",
    "_custom _files formats integer post simd",
    "_graph",
    "_cluster _njit distributed hls4ml onnx torch",
    "_tools genomics testing",
]


def under(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def layer(module):
    homes = {home: i for i, line in enumerate(LAYERS) for home in line.split() if under(module, f"zenjit.{home}")}
    return homes[max(homes, key=len)]


def imported_names(module):
    """Wherever the statement stands, so those in functions and under TYPE_CHECKING count too."""
    package = module.split(".") if PATHS[module].stem == "__init__" else module.split(".")[:-1]
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            yield from (".".join([*base, *filter(None, [node.module]), alias.name]) for alias in node.names)


def imported_modules(module):
    names = (name for name in imported_names(module) if under(name, "zenjit"))
    return {name if name in PATHS else name.rpartition(".")[0] for name in names}


def users_of(library):
    return {module for module in PATHS if any(under(name, library) for name in imported_names(module))}


def test_no_imports_run_in_a_circle():
    graphlib.TopologicalSorter({module: imported_modules(module) for module in PATHS}).prepare()


def test_imports_run_downward():
    inner = sorted(PATHS.keys() - {"zenjit", "zenjit.__main__"})
    upward = [
        (module, used)
        for module in inner
        for used in imported_modules(module)
        if (not under(module, "zenjit._tools") if used == "zenjit" else layer(used) > layer(module))
    ]
    assert not upward


def test_only_the_language_uses_numbas_insides():
    users = users_of("numba.core") | {module for module, tree in TREES.items() if "numba.core" in ast.unparse(tree)}
    assert users and all(under(module, "zenjit.kernels.lang") for module in users), users


def test_only_the_vocabulary_and_the_language_build_llvm_ir():
    assert {module.rpartition(".")[0] for module in users_of("llvmlite.ir")} == {
        "zenjit.kernels.simd",
        "zenjit.kernels.lang",
    }


def words_of_code(tree):
    """Names and strings, without docstrings."""
    prose = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if node not in prose:
            yield from (value for _, value in ast.iter_fields(node) if isinstance(value, str))


def test_only_the_vocabulary_names_an_x86_feature():
    feature = re.compile(r"(?<![a-z])(avx|s?sse\d|vnni|f16c|amx|bmi\d)", re.IGNORECASE)
    found = {module: [*filter(feature.search, words_of_code(tree))] for module, tree in TREES.items()}
    assert found["zenjit.kernels.simd.x86"]
    found["zenjit.dispatch.machine.isa"].remove("ENABLE_AVX")  # a setting of Numba's
    assert not {module: words for module, words in found.items() if words and not under(module, "zenjit.kernels.simd")}


def test_one_module_knows_the_operating_system():
    marks = re.compile(r"sys\.platform|os\.name|hasattr\(os\b|CDLL|WinDLL|windll|/proc/|/sys/")
    users = {module for module, tree in TREES.items() if marks.search(ast.unparse(tree))}
    assert users == {"zenjit.dispatch.machine.system", "zenjit.kernels.lang.digests"}  # the last only for its keys


def test_only_the_tensors_reach_into_a_tensor():
    users = {module for module, tree in TREES.items() if {"_arrays", "_layout", "_ready"} & set(words_of_code(tree))}
    assert users and all(under(module, "zenjit._tensors") for module in users), users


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
    subpackages = {"dispatch", "kernels", "hls4ml", "onnx", "torch", "distributed"}  # attributes once imported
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
    yield from re.findall(
        r"(?<!zj)(?<!simd)\.(?:why|tile|tasks|kernel|asm|inner_loop|llvm_ir)\b(?!\()|explain\(.*\)\.name", text
    )
    yield from re.findall(r"\btests\.(?!api\b|support\b)\w+|from tests import .*", text)


def test_the_tests_of_the_api_know_no_private_name_and_no_choice_of_kernel():
    paths = [*sources("tests/api"), *sources("tests/support"), ROOT / "tests" / "conftest.py"]
    found = {path.name: names for path in paths if (names := sorted(set(private_names_in(path))))}
    assert found.pop("internals.py") and not found
