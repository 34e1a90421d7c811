"""Models and arguments that `fd.predict` must reject."""

from itertools import count

import numpy as np
import pytest
from helpers import make_normal
from scipy.special import softmax
from small_network import X, run_network

import fastdrop as fd


def depend_on_pass_index(model):
    passes = count()
    return lambda x: model(x, next(passes))


@pytest.mark.parametrize(
    ("error", "message", "model", "options"),
    [
        (ValueError, "method is 'mc'", run_network, dict(method="mc")),
        (ValueError, "average is 'median'", run_network, dict(average="median")),
        (ValueError, "samples is 0", run_network, dict(samples=0)),
        (TypeError, "samples is 2.5", run_network, dict(samples=2.5)),
        (ValueError, "batch_axis is 1", run_network, dict(batch_axis=1)),
        (ValueError, "ran no dropout", softmax, {}),
        (ValueError, "ran no dropout", softmax, dict(method="scale")),
        (ValueError, "at most 20.*21", lambda x: fd.dropout(np.ones(21)), dict(method="exact")),
        (
            ValueError,
            "changed",
            depend_on_pass_index(lambda x, i: fd.dropout(x, 0.5 - i / 9)),
            dict(method="exact"),
        ),
        (
            ValueError,
            "changed",
            depend_on_pass_index(lambda x, i: x if i else fd.dropout(x)),
            dict(method="exact"),
        ),
        (ValueError, "one shape", depend_on_pass_index(lambda x, i: fd.dropout(x)[: i + 1]), {}),
        (ValueError, "geometric.*softmax", fd.dropout, dict(average="geometric")),
        (ValueError, "one structure", depend_on_pass_index(lambda x, i: {i: fd.dropout(x)}), {}),
        (ValueError, "in a tuple", lambda x: [fd.dropout(x), x[:1]], {}),
        (TypeError, "NoneType with no array", lambda x: [fd.dropout(x), None][1], {}),
        (TypeError, r"output\[1\] has dtype", lambda x: (fd.dropout(x), "text"), {}),
        (TypeError, "class_axis is 0.5", run_network, dict(class_axis=0.5)),
        (ValueError, "batch of 3.*shared_axes", lambda x: fd.dropout(x) + X, dict(batch_axis=0)),
        (TypeError, "complex", lambda x: fd.dropout(x) * 1j, {}),
        (RuntimeError, "inside predict", lambda x: fd.predict(run_network, x).mean, {}),
    ],
)
def test_predict_rejects_invalid_call(error, message, model, options):
    with pytest.raises(error, match=message):
        fd.predict(model, X, **options)


@pytest.mark.parametrize("output", [[0.5, 0.6], [1.5, -0.5], [1.0], [np.nan, 1], [0.5, 0.5 + 1e-7]])
@pytest.mark.parametrize("statistic", ["entropy", "mutual_information"])
def test_entropies_require_probabilities(output, statistic):
    result = fd.predict(lambda x: fd.dropout(x, 0), np.array(output))
    with pytest.raises(ValueError, match=f"{statistic} needs class probabilities"):
        getattr(result, statistic)


def test_entropy_error_mentions_class_axis():
    result = fd.predict(lambda x: softmax(fd.dropout(x), 1), make_normal((2, 3, 4)))
    assert result.samples is None
    with pytest.raises(ValueError, match="pass their class_axis"):
        result.entropy  # noqa: B018


@pytest.mark.parametrize(
    ("error", "message", "samples", "options"),
    [
        (ValueError, "samples is empty", [], {}),
        (ValueError, "one shape", [[1.0], [1.0, 2.0]], {}),
        (TypeError, "real numbers", ["text"], {}),
        (ValueError, r"shape \(2, 1\).*class_axis=None", np.ones((3, 2, 1)), dict(logits=True)),
        (ValueError, "geometric.*logits=True", [[1.0, 2.0]], dict(average="geometric")),
    ],
)
def test_from_samples_rejects_invalid_call(error, message, samples, options):
    with pytest.raises(error, match=message):
        fd.Prediction.from_samples(samples, **options)
