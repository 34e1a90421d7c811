"""The scripts in examples/."""

import gzip
import re

import numpy as np
import pytest
from helpers import ROOT, run_python

pytest.importorskip("sklearn")
pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"


def run_training(*arguments, **options):
    # On a loaded machine, BLAS threads that spin make these small products many times slower.
    return run_python(EXAMPLES / "train_mlp.py", *arguments, OMP_NUM_THREADS="1", **options)


def test_quickstart_matches_reference_and_prints_speedup():
    output = run_python(EXAMPLES / "quickstart.py").stdout
    assert re.search("match the reference.*x faster", output, re.DOTALL)


def test_subnetworks_weighted_sum_equals_exact_mean():
    lines = run_python(EXAMPLES / "subnetworks.py").stdout.splitlines()
    assert sum(float(line.split()[-2]) for line in lines[1:17]) == pytest.approx(1)
    weighted_sum, exact = (line.split()[-1] for line in lines[18:20])
    assert weighted_sum == exact


def test_train_mlp_learns_digits_and_saves_figure(tmp_path):
    output = run_training("--epochs", 15, cwd=tmp_path).stdout
    errors = re.findall(r"weight scaling \| [\d.]+% \| ([\d.]+)%", output)
    assert len(errors) == 2
    assert all(float(error) < 20 for error in errors)
    assert output.count("mean of") == 16
    assert (tmp_path / "train_mlp.png").read_bytes().startswith(b"\x89PNG")


def encode_idx(array):
    """Return the contents of an IDX file, the format of MNIST, for an array of bytes."""
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


@pytest.fixture
def data_directory(tmp_path):
    """Two classes of images, dark and bright, with each common variant of the file names."""
    labels = np.arange(60, dtype="u1") % 2
    images = np.broadcast_to(200 * labels[:, None, None], (60, 4, 4))
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(encode_idx(images)))
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(encode_idx(labels))
    (tmp_path / "t10k-images.idx3-ubyte").write_bytes(encode_idx(images))
    (tmp_path / "t10k-labels-idx1-ubyte.gz").write_bytes(encode_idx(labels))
    return tmp_path


def train_on_directory(data_directory, **options):
    return run_training("--epochs", 5, "--data", data_directory, cwd=data_directory, **options)


def test_train_mlp_reads_idx_files_with_or_without_gzip(data_directory):
    assert (
        "| inverted | weight scaling | 0.00% | 0.00% |" in train_on_directory(data_directory).stdout
    )


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("train-labels-idx1-ubyte", None, "train-labels-idx1-ubyte is missing"),
        (
            "train-images-idx3-ubyte.gz",
            lambda content: content[:30],
            "idx3-ubyte.gz cannot be read",
        ),
        (
            "t10k-images.idx3-ubyte",
            lambda content: content[:-1],
            "t10k-images.idx3-ubyte contains 959 values",
        ),
        ("train-labels-idx1-ubyte", lambda content: b"<html>", "labels-idx1-ubyte is not an MNIST"),
        (
            "train-labels-idx1-ubyte",
            lambda content: encode_idx(np.zeros(9, "u1")),
            "but train-labels has 9",
        ),
    ],
)
def test_train_mlp_names_missing_or_corrupt_file(data_directory, name, corrupt, message):
    content = (data_directory / name).read_bytes()
    (data_directory / name).unlink()
    if corrupt:
        (data_directory / name).write_bytes(corrupt(content))
    result = train_on_directory(data_directory, check=False)
    assert result.returncode == 2
    assert message in result.stderr
