"""The errors for invalid arguments."""

import autograd
import numpy as np
import pytest
import scipy.sparse

import fastdrop as fd

X = np.ones((3, 4), "float32")
READ_ONLY = np.frombuffer(bytes(48), "float32").reshape(3, 4)


def make_strided_out(strides):
    return np.ndarray(X.shape, X.dtype, buffer=np.ones(99), offset=64, strides=strides)


# The exception type, a pattern for its message, and the arguments of `dropout_forward`.
INVALID_ARGUMENTS = [
    (ValueError, "p is nan", dict(p=np.nan)),
    (ValueError, "p is -0.1", dict(p=-0.1)),
    (ValueError, "p is 10", dict(p=10)),
    (ValueError, "p is 1000", dict(p=10**400)),
    (ValueError, "keep_prob is 1.5", dict(keep_prob=1.5)),
    (ValueError, "keep_prob is 1e-20.*rounds", dict(keep_prob=1e-20)),
    (ValueError, "mode is 'invert'.*'inverted'", dict(mode="invert")),
    (ValueError, "mode is", dict(mode=["alpha"])),
    (ValueError, "key is -1", dict(key=-1, rng=None)),
    (ValueError, "key is 3402", dict(key=2**128, rng=None)),
    (ValueError, "rng is -1", dict(rng=-1)),
    (ValueError, "axis 1 only once", dict(shared_axes=(1, -1))),
    (ValueError, "no axis 2", dict(shared_axes=2)),
    (ValueError, "no axis -3", dict(shared_axes=[-3])),
    (ValueError, r"bias has shape \(3,\).*\(4,\)", dict(bias=X[:, 0])),
    (ValueError, r"bias has shape \(1, 4\)", dict(bias=X[:1])),
    (ValueError, "x is 0-d", dict(x=X[0, 0], bias=X[0, :1], out=None)),
    (ValueError, r"residual has shape \(4,\)", dict(residual=X[0])),
    (ValueError, r"out has shape \(4, 3\)", dict(out=X.T.copy())),
    (ValueError, "out is read-only", dict(out=READ_ONLY)),
    (ValueError, r"out has strides \(0, 4\)", dict(out=make_strided_out((0, 4)))),
    *[
        (ValueError, "share memory", dict(out=make_strided_out(strides)))
        for strides in [(4, 4), (12, 4), (-4, 8), (16, 2), (15, 4), (24, 16)]
    ],
    (ValueError, "relu.*alpha", dict(relu=True, mode="alpha")),
    (ValueError, "relu.*recompute", dict(relu=True, recompute=True)),
    (TypeError, "both p=0.5 and keep_prob=0.5", dict(p=0.5, keep_prob=0.5)),
    (TypeError, "both rng=.* and key=1", dict(key=1)),
    (TypeError, "p is True", dict(p=True)),
    (TypeError, "p is .*False", dict(p=np.array(False))),
    (TypeError, "p is '0.5'", dict(p="0.5")),
    (TypeError, "p is array", dict(p=np.array([0.1, 0.2]))),
    (TypeError, "keep_prob is .*True", dict(keep_prob=np.True_)),
    (TypeError, "key is 1.0", dict(key=1.0, rng=None)),
    (TypeError, "rng is 'seed'", dict(rng="seed")),
    (TypeError, "shared_axes is 1.5", dict(shared_axes=1.5)),
    (TypeError, "shared_axes is True", dict(shared_axes=(True,))),
    *[
        (TypeError, f"x has dtype {np.dtype(dtype)}.*astype", dict(x=X.astype(dtype)))
        for dtype in ["int64", "uint16", "bool", "complex64", "object"]
    ],
    (TypeError, "x has dtype int", dict(x=[1, 2])),
    (TypeError, "x is a masked array", dict(x=np.ma.array(X))),
    (TypeError, "out is a masked array", dict(out=np.ma.array(X.copy()))),
    (TypeError, r"fd\.dropout\(x\.data, \.\.\.\)", dict(x=scipy.sparse.csr_array(X))),
    (TypeError, "x is a sparse", dict(x=scipy.sparse.coo_matrix(X))),
    (TypeError, "out has dtype float64", dict(out=np.ones((3, 4)))),
    (TypeError, "out is a list", dict(out=X.tolist())),
    (TypeError, "bias has dtype float64", dict(bias=np.ones(4))),
    (TypeError, "residual has dtype float16", dict(residual=X.astype("float16"))),
]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("error", "message", "arguments"),
    INVALID_ARGUMENTS,
    ids=[case[1] for case in INVALID_ARGUMENTS],
)
def test_dropout_rejects_invalid_argument_without_side_effects(error, message, arguments, training):
    rng = np.random.default_rng(0)
    arguments = {"x": X, "rng": rng, "out": np.full_like(X, 7), "training": training} | arguments
    original_out = np.array(arguments["out"])
    with pytest.raises(error, match=message):
        fd.dropout_forward(**arguments)
    assert np.array_equal(arguments["out"], original_out)
    assert rng.random() == np.random.default_rng(0).random()


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, r"fewer than 2\*\*63", lambda: fd.Mask((2**32, 2**31))),
        (ValueError, r"fewer than 2\*\*63", lambda: fd.Mask(1).broadcast_to((2**63,))),
        (ValueError, r"shape is \(3, -1\)", lambda: fd.Mask((3, -1))),
        (TypeError, "shape is 2.0", lambda: fd.Mask((2.0, 3))),
        (ValueError, r"\(3,\) does not broadcast to x", lambda: fd.Mask(3).apply(X)),
        (ValueError, "broadcast to grad", lambda: fd.dropout_backward(X, fd.Mask((1, 3, 4)))),
        (ValueError, "does not broadcast", lambda: fd.Mask(3).broadcast_to((3, 2))),
        (TypeError, "grad has dtype int", lambda: fd.dropout_backward([1], fd.Mask(1))),
        (TypeError, "mask is a ndarray.*from_array", lambda: fd.dropout_backward(X, X > 0)),
        (TypeError, "kept has dtype float32", lambda: fd.Mask.from_array(X, 0.5)),
        (TypeError, "'inverted' scales.*pass p", lambda: fd.Mask.from_array(X > 0)),
        (TypeError, "'alpha' scales.*pass p", lambda: fd.Mask.from_array(X > 0, mode="alpha")),
        (TypeError, "contains a Value.*primitive", lambda: fd.dropout([type("Value", (), {})()])),
        (IndexError, "out of range", lambda: fd.Mask(3)[3]),
        (IndexError, "too many", lambda: fd.Mask(3)[0, 0]),
        (IndexError, "too many", lambda: fd.Mask(3)[..., ...]),
        (TypeError, "ints, slices", lambda: fd.Mask(3)[[0, 1]]),
        (TypeError, "ints, slices", lambda: fd.Mask(3)[np.array([0, 1])]),
        (TypeError, "ints, slices", lambda: fd.Mask(3)[True]),
        (TypeError, r"train\(\) got mode='eval'", lambda: fd.Dropout().train("eval")),
        (ValueError, "mode is", lambda: fd.Dropout(mode="x")),
        (ValueError, "only once", lambda: fd.Dropout(shared_axes=(1, 1))),
        (ValueError, "backend name is 'gpu'.*'portable'", lambda: fd.set_backend("gpu")),
        (ValueError, "thread count n is 0", lambda: fd.set_num_threads(0)),
        (TypeError, "thread count n is 1.5", lambda: fd.set_num_threads(1.5)),
    ],
)
def test_error_message_names_invalid_argument(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_dropout_of_autograd_value_suggests_a_primitive():
    with pytest.raises(TypeError, match=r"x is a ArrayBox from autograd.*primitive"):
        autograd.grad(lambda x: fd.dropout(x).sum())(X)
