import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from formulas import DTYPES, assert_accurate, attention, qkv, scores
from hypothesis import given, settings
from hypothesis import strategies as st

import fusium


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("causal", [False, True, "bottom_right"])
def test_follows_the_formula(device, dtype, causal):
    q, k, v = qkv(device, dtype)
    o, lse = fusium.sdpa(q, k, v, causal=causal, return_lse=True)
    assert (o.dtype, o.stride()) == (dtype, q.stride())
    assert_accurate(o, attention, q, k, v, causal=causal)
    torch.testing.assert_close(lse, scores(q.double(), k.double(), causal).logsumexp(-1).float())


@pytest.mark.parametrize("causal", [False, True, "bottom_right"])
def test_the_reference_is_pytorchs_formula_in_f64(causal):
    q, k, v = qkv(dtype=torch.float64, q_len=90)
    with fusium.engines("reference"):
        o = fusium.sdpa(q, k, v, causal=causal, scale=-4, invert_scale=True)
    torch.testing.assert_close(o, attention(q, k, v, causal=causal, scale=-0.25), rtol=1e-12, atol=1e-12)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_any_shape_in_any_order_in_memory(data):
    def tensor(*shape):
        order = data.draw(st.permutations(range(4)))
        wider = torch.randn([shape[d] + 2 for d in order]).permute([order.index(d) for d in range(4)])
        start = data.draw(st.integers(0, 2))
        return wider[tuple(slice(start, start + size) for size in shape)]

    batch, kv_heads, group = (data.draw(st.integers(1, 3)) for _ in range(3))
    q_len, kv_len, size, v_size = (data.draw(st.integers(1, limit)) for limit in (70, 330, 40, 40))
    causal = data.draw(st.sampled_from([False, True, "bottom_right"]))
    q = tensor(batch, kv_heads * group, q_len, size)
    k, v = tensor(batch, kv_heads, kv_len, size), tensor(batch, kv_heads, kv_len, v_size)
    assert_accurate(fusium.sdpa(q, k, v, causal=causal), attention, q, k, v, causal=causal)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_numpy_arrays_as_people_have_them(dtype):
    q, k, v = (tensor.numpy().astype(dtype) for tensor in qkv())
    expected = fusium.sdpa(q, k, v)
    assert (type(expected), expected.strides) == (np.ndarray, q.strides)
    assert_accurate(torch.from_numpy(expected), attention, *map(torch.from_numpy, (q, k, v)))

    read_only = np.broadcast_to(k, k.shape)
    reversed_in_memory = k[:, :, ::-1].copy()[:, :, ::-1]
    byte_swapped = k.astype(k.dtype.newbyteorder())
    unaligned = np.frombuffer(b"\0" + k.tobytes(), dtype, offset=1).reshape(k.shape)
    for same in (read_only, reversed_in_memory, byte_swapped, unaligned):
        np.testing.assert_array_equal(fusium.sdpa(q, same, v), expected)


def test_other_dlpack_arrays_come_back_as_their_own_kind():
    class Foreign:
        def __init__(self, array):
            self.array = array
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

        def __array_namespace__(self):
            return Foreign

        @staticmethod
        def from_dlpack(array):
            return Foreign(np.from_dlpack(array))

    arrays = [tensor.numpy() for tensor in qkv()]
    np.testing.assert_array_equal(fusium.sdpa(*map(Foreign, arrays)).array, fusium.sdpa(*arrays))


def test_out_sets_the_type_and_strides(device):
    q, k, v = qkv(device, torch.bfloat16)
    out = torch.zeros(2, 4, 64, 53, device=device).mT[:, :, 3:]
    version = out._version
    assert fusium.sdpa(q, k, v, out=out) is out
    assert out._version > version
    assert torch.equal(out.bfloat16(), fusium.sdpa(q, k, v))


def test_a_lazily_negated_view_is_read_as_its_values():
    q, k, v = qkv()
    assert torch.equal(fusium.sdpa(torch._neg_view(q), k, v), fusium.sdpa(-q, k, v))


def test_empty_inputs(device):
    q, k, v = qkv(device)
    assert fusium.sdpa(q[:0], k[:0], v[:0]).shape == (0, 4, 50, 64)
    o, lse = fusium.sdpa(q, k[:, :, :0], v[:, :, :0], return_lse=True)
    assert (o == 0).all()
    assert (lse == -torch.inf).all()


