"""Loads image data sets as rows of pixels in [0, 1], with their labels."""

import gzip
import math
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

GZIP_MAGIC = b"\x1f\x8b"
IDX_UINT8_MAGIC = b"\x00\x00\x08"


class Images(NamedTuple):
    pixels: np.ndarray
    labels: np.ndarray


class DataError(Exception):
    """A data file is missing or corrupt."""


def load_digits() -> tuple[Images, Images]:
    """Return scikit-learn's 8 x 8 digits, split into 1000 training and 797 test images."""
    from sklearn import datasets

    pixels, labels = datasets.load_digits(return_X_y=True)
    pixels = pixels.astype("float32") / 16
    return Images(pixels[:1000], labels[:1000]), Images(pixels[1000:], labels[1000:])


def load_mnist_format(directory: Path) -> tuple[Images, Images]:
    """Return the training and test images from the four IDX files of an MNIST-style data set."""
    train, test = read_split(directory, "train"), read_split(directory, "t10k")
    if train.pixels.shape[1] != test.pixels.shape[1]:
        raise DataError(f"The train-images and t10k-images in {directory} differ in size.")
    return train, test


def read_split(directory: Path, split: str) -> Images:
    images = read_idx(directory, f"{split}-images", ndim=3)
    labels = read_idx(directory, f"{split}-labels", ndim=1)
    if len(images) != len(labels):
        raise DataError(
            f"In {directory}, {split}-images has {len(images)} items, "
            f"but {split}-labels has {len(labels)}."
        )
    return Images(images.reshape(len(images), -1).astype("float32") / 255, labels.astype(int))


def read_idx(directory: Path, stem: str, ndim: int) -> np.ndarray:
    """Read an IDX file of unsigned bytes with `ndim` axes, which may be gzip-compressed."""
    # Some copies of MNIST have a dot before "idx".
    path = next(filter(Path.is_file, sorted(directory.glob(f"{stem}[-.]idx{ndim}-ubyte*"))), None)
    if path is None:
        raise DataError(f"{directory / stem}-idx{ndim}-ubyte is missing, with or without .gz.")
    try:
        content = path.read_bytes()
        if content.startswith(GZIP_MAGIC):  # Browsers may decompress a file but keep its ".gz".
            content = gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} cannot be read: {error}") from error
    header_bytes = 4 + 4 * ndim  # The magic number, then the length of each axis.
    if content[:4] != IDX_UINT8_MAGIC + bytes([ndim]) or len(content) <= header_bytes:
        raise DataError(f"{path} is not an MNIST-format file of {ndim}-D bytes, or is empty.")
    shape = np.frombuffer(content, ">u4", ndim, offset=4).tolist()
    value_count = len(content) - header_bytes
    if value_count != math.prod(shape):
        raise DataError(
            f"{path} contains {value_count} values, but its header specifies shape {shape}."
        )
    return np.frombuffer(content, np.uint8, offset=header_bytes).reshape(shape)
