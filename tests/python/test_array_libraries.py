"""CuPy's and JAX's arrays, against the same calls on NumPy's."""

import os

import numpy as np
import pytest

import fusium

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # It would take three quarters of the GPU.


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy", reason="CuPy is not installed")


@pytest.fixture
def jax():
    return pytest.importorskip("jax", reason="JAX is not installed; `make test-slow` installs it")


@pytest.fixture(params=["jax-cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("jax-gpu", "cupy"))])
def put(request):
    """Copies a NumPy array into the library."""
    name, _, platform = request.param.partition("-")
    library = request.getfixturevalue(name)
    return library.asarray if name == "cupy" else lambda x: library.device_put(x, library.devices(platform)[0])


def random(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float16)


def fetched(array):
    return (array.get() if hasattr(array, "get") else np.asarray(array)).astype(np.float32)


def assert_same(actual, expected):
    assert np.linalg.norm(fetched(actual) - fetched(expected)) <= 2e-3 * np.linalg.norm(fetched(expected))


def everything(put):
    q, k, v = (put(random(2, heads, 70, 64) + shift) for heads, shift in ((4, 0), (2, 0), (2, 1)))
    lengths = put(np.array([70, 9], np.int32))
    o, lse = fusium.sdpa(q, k, v, kv_lengths=lengths, dropout=0.25, seed=(1 << 40, 3), return_lse=True)
    cache = fusium.quantize(k, "u4", 32)
    weight = put(random(32, 64))
    return [
        *(o, lse, *fusium.merge([o, q], [lse, lse])),
        *(cache.dequantize(), fusium.sdpa(q[:, :, :1], cache, cache)),
        fusium.linear(q, fusium.constant(weight), weight[:, 0], post=["relu"]),
        fusium.conv(q, put(random(8, 4, 3, 3)), padding=1),
    ]


def test_every_function_returns_the_librarys_arrays(put):
    model = put(random(1))
    for actual, expected in zip(everything(put), everything(lambda x: x), strict=True):
        assert (type(actual), actual.device) == (type(model), model.device)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert_same(actual, expected)


def test_bf16(put):
    x = random(16, 64).astype(pytest.importorskip("ml_dtypes", reason="it defines bf16").bfloat16)
    y = fusium.linear(put(x), put(x))
    assert y.dtype == x.dtype
    np.testing.assert_allclose(fetched(y), fetched(x) @ fetched(x).T, rtol=2**-7, atol=1e-4)


def test_jax_arrays_are_never_written_or_traced(jax):
    x = jax.device_put(random(1, 1, 8, 8), jax.devices("cpu")[0])
    with pytest.raises(fusium.Error, match="'out' is a JAX array, which never changes"):
        fusium.sdpa(x, x, x, out=x + 1)
    with pytest.raises(fusium.Error, match="'cache' is a JAX array, which never changes"):
        fusium.store(x + 1, x, np.zeros(1, np.int32))
    with pytest.raises(fusium.Error, match="'q' is being traced"):
        jax.jit(lambda x: fusium.sdpa(x, x, x))(x)


@pytest.mark.gpu
def test_cupy_arrays_in_any_strides_are_read_and_written(cupy):
    q = random(2, 70, 4, 64).swapaxes(1, 2)
    ours = cupy.asarray(q.swapaxes(1, 2)).swapaxes(1, 2)
    o = fusium.sdpa(ours, ours[:, :2], ours[:, 2:, ::-1])
    assert o.strides == ours.strides
    assert_same(o, fusium.sdpa(q, q[:, :2], q[:, 2:, ::-1]))
    cache = cupy.zeros((2, 4, 80, 64), cupy.float16)
    fusium.store(cache, ours, cupy.full(2, 10))
    assert_same(cache[:, :, 10:], q)
    with pytest.raises(fusium.Error, match="'k' is on cpu; expected cuda:0"):
        fusium.sdpa(ours, q, q)


@pytest.mark.gpu
def test_a_call_takes_its_place_on_cupys_current_stream(cupy):
    code = 'extern "C" __global__ void spin() { for (auto end = clock64() + 500000000; clock64() < end;) {} }'
    spin, values = cupy.RawKernel(code, "spin"), cupy.asarray(random(1, 4, 70, 64))
    x = cupy.zeros_like(values)
    expected = fusium.sdpa(values, values, values)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for _ in range(2):  # The first round compiles and allocates, which synchronizes.
            seen = None
            stream.synchronize()
            spin((1,), (1,), ())
            x[...] = values  # Only between here and the next fill does x hold them.
            seen = fusium.sdpa(x, x, x).copy()
            x.fill(0)
        assert not stream.done
        assert_same(seen, expected)


@pytest.mark.gpu
def test_a_call_follows_jaxs_pending_work_and_precedes_its_next(jax):
    @jax.jit
    def late(value, matrix):
        """Fills an array with `value` after tens of milliseconds."""
        for _ in range(24):
            matrix = matrix @ matrix
        return jax.numpy.full((1, 32, 16384, 64), value + matrix[0, 0], jax.numpy.float16)

    least, matrix = jax.jit(jax.numpy.min), jax.numpy.zeros((8192, 8192))
    assert matrix.device.platform == "gpu"
    for value in (1.0, 2.0, 3.0):  # The first round compiles.
        v = late(value, matrix)
        assert float(least(fusium.sdpa(v, v, v))) == pytest.approx(value, rel=2e-3)
