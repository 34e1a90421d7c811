"""The `batch_axis` argument of `fd.predict`."""

import numpy as np
import pytest
from helpers import make_normal
from small_network import run_network

import fastdrop as fd


def test_batch_axis_makes_row_independent_of_batch():
    rows = make_normal((9, 2), "float64")
    all_rows = fd.predict(run_network, rows, batch_axis=0, rng=4).mean
    two_rows = fd.predict(run_network, rows[6:8], batch_axis=0, rng=4).mean
    np.testing.assert_allclose(two_rows, all_rows[6:8], rtol=1e-13)


@pytest.mark.parametrize("rows", [1, 2, 3, 4])
def test_batch_axis_does_not_share_weight_axis_of_batch_length(rows):
    x, w = make_normal((rows, 3), "float64"), make_normal((3, 3), "float64", 1)
    result = fd.predict(lambda x: x @ fd.dropout(w, 0.5), x, method="exact", batch_axis=0)
    np.testing.assert_allclose(result.var, (x * x) @ (w * w))
    both = fd.predict(lambda x: fd.dropout(x) @ fd.dropout(w), x, method="exact", batch_axis=0)
    assert both.networks == 2 ** (3 + 9)
    np.testing.assert_allclose(both.var, 3 * (x * x) @ (w * w))


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"x": x, "scale": 2}, np.ndarray.tolist])
def test_batch_axis_is_found_after_transpose(wrap):
    def model(inputs):
        x = np.asarray(inputs["x"] if isinstance(inputs, dict) else inputs)
        return fd.dropout(x.T).T

    result = fd.predict(model, wrap(np.ones((4, 4))), batch_axis=0, keep_samples=True, rng=0)
    assert (result.samples == result.samples[:, :1]).all()
    assert (result.samples != result.samples[:, :, :1]).any()
