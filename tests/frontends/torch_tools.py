"""What the tests of the PyTorch backend share."""

import pytest
import torch

import zenjit as zj
from zenjit.torch._backend import backend


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def compiled(model, **keywords):
    return torch.compile(model, backend=backend, **keywords)


def steps_of(function, *arguments, **keywords):
    with zj.profile() as profile:
        function(*arguments, **keywords)
    return [record.op for record in profile.records]