@pytest.mark.parametrize(
    ("change", "code", "message"),
    [
        (lambda q, k, v: {"k": k[..., :3]}, "invalid_argument", "'k' has head size 3; expected 64"),
        (lambda q, k, v: {"k": k.short()}, "invalid_argument", "'k' has elements of type int16"),
        (lambda q, k, v: {"k": k.int()}, "invalid_argument", "'k' is s32; expected f32"),
        (lambda q, k, v: {"v": v.numpy()}, "invalid_argument", "'v' is a ndarray"),
        (lambda q, k, v: {"q": [1.0]}, "invalid_argument", "'q' is a list"),
        (lambda q, k, v: {"causal": "left"}, "invalid_argument", "causal is 'left'"),
        (lambda q, k, v: {"out": q}, "invalid_argument", "overlaps 'q'"),
        (lambda q, k, v: {"out": torch.empty(3)}, "invalid_argument", r"shape \(3\); expected \(2, 4, 50, 64\)"),
        (lambda q, k, v: {"dropout": 2}, "invalid_argument", "dropout is 2; expected a probability"),
        (lambda q, k, v: {"dropout": 0.1, "seed": 0.5}, "invalid_argument", "seed is 0.5; expected an integer"),
        (lambda q, k, v: {"q": q.double(), "k": k.double(), "v": v.double()}, "unsupported", "no f64 attention"),
    ],
)
def test_errors_name_their_cause(change, code, message):
    q, k, v = qkv()
    with pytest.raises(fusium.Error, match=message) as caught:
        fusium.sdpa(**({"q": q, "k": k, "v": v} | change(q, k, v)))
    assert pickle.loads(pickle.dumps(caught.value)).code == code


def test_a_read_only_out_is_refused():
    x = np.ones((4, 4), np.float32)
    out = np.zeros_like(x)
    out.flags.writeable = False
    with pytest.raises(fusium.Error, match="read-only"):
        fusium.sdpa(x, x, x, out=out)


def test_an_unknown_engine_is_refused_at_once():
    with pytest.raises(fusium.Error, match="no engine 'fast'"), fusium.engines(prefer=["fast"]):
        pass


@pytest.mark.parametrize("dynamic", [False, True])
def test_traces_under_torch_compile(dynamic):
    def function(q, k, v):
        o, lse = fusium.sdpa(q, k, v, causal=True, return_lse=True)
        return o + 1, lse, fusium.sdpa(q[0, 0], k[0], v[0])

    inputs = qkv()
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), function(*inputs), rtol=0, atol=0)


def test_numpy_works_without_pytorch_and_after_a_fork():
    script = """
import os, sys
sys.modules["torch"] = None
import numpy as np, fusium
x = np.random.rand(4, 200, 32).astype("f4")
before = fusium.sdpa(x, x, x)
if os.fork() == 0:
    os._exit(int(not np.array_equal(fusium.sdpa(x, x, x), before)))
sys.exit(os.wait()[1])
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "2"}
    assert subprocess.run([sys.executable, "-c", script], env=environment, timeout=60, check=False).returncode == 0


def test_a_length_of_131072(device):
    size, dtype = (128, torch.bfloat16) if device == "cuda" else (8, torch.float32)
    q, k, v = (torch.randn(1, 1, 131072, size, device=device, dtype=dtype) for _ in range(3))
    v += 4  # A long sum of positive numbers.
    o = fusium.sdpa(q, k, v, causal=True)
    assert_accurate(o[:, :, -64:], attention, q[:, :, -64:], k, v, causal="bottom_right")


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["sm90", "sm80"])
@pytest.mark.parametrize("size", [40, 64, 128, 256])
@pytest.mark.parametrize("causal", [False, True])
def test_work_that_fills_the_gpu_many_times(engine, size, causal):
    q, k, v = qkv("cuda", torch.bfloat16, heads=48, kv_heads=16, q_len=1111, kv_len=1111, size=size)
    with fusium.engines(prefer=[engine]):
        assert_accurate(fusium.sdpa(q, k, v, causal=causal), attention, q, k, v, causal=causal)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["sm90", "sm80"])
def test_offsets_past_2_to_the_31_elements(engine):
    x = torch.randn(70, 1, 1 << 19, 64, device="cuda", dtype=torch.float16)
    k = x[:, :, :50]
    with fusium.engines(prefer=[engine]):
        o = fusium.sdpa(x, k, k)
    assert_accurate(o[-1, :, -99:], attention, x[-1, :, -99:], k[-1], k[-1])


@pytest.mark.gpu
def test_runs_on_the_current_stream_and_in_a_cuda_graph():
    q, k, v = qkv("cuda", torch.float16, q_len=1, kv_len=4000)  # Split keys, so it has a workspace.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o = fusium.sdpa(fusium.sdpa(q, k, v), k, v)
    q.normal_()
    graph.replay()
    assert torch.equal(o, fusium.sdpa(fusium.sdpa(q, k, v), k, v))


@pytest.mark.gpu
def test_tensors_on_different_devices_are_refused():
    q, k, v = qkv("cuda")
    with pytest.raises(fusium.Error, match="'k' is on cpu; expected cuda:0"):
        fusium.sdpa(q, k.cpu(), v)
