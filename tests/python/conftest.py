import pytest
import torch

import fusium
import fusium.torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and "cuda:0" not in fusium.devices():
        pytest.skip("there is no GPU here")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    fusium.torch.reset_stats()
    yield
    fusium.torch.disable()


@pytest.fixture
def exact_f32():
    """Stock convolution uses TF32 by default, and Fusium follows it."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
