"""A quick check of an installed wheel, which requires only NumPy."""

from pathlib import Path

import numpy as np

import fastdrop as fd

package_directory = Path(fd.__file__).parent
for name in ["py.typed", "_core/_fastdrop.pyi", "dask.py", "jax/__init__.py", "torch/__init__.py"]:
    assert (package_directory / name).exists(), name

x = np.linspace(-1, 1, 9000).reshape(90, 100).T
keep_mask = fd.reference.kept(5, 0.3, x.shape)
for backend in fd.backends():
    fd.set_backend(backend)
    for dtype in ["float16", "float32", "float64"]:
        expected = fd.reference.forward(x.astype(dtype), keep_mask, 0.3)[0]
        np.testing.assert_array_equal(fd.dropout(x.astype(dtype), 0.3, key=5), expected)
np.testing.assert_allclose(fd.predict(fd.Dropout(), x[0, :3], method="exact").mean, x[0, :3])
print(f"fastdrop {fd.__version__} works on {', '.join(fd.backends())}")
