"""PyTorch's own samples of the operators, with and without the drop-in."""

import functools

import pytest
import torch
from dropin import assert_like_stock, served, with_gradients
from torch.utils._pytree import tree_leaves

import fusium.torch

pytestmark = pytest.mark.slow
CONVOLUTIONS = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]


def info_of(name):
    from torch.testing._internal.common_methods_invocations import op_db  # noqa: PLC0415 (it takes seconds)

    return next(info for info in op_db if info.name == f"nn.functional.{name}")


@pytest.mark.parametrize("name", ["linear", *CONVOLUTIONS, "scaled_dot_product_attention"])
def test_results_and_gradients(name):
    function = getattr(torch.nn.functional, name)
    for sample in info_of(name).sample_inputs("cpu", torch.float32, requires_grad=True):
        if sample.kwargs.get("dropout_p"):
            continue  # The masks differ.
        tensors = [leaf for leaf in tree_leaves((sample.input, sample.args)) if isinstance(leaf, torch.Tensor)]
        tensors = [tensor.detach().div(8).requires_grad_() for tensor in tensors]
        call = functools.partial(function, *tensors, **sample.kwargs)
        # The layout of attention's gradients differs between PyTorch's own backends.
        assert_like_stock(
            lambda f=call, t=tensors: with_gradients(f(), *t), tolerance=1e-3, strides="attention" not in name
        )
    assert served()


@pytest.mark.parametrize("name", CONVOLUTIONS[:3])
def test_errors(name):
    info = info_of(name)
    for case in info.error_inputs("cpu"):
        sample = case.sample_input
        with fusium.torch.enabled(), pytest.raises(case.error_type, match=case.error_regex):
            info(sample.input, *sample.args, **sample.kwargs)
