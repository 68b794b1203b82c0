import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastlife import InputError, ops
from helpers import error


def oracle(x, y):
    """In float64 by SciPy, from the QR factors of the centred rows. Returns the distance and the sum of the traces."""
    x, y = (np.asarray(v, np.float64) for v in (x, y))
    p, q = (scipy.linalg.qr((v - v.mean(0)) / np.sqrt(len(v) - 1), mode="economic")[1] for v in (x, y))
    traces = (p**2).sum() + (q**2).sum()
    return ((x.mean(0) - y.mean(0)) ** 2).sum() + traces - 2 * scipy.linalg.svdvals(p @ q.T).sum(), traces


def features(rows, columns, kind):
    x = torch.randn(rows, columns)
    return {
        "full": lambda: x * torch.rand(columns) + 0.3,
        "low rank": lambda: torch.randn(rows, 3) @ torch.randn(3, columns),
        "repeated": lambda: x[:, torch.arange(columns) // 3],
        "dead": lambda: x.relu() * (torch.arange(columns) % 4 > 0),
        "decaying": lambda: (x * torch.logspace(0, -9, columns)) @ torch.linalg.qr(torch.randn(columns, columns))[0],
        "constant": lambda: torch.ones(rows, columns),
    }[kind]()


KINDS = ["full", "low rank", "repeated", "dead", "decaying", "constant"]


def check(x, y, backend="auto", device="cpu"):
    expected, traces = oracle(x, y)
    found = ops.frechet_distance(x.to(device), y.to(device), backend)
    assert (found.dtype, found.shape) == (torch.float64, ())
    assert found >= 0
    assert abs(float(found) - expected) <= 1e-6 * traces + 1e-12 * expected


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("n", "m", "d"), [(21, 33, 70), (90, 75, 19), (120, 9, 40)])
def test_matches_the_oracle(where, kind, n, m, d):
    check(features(n, d, kind), features(m, d, kind), *where)


@settings(max_examples=80)
@given(st.integers(2, 400), st.integers(2, 400), st.integers(1, 260), st.sampled_from(KINDS), st.sampled_from(KINDS))
def test_matches_the_oracle_on_any_shape(n, m, d, first, second):
    check(features(n, d, first), features(m, d, second))


def test_matches_the_matrix_square_root():
    x, y = features(300, 20, "full").double(), features(200, 20, "full").double()
    a, b = np.cov(x.T), np.cov(y.T)
    expected = (x.mean(0) - y.mean(0)).square().sum() + np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b).real)
    assert error(ops.frechet_distance(x, y), expected) < 1e-9


def test_orthogonal_pairs_are_exactly_four_apart(where):
    x, y = (torch.tensor(rows, device=where[1]) for rows in ([[1, 0, 0], [-1, 0, 0]], [[0, 1, 0], [0, -1, 0]]))
    assert float(ops.frechet_distance(x, y, where[0])) == pytest.approx(4, abs=1e-14)


def test_ten_samples_of_2048_features():
    check(torch.randn(10, 2048), torch.randn(10, 2048))


@pytest.mark.parametrize("kind", KINDS[:-1])
@pytest.mark.parametrize("rows", [50, 900])
def test_a_set_against_itself(kind, rows):
    x = features(rows, 300, kind)
    assert 0 <= ops.frechet_distance(x, x) < 1e-6 * x.var(0).sum()


@pytest.mark.parametrize("rows", [12, 80])
def test_a_common_shift_changes_nothing(where, rows):
    x, y = (features(rows, 30, "full").double().to(where[1]) for _ in range(2))
    assert error(ops.frechet_distance(x + 1000, y + 1000, where[0]), ops.frechet_distance(x, y, where[0])) < 1e-8


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(1, 4), "at least 2 samples"),
        (torch.full((5, 4), torch.nan), "NaN"),
        (torch.tensor([[torch.inf] * 4, [0] * 4]), "infinity"),
        (torch.ones(5, 3), "3 features"),
        (torch.ones(5), "matrix"),
        (torch.ones(0, 4), "matrix"),
    ],
)
def test_errors_name_the_cause(x, message):
    with pytest.raises(InputError, match=message):
        ops.frechet_distance(x, torch.randn(5, 4))


@settings(max_examples=25)
@given(st.integers(1, 200))
def test_moments_do_not_depend_on_the_batch_size(batch):
    x, y = torch.randn(150, 12) + 50, torch.randn(40, 12)
    moments = sum(map(ops.Moments.of, x.split(batch)))
    assert moments.count == 150
    assert error(moments.covariance, np.cov(x.double().T)) < 1e-12
    assert error(ops.frechet_distance(moments, y), oracle(x, y)[0]) < 1e-9


def test_index(where):
    backend, device = where
    sets, query = [features(n, 24, "full") + 0.1 * i for i, n in enumerate([10, 60, 15, 90])], features(18, 24, "full")
    index = ops.FrechetIndex(backend)
    assert [index.add(x.to(device)) for x in sets] == [0, 1, 2, 3]
    expected = [oracle(x, query)[0] for x in sets]
    assert error(index.distances(query.to(device)), expected) < 1e-7
    assert index.nearest(query.to(device)) == (np.argmin(expected), pytest.approx(min(expected)))


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(2, 60), st.sampled_from(KINDS)), min_size=2, max_size=9))
def test_nearest_is_exact(shapes):
    index, (query, *sets) = ops.FrechetIndex(), [features(n, 25, kind) for n, kind in shapes]
    for x in sets:
        index.add(x)
    distances = index.distances(query)
    assert index.nearest(query) == (distances.argmin(), distances.min())


def test_index_keeps_its_own_copy_and_refuses_to_search_nothing():
    index, x = ops.FrechetIndex(), torch.randn(5, 9).double()
    with pytest.raises(InputError, match="empty"):
        index.nearest(x)
    index.add(x)
    query = x.clone()
    x.mul_(9)
    assert index.nearest(query)[1] < 1e-6
