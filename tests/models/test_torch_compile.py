"""Downloaded models under `torch.compile`, with the backend found by its name."""

import pytest

torch = pytest.importorskip("torch")
T = pytest.importorskip("transformers")
from tests.frontends.torch_tools import fresh_compiler, steps_of  # noqa: E402, F401


def test_distilbert_at_changing_sizes():
    name = "distilbert/distilbert-base-uncased"
    model, tokenizer = T.AutoModel.from_pretrained(name), T.AutoTokenizer.from_pretrained(name)
    fast = torch.compile(model, backend="zenjit")
    for texts in (["The ferry leaves at noon.", "Rain."], ["It is late again today, as ever.", "Why?", "Fog."]):
        given = tokenizer(texts, padding=True, return_tensors="pt")
        torch.testing.assert_close(fast(**given)[0], model(**given)[0], atol=1e-4, rtol=1e-4)
    assert "python" not in steps_of(fast, **given)


def test_resnet50():
    model, x = T.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"), torch.randn(1, 3, 224, 224)
    fast = torch.compile(model, backend="zenjit")
    torch.testing.assert_close(fast(x).logits, model(x).logits, atol=1e-3, rtol=1e-4)
    assert steps_of(fast, x).count("conv2d") == 53
