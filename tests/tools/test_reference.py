"""docs/api.md is made from the docstrings, and they describe every public name and parameter."""

import ast
import inspect
import re

import zenjit as zj
from docs import generate
from tests.support import ROOT

PAGE = ROOT / "docs" / "api.md"


def public_paths():
    for name in [*zj.__all__, "onnx", "distributed", "hls4ml"]:
        item = getattr(zj, name)
        if inspect.ismodule(item):
            yield from (f"{name}.{inner}" for inner in item.__all__)
        elif item is zj.weight_cache:
            yield from (f"{name}.{method}" for method in generate.methods(type(item)))
        elif item is not zj.bfloat16:
            yield name


def described(item):
    """The words in its docstring's code spans, and the parameters of whatever it refers the reader to."""
    text = " ".join((item.__doc__ or "").split())
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", text))))
    if text.endswith(generate.SHARED_KEYWORDS):
        words |= listed(zj)
    for other in re.findall(r"parameters are those of `(\w+)`", text):
        words |= {p.name for p in generate.parameters(getattr(zj, other, None) or getattr(zj.genomics, other))}
    return words


def listed(item):
    return set(re.findall(r"^ *- `(\w+)`: ", item.__doc__, re.MULTILINE))


def undescribed(item, called=True):
    properties = [name for name, member in vars(item).items() if isinstance(member, property) and name[0] != "_"]
    names = [p.name for p in generate.parameters(item)] if called else []
    return [name for name in names + properties if name not in described(item)]


def test_the_page_is_up_to_date():
    assert PAGE.read_text() == generate.rewritten(PAGE), "run `make docs`; a released signature may only grow"


def test_every_public_name_has_one_heading():
    assert sorted(re.findall(r"^### (.*)", PAGE.read_text(), re.MULTILINE)) == sorted(public_paths())


def test_every_parameter_is_described():
    missing = {}
    for path in public_paths():
        item = generate.public(path)
        missing[path] = undescribed(item, called=path not in generate.ONLY_RETURNED)
        missing |= {f"{path}.{name}": undescribed(method) for name, method in generate.methods(item).items()}
    assert {path: names for path, names in missing.items() if names} == {}


def test_a_parameter_that_is_described_nowhere_is_found():
    def pool(x, kernel_size, size, dtype, out):
        """The `kernel_size` of `x`, of any size. For the shared keywords, see `help(zenjit)`."""

    def bare(x, out):
        """`x` again."""

    assert (undescribed(pool), undescribed(bare)) == (["size"], ["out"])


def test_every_option_is_described():
    assert listed(zj.options) == set(zj.get_options())
    source = ast.parse((ROOT / "zenjit" / "torch" / "_table.py").read_text())  # importing it would need PyTorch
    (options,) = (node for node in source.body if getattr(node, "name", "") == "Options")
    assert listed(zj.torch) == {field.target.id for field in options.body}
