"""What a pack remembers through a file."""

import numpy as np

import zenjit as zj
from tests.api.test_storage import FIXTURE, weights


def test_a_loaded_pack_has_its_operator_and_groups(tmp_path):
    given = weights() | {"filter": zj.prepack(np.ones((3, 3, 2, 4), np.float32), "conv2d", groups=2)}
    zj.save(tmp_path / "weights", given)
    for loaded in zj.load(FIXTURE), zj.load(tmp_path / "weights"):
        names = [name for name in loaded if isinstance(given[name], zj.PackedWeight)]
        assert len(names) >= 2
        for name in names:
            assert (loaded[name]._op, loaded[name]._groups) == (given[name]._op, given[name]._groups)
