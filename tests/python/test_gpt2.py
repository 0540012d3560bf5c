"""A pretrained model: its text, and the accuracy rule on its own activations."""

import os
import runpy
from pathlib import Path

import pytest
import torch
from formulas import DTYPES, assert_accurate, attention
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusium
import fusium.torch

ROOT = Path(__file__).parents[2]
MODEL = "openai-community/gpt2"


def capture():
    """Returns the Q, K and V of each layer, for the first 600 tokens of the licence."""
    layers = []

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.scaled_dot_product_attention:
                layers.append([tensor.clone() for tensor in args[:3]])
            return function(*args, **kwargs or {})

    text = " ".join((ROOT / "LICENSE").read_text().split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", truncation=True, max_length=600)
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="sdpa")
    with torch.no_grad(), Recorder():
        model(**tokens)
    return layers


@pytest.fixture(scope="module")
def layers():
    """A machine that cannot download the model can be given a file: torch.save(capture(), path)."""
    path = os.environ.get("FUSIUM_GPT2_ACTIVATIONS")
    return torch.load(path) if path else capture()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_its_activations_meet_the_accuracy_rule(layers, device, dtype):
    for layer in layers if device == "cuda" else layers[::4]:
        q, k, v = (tensor.to(device, dtype) for tensor in layer)
        with fusium.torch.enabled(strict=True):
            o = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        assert_accurate(o, attention, q, k, v, causal=True)
    hopper = device == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    engine = "simd" if device == "cpu" else "sm90" if hopper else "sm80"
    assert fusium.torch.stats().served.keys() == {("sdpa", engine)}


def test_the_example_writes_the_same_text_as_pytorch(capsys):
    example = runpy.run_path(str(ROOT / "examples" / "gpt2.py"))
    assert example["main"](["--device", "cpu", "--tokens", "20"]) == 0
    assert fusium.torch.stats().served == {("sdpa", "simd"): 12 * 20, ("linear", "simd"): (12 * 4 + 1) * 20}
    assert "the same" in capsys.readouterr().out
