"""Concurrent calls from several Python threads."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from helpers import KEY, make_normal

import fastdrop as fd

# 12 MB, so that a call uses three threads.
LARGE_INPUT = np.resize(make_normal(1009), (3001, 1001))


def test_shared_generator_gives_each_call_its_own_key():
    call_count, rng, expected_rng = 800, np.random.default_rng(0), np.random.default_rng(0)

    def draw_mask(_):
        return fd.dropout_forward(LARGE_INPUT[:20], rng=rng)[1]

    with ThreadPoolExecutor(8) as executor:
        masks = list(executor.map(draw_mask, range(call_count)))
    expected_keys = {fd.Mask(1, rng=expected_rng).key for _ in range(call_count)}
    assert {mask.key for mask in masks} == expected_keys
    assert len({mask.packbits().tobytes() for mask in masks}) == call_count


def test_threads_share_masks_generators_and_settings():
    x, rng = LARGE_INPUT[:40], np.random.default_rng(0)
    expected, mask = fd.dropout_forward(x, 0.3, key=KEY)
    row_mask = fd.dropout_forward(x[0], 0.3, key=KEY)[1]  # Its bits are stored inline.

    def run_all_operations(index):
        fd.set_backend(fd.backends()[index % len(fd.backends())])
        fd.set_num_threads(1 + index % 3)
        y, new_mask = fd.dropout_forward(x[:2], rng=rng if index % 2 else None)
        assert (fd.dropout(x[:2], key=new_mask.key) == y).all()
        assert (pickle.loads(pickle.dumps(mask))[::-1].apply(x[::-1]) == expected[::-1]).all()
        columns = slice(index % 9, None)
        assert (fd.dropout_backward(x[0, columns], row_mask[columns]) == expected[0, columns]).all()
        assert fd.predict(fd.Dropout(), x[0, :2], method="exact").networks == 4
        return new_mask.key

    with ThreadPoolExecutor(16) as executor:
        assert len(set(executor.map(run_all_operations, range(2000)))) == 2000


def test_concurrent_calls_share_thread_pool():
    fd.set_num_threads(3)
    expected = [fd.dropout(LARGE_INPUT, key=key) for key in range(4)]

    def matches_expected(key):
        return (fd.dropout(LARGE_INPUT, key=key) == expected[key]).all()

    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(matches_expected, [0, 1, 2, 3] * 10))
