"""`predict_batches` on data loaders and other iterables."""

import numpy as np
import pytest
import torch
from predict_helpers import FunctionModule, X, compute_evaluation_output, get_state
from stochastic_models import MODELS, Block
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import fastdrop as fd
import fastdrop.torch as fdt

FEATURES = torch.randn(10, 8, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("vectorize", [False, True])
@pytest.mark.parametrize("average", ["arithmetic", "geometric"])
def test_predict_batches_concatenates_all_statistics(vectorize, average):
    model = MODELS["Dropout"](0.3)
    loader = DataLoader(TensorDataset(FEATURES, torch.arange(10)), batch_size=4)
    initial_state = get_state(model)
    result = fdt.predict_batches(
        lambda batch: {"logits": model(batch[0])},
        loader,
        logits=True,
        average=average,
        keep_samples=True,
        vectorize=vectorize,
    )["logits"]
    assert get_state(model) == initial_state
    assert (result.networks, result.samples.shape) == (20, (20, 10, 8))
    assert result.var.all()
    expected = fd.Prediction.from_samples(result.samples, average=average)
    for name in ["mean", "var", "entropy", "mutual_information"]:
        np.testing.assert_allclose(getattr(result, name), getattr(expected, name), atol=1e-12)


def test_predict_batches_keeps_row_order_and_running_statistics():
    model = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(1e-12))
    prediction = fdt.predict_batches(model, iter(FEATURES.split([3, 0, 6, 1])))
    expected = compute_evaluation_output(model, FEATURES)
    np.testing.assert_allclose(prediction.mean, expected, atol=1e-6)


def test_predict_batches_selects_modes_once_per_shape():
    batch_sizes = []
    fdt.predict_batches(
        lambda x: batch_sizes.append(len(x)) or F.dropout(x), FEATURES.split([4, 2, 4]), samples=2
    )
    assert batch_sizes == [4, 4, 4, 2, 2, 2, 4, 4]


@pytest.mark.parametrize("vectorize", [False, True])
@pytest.mark.parametrize("modules", [None, ["dropout", "extra"]])
def test_predict_batches_samples_draw_that_depends_on_shape(vectorize, modules):
    def forward(m, x):
        if m.training:
            x = m.extra(x) if len(x) == 2 else x + 1
        return m.dropout(x)

    model = FunctionModule(forward, dropout=nn.Dropout(1e-12), extra=nn.Dropout())
    options = dict(vectorize=vectorize, modules=modules, rng=0)
    prediction = fdt.predict_batches(model, FEATURES.split([4, 2, 4]), **options)
    assert prediction.var[4:6].all()
    other_rows = [0, 1, 2, 3, 6, 7, 8, 9]
    np.testing.assert_allclose(prediction.mean[other_rows], FEATURES[other_rows], atol=1e-6)


def test_predict_batches_draws_independent_masks_for_equal_batches():
    samples = fdt.predict_batches(nn.Dropout(), [X, X], keep_samples=True, rng=0).samples
    assert len({batch.tobytes() for sample in samples for batch in np.split(sample, 2)}) == 40


def test_predict_batches_with_shuffling_depends_only_on_rng():
    loader, means = DataLoader(FEATURES, batch_size=4, shuffle=True), []
    for _ in range(2):
        torch.rand(1)
        means.append(fdt.predict_batches(nn.Dropout(), loader, rng=0).mean)
    np.testing.assert_array_equal(*means)


def test_predict_batches_leaves_modules_of_loader_unchanged():
    transform = Block(0.5).eval()
    prediction = fdt.predict_batches(nn.Dropout(1e-12), map(transform, FEATURES.split(4)))
    np.testing.assert_allclose(prediction.mean, FEATURES)


def test_predict_batches_shows_progress(capsys):
    fdt.predict_batches(nn.Dropout(), FEATURES.split(4), progress=True)
    assert "3/3" in capsys.readouterr().err


def test_predict_batches_has_no_entropy_across_rows():
    prediction = fdt.predict_batches(lambda x: F.dropout(x)[:, 0].softmax(0), FEATURES.split(5))
    with pytest.raises(ValueError, match="needs class probabilities"):
        prediction.entropy  # noqa: B018


@pytest.mark.parametrize(
    ("error", "message", "model", "batches", "options"),
    [
        (ValueError, "batches is empty", F.dropout, [], {}),
        (ValueError, "is a scalar", lambda x: F.dropout(x).sum(), [X], {}),
        (ValueError, r"\(4, 2, 8\) for batch 1.*Pad", F.dropout, [X, X[:, :2]], {}),
        (ValueError, "one structure", lambda x: {len(x): F.dropout(x)}, [X, X[:1]], {}),
        (ValueError, "is the batch axis", F.dropout, [FEATURES[0]], dict(logits=True)),
        (TypeError, "list of arrays", lambda x: [F.dropout(x), x], [X], {}),
    ],
)
def test_predict_batches_rejects_invalid_outputs(error, message, model, batches, options):
    with pytest.raises(error, match=message):
        fdt.predict_batches(model, batches, **options)
