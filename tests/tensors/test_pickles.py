"""New pickles name one function of zenjit, so that any module can move."""

import io
import pickle

import pytest

from tests.api.test_release_files import post_ops, quantized, signed
from zenjit import prepack


class Recording(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith("zenjit"):
            self.ours.add(f"{module}.{name}")
        return super().find_class(module, name)


@pytest.mark.parametrize("name", ["array", "pack", "add", "clip", "quantize", "custom"])
def test_a_pickle_names_only_restore(name):
    makers = {"array": lambda: quantized()["groups"], "pack": lambda: prepack(signed(3, 16))}
    value = makers[name]() if name in makers else post_ops()[name][0]
    reader = Recording(io.BytesIO(pickle.dumps(value)))
    reader.ours = set()
    assert repr(reader.load()) == repr(value)
    assert reader.ours == {"zenjit._pickles.restore"}
