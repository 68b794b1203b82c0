"""Each kernel against the reference in float64, and the reference against autograd."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fastlife.ops import backends, reference
from fastlife_kernels import Epilogue, Norm, _native, blas, cpp
from helpers import error


def check_convolutions(kernels, device, n, height, width, c, k, kernel, stride, pad, experts, activation, masked):
    h, w = ((side + 2 * pad - extent) // stride + 1 for side, extent in zip((height, width), kernel, strict=True))
    big, small = torch.randn(n, height, width, c), torch.randn(n, h, w, k)
    weight = torch.randn(experts, k, *kernel, c) / (c * kernel[0] * kernel[1]) ** 0.5
    expert = torch.randint(experts, (n,)) if experts > 1 else None

    def run(module, up, x, like, epilogue, convert):
        out = convert(torch.full_like(like, torch.nan))
        epilogue = Epilogue(*(convert(v) if isinstance(v, torch.Tensor) else v for v in epilogue))
        module.convolve(
            up,
            convert(x),
            convert(weight),
            out,
            stride,
            pad,
            epilogue,
            None if expert is None else expert.to(out.device),
        )
        return out

    for up, x, like in (False, big, small), (True, small, big):
        bias = None if masked else torch.randn(experts, like.shape[3])
        skip = torch.randn_like(like) if n % 2 else None
        epilogue = Epilogue(bias, activation, 0.2, torch.randn_like(like) if masked else None, skip)
        expected = run(reference, up, x, like, epilogue, torch.Tensor.double)
        assert error(run(kernels, up, x, like, epilogue, lambda t: t.to(device)), expected) < 2e-5
    expected = reference.weight_gradient(big.double(), small.double(), kernel, stride, pad)
    assert error(kernels.weight_gradient(big.to(device), small.to(device), kernel, stride, pad), expected) < 2e-5


SHAPES = [
    (3, 8, 8, 3, 20, (4, 4), 2, 1, 1, "leaky", False),
    (5, 8, 12, 17, 33, (4, 4), 2, 1, 3, "sigmoid", False),
    (4, 16, 16, 32, 64, (4, 4), 2, 1, 1, "leaky", True),
    (2, 7, 9, 5, 6, (3, 3), 2, 1, 2, "tanh", False),
    (2, 6, 5, 1, 3, (5, 2), 1, 1, 1, "leaky", True),
    (7, 1, 1, 130, 70, (1, 1), 1, 0, 4, "leaky", False),
    (1, 4, 4, 9, 1, (4, 4), 1, 0, 1, "leaky", False),
]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_convolutions(where, shape):
    backend, device = where
    check_convolutions(backends.kernels(backends.choose(backend, torch.empty(0, device=device))), device, *shape)


@pytest.fixture(params=_native.instruction_sets())
def instruction_set(request):
    threads = torch.get_num_threads()
    _native.use_instruction_set(request.param)
    yield
    _native.use_instruction_set(_native.instruction_sets()[-1])
    torch.set_num_threads(threads)


EPILOGUES = st.integers(1, 3), st.sampled_from(["leaky", "sigmoid", "tanh"]), st.booleans()


@settings(max_examples=60)
@given(st.data())
def test_cpp_on_any_geometry(instruction_set, data):
    kernel, pad = data.draw(st.tuples(st.integers(1, 5), st.integers(1, 5))), data.draw(st.integers(0, 3))
    sides = [data.draw(st.integers(max(1, extent - 2 * pad), 21)) for extent in kernel]
    n, c, k, stride = (data.draw(st.integers(1, most)) for most in (9, 70, 140, 3))
    torch.set_num_threads(data.draw(st.integers(1, 3)))
    check_convolutions(cpp, "cpu", n, *sides, c, k, kernel, stride, pad, *map(data.draw, EPILOGUES))


@settings(max_examples=60)
@given(st.data())
def test_cpp_on_winograd_shapes(instruction_set, data):
    side, stride = data.draw(st.sampled_from([(4, 2), (3, 2), (3, 1)]))
    h, w, c, k = (data.draw(st.integers(*limits)) for limits in [(3, 33), (3, 13), (8, 80), (1, 140)])
    n = data.draw(st.integers(1, 1 + 4000 // (h * w)))
    torch.set_num_threads(data.draw(st.integers(1, 3)))
    check_convolutions(cpp, "cpu", n, stride * h, stride * w, c, k, (side, side), stride, 1, *map(data.draw, EPILOGUES))


@settings(max_examples=30)
@given(st.data())
def test_cpp_on_tiny_images(instruction_set, data):
    side, stride = data.draw(st.sampled_from([(4, 2), (3, 2), (3, 1)]))
    n, h, w, c, k = (data.draw(st.integers(*limits)) for limits in [(1, 200), (1, 2), (1, 2), (16, 150), (16, 150)])
    torch.set_num_threads(data.draw(st.integers(1, 3)))
    epilogue = map(data.draw, EPILOGUES[1:])
    check_convolutions(cpp, "cpu", n, stride * h, stride * w, c, k, (side, side), stride, 1, 1, *epilogue)


@settings(max_examples=50)
@given(st.data())
def test_cpp_on_the_layer_next_to_the_image(instruction_set, data):
    n, h, eights, sixteens = (data.draw(st.integers(1, most)) for most in (11, 17, 3, 5))
    c, side, stride = data.draw(st.sampled_from([(1, 4, 2), (3, 4, 2), (3, 3, 1), (3, 3, 2), (3, 7, 2)]))
    torch.set_num_threads(data.draw(st.integers(1, 3)))
    geometry = stride * h, stride * 8 * eights, c, 16 * sixteens, (side, side), stride, (side - 1) // 2
    check_convolutions(cpp, "cpu", n, *geometry, *map(data.draw, EPILOGUES))


@pytest.mark.parametrize("window", [(3, 2, 1), (2, 2, 0), (3, 1, 1)], ids=str)
def test_max_pool(where, window):
    backend, device = where
    x = torch.randn(3, 9, 8, 19)
    x[0, 2, 2, 0] = torch.nan
    expected = F.max_pool2d(x.permute(0, 3, 1, 2), *window).permute(0, 2, 3, 1).to(device)
    out = torch.empty(expected.shape, device=device)
    backends.kernels(backends.choose(backend, out)).max_pool(x.to(device), out, *window)
    torch.testing.assert_close(out, expected, equal_nan=True, rtol=0, atol=0)


def check_group_norm(kernels, device, n, pixels, groups, size, silu):
    x, gradient = 3 * torch.randn(2, n, pixels, groups * size) + 5
    (weight, bias), norm = torch.randn(2, groups * size), Norm(groups, 1e-3, silu, 0.2)

    def run(module, convert):
        operands = *map(convert, (x, weight, bias)), norm
        out, statistics = module.group_norm(*operands)
        return out, statistics, *module.group_norm_backward(*operands, statistics, convert(gradient))

    assert max(map(error, run(kernels, lambda t: t.to(device)), run(reference, torch.Tensor.double))) < 2e-5


@pytest.mark.parametrize("shape", [(2, 30, 3, 5, True), (3, 700, 2, 4, False), (1, 1, 1, 40, True)], ids=str)
def test_group_norm(where, shape):
    backend, device = where
    check_group_norm(backends.kernels(backends.choose(backend, torch.empty(0, device=device))), device, *shape)


@settings(max_examples=20)
@given(st.integers(1, 5), st.integers(5, 200), st.integers(1, 9), st.integers(1, 20), st.booleans())
def test_cpp_group_norm_on_any_shape(instruction_set, n, pixels, groups, size, silu):
    torch.set_num_threads(2)
    check_group_norm(cpp, "cpu", n, pixels, groups, size, silu)


MATRICES = {
    "indefinite": lambda a: a + a.mT,
    "of low rank": lambda a: a[:, :, :3] @ a[:, :, :3].mT,
    "graded": lambda a: (b := a * torch.logspace(0, -12, a.shape[1])).mT @ b,
    "diagonal with repeats": lambda a: torch.diag_embed(a[:, 0].round()),
    "zero": torch.zeros_like,
}


@settings(max_examples=40)
@given(st.integers(1, 4), st.integers(1, 70) | st.just(411), st.sampled_from(list(MATRICES)), st.integers(-200, 200))
def test_cpp_eigenvalues(instruction_set, count, n, kind, exponent):
    torch.set_num_threads(3)
    matrices = MATRICES[kind](torch.randn(count, n, n, dtype=torch.float64)) * 10.0**exponent
    expected = reference.eigenvalues(matrices)
    assert (cpp.eigenvalues(matrices) - expected).abs().max() <= 2e-14 * expected.abs().max()


def test_reference_is_a_convolution_and_its_two_gradients():
    big, weight = torch.randn(2, 7, 6, 3, requires_grad=True), torch.randn(1, 5, 3, 3, 3, requires_grad=True)
    small = F.conv2d(big.permute(0, 3, 1, 2), weight[0].permute(0, 3, 1, 2), None, 2, 1).permute(0, 2, 3, 1)
    signal, up, down = torch.randn_like(small), torch.empty_like(big), torch.empty_like(small)
    gradients = torch.autograd.grad(small, (big, weight), signal)
    reference.convolve(False, big, weight, down, 2, 1, Epilogue(), None)
    reference.convolve(True, signal, weight, up, 2, 1, Epilogue(), None)
    found = down, up, reference.weight_gradient(big, signal, (3, 3), 2, 1)
    assert max(map(error, found, (small, *gradients))) < 1e-6


def check_sums(kernels, device, rows, columns):
    x, y = torch.randn(rows, columns) + 1, torch.randn(columns + 3, rows, dtype=torch.float64).T
    x[: rows // 2] = 0
    shift = torch.randn(columns, dtype=torch.float64)
    assert error(kernels.column_sums(x.to(device)), x.double().sum(0)) < 1e-5
    assert error(kernels.gram(x.to(device), shift=shift.to(device)), (x - shift).T @ (x - shift)) < 1e-13
    assert error(kernels.gram(x.to(device), y.to(device)), x.double().T @ y) < 1e-13


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (70, 3), (35, 131), (9000, 5)])
def test_sums(where, rows, columns):
    check_sums(backends.kernels(backends.choose(where[0], torch.empty(0, device=where[1]))), where[1], rows, columns)


@settings(max_examples=20)
@given(st.integers(1, 600), st.integers(1, 450))
def test_cpp_sums_on_any_shape(instruction_set, rows, columns):
    torch.set_num_threads(2)
    check_sums(cpp, "cpu", rows, columns)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("columns", [1, 300, 777, 2500])
def test_gram_in_bands(device, columns):
    x, shift = torch.randn(20, columns), torch.randn(columns, dtype=torch.float64)
    assert error(blas.symmetric_gram(x.to(device), shift.to(device)), reference.gram(x, shift=shift)) < 1e-13


def test_cpp_keeps_nan_and_saturates(instruction_set):
    x, out = torch.tensor([torch.nan, -1e30, 1e30, 0]).view(4, 1, 1, 1), torch.empty(4, 1, 1, 1)
    cpp.convolve(False, x, torch.ones(1, 1, 1, 1, 1), out, 1, 0, Epilogue(activation="sigmoid"), None)
    torch.testing.assert_close(out, x.sigmoid(), equal_nan=True)


@pytest.mark.parametrize(
    "fault",
    [
        {"x": torch.zeros(2, 8, 8, 4)},
        {"x": torch.zeros(3, 8, 8, 3)},
        {"x": torch.zeros(2, 8, 8, 6)[..., ::2]},
        {"x": torch.zeros(2, 8, 8, 3).double()},
        {"x": torch.zeros(2, 8, 8)},
        {"out": torch.zeros(2, 5, 4, 5)},
        {"weight": torch.zeros(0, 5, 4, 4, 3)},
        {"stride": 0},
        {"pad": -1},
        {"pad": 2**62},
        {"epilogue": Epilogue(bias=torch.zeros(1, 5))},
        {"epilogue": Epilogue(mask=torch.zeros(2, 4, 4, 4))},
        {"epilogue": Epilogue(skip=torch.zeros(2, 4, 4, 4))},
        {"expert": None},
        {"expert": torch.tensor([0, 2])},
        {"expert": torch.tensor([-1, 0])},
        {"expert": torch.tensor([0])},
        {"expert": torch.tensor([0, 1], dtype=torch.int32)},
    ],
    ids=lambda fault: next(iter(fault)),
)
def test_cpp_turns_wrong_arguments_into_errors(fault):
    arguments = {"x": torch.zeros(2, 8, 8, 3), "weight": torch.zeros(2, 5, 4, 4, 3), "out": torch.ones(2, 4, 4, 5)}
    arguments |= {"stride": 2, "pad": 1, "epilogue": Epilogue(), "expert": torch.tensor([1, 0])}
    cpp.convolve(False, **arguments)
    assert not arguments["out"].any()
    with pytest.raises((ValueError, IndexError)):
        cpp.convolve(False, **arguments | fault)
