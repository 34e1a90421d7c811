"""Run dropout forward and backward, check both against the reference, and time it."""

import timeit

import numpy as np

import fastdrop as fd

rng = np.random.default_rng(0)
x = rng.standard_normal((512, 1024), dtype="float32")
dy = rng.standard_normal(x.shape, dtype="float32")

y, mask = fd.dropout_forward(x, 0.1, rng=rng)
dx = fd.dropout_backward(dy, mask)
print(f"Dropped {np.mean(y == 0):.1%} of {x.size} elements. The mask takes {mask.nbytes} bytes.")

keep_mask = fd.reference.kept(mask.key, 0.1, x.shape)
np.testing.assert_array_equal(y, fd.reference.forward(x, keep_mask, 0.1)[0])
np.testing.assert_array_equal(dx, fd.reference.backward(dy, keep_mask, 0.1))
print("Forward and backward match the reference exactly.")

calls = [
    lambda: fd.dropout_forward(x, 0.1, rng=rng),
    lambda: x * (rng.random(x.shape, dtype="float32") >= 0.1) * (1 / 0.9),
    lambda: x * 2,
]
timings = [[timeit.timeit(call, number=10) for call in calls] for _ in range(9)]
fastdrop_seconds, numpy_seconds, multiply_seconds = np.median(timings, axis=0)
speedup = numpy_seconds / fastdrop_seconds
print(
    f"On {fd.get_backend()}: {speedup:.1f}x faster than dropout written in NumPy, "
    f"and {fastdrop_seconds / multiply_seconds:.2f}x the time of x * 2."
)
