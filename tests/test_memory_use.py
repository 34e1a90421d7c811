"""Bounds on the heap and stack memory of a call."""

import pickle
from functools import partial
from itertools import product

import numpy as np
import pytest
from helpers import (
    KEY,
    assert_same_bits,
    make_normal,
    measure_peak_bytes,
    measure_peak_resident_bytes,
    measures_memory,
    run_script,
)

import fastdrop as fd

# Allowances for the Python objects of a call, and for the fixed part of a mask's pickle.
CALL_OVERHEAD_BYTES = 10_000
PICKLE_OVERHEAD_BYTES = 300


def test_dropout_allocates_output_and_one_bit_per_element():
    x = make_normal(4_000_000)
    assert measure_peak_bytes(lambda: fd.dropout(x)) < x.nbytes + CALL_OVERHEAD_BYTES
    output_and_mask_bytes = x.nbytes + x.size // 8
    peak_bytes = measure_peak_bytes(lambda: fd.dropout_forward(x))
    assert output_and_mask_bytes <= peak_bytes < output_and_mask_bytes + CALL_OVERHEAD_BYTES


@pytest.mark.parametrize("step", [1, 2])
def test_dropout_in_place_makes_no_copy(step):
    x = make_normal((1000, 1000))[:, ::step]
    expected = fd.dropout(x, key=KEY)
    assert measure_peak_bytes(lambda: fd.dropout(x, key=KEY, out=x[...])) < CALL_OVERHEAD_BYTES
    assert_same_bits(x, expected)


@measures_memory
def test_dropout_needs_no_large_temporary_in_any_layout():
    x = np.ones((8000, 8000), "float32")
    fd.set_num_threads(1)
    for view, shared_axes in product([x.T, x[::-1, ::2], x.view(">f4")], [(), 0]):
        call = partial(fd.dropout, view, shared_axes=shared_axes, out=view)
        assert measure_peak_resident_bytes(call) < 25e6


@measures_memory
@pytest.mark.parametrize("order", "CF")
def test_from_array_allocates_about_one_bit_per_element(order):
    keep_mask = np.ones((8000, 8000), bool, order)
    assert 6e6 < measure_peak_resident_bytes(lambda: fd.Mask.from_array(keep_mask, 0.1)) < 14e6


@measures_memory
@pytest.mark.parametrize("index", [np.s_[:, 5], np.s_[:, 5:70], np.s_[:100, ::37]], ids=str)
def test_sparse_window_does_not_generate_its_whole_span(index):
    window = fd.Mask((2000, 2_000_000), 0.3)[index]
    assert measure_peak_resident_bytes(window.packbits) < 8e6


@pytest.mark.parametrize("recompute", [False, True], ids=["stored", "keyed"])
def test_window_memory_is_proportional_to_its_size(recompute):
    x, index = make_normal((2000, 2000)), np.s_[5:25, 100:500]
    _, mask = fd.dropout_forward(x, recompute=recompute)
    assert len(pickle.dumps(mask[index])) < x[index].size // 8 + PICKLE_OVERHEAD_BYTES
    assert len(pickle.dumps(mask[7].broadcast_to(x.shape))) < x[7].size // 8 + PICKLE_OVERHEAD_BYTES
    peak_bytes = measure_peak_bytes(lambda: mask[index].apply(x[index]))
    assert peak_bytes < x[index].nbytes + CALL_OVERHEAD_BYTES


@measures_memory
@pytest.mark.slow
def test_all_code_paths_fit_in_small_stack():
    script = """
        import platform, threading, numpy as np, fastdrop as fd

        def generate_results():
            high_rank, large = np.ones((2,) * 20, "float32"), np.ones((5000, 4000), "float16")
            mask = fd.Mask((3000, 100_000), 0.3, key=1)
            for backend in fd.backends():
                fd.set_backend(backend)
                for x in (large[0], large.T, high_rank.T[::-1], large[:99, ::2].astype(">f8")):
                    yield fd.dropout(x, 0.3, key=1)
                    bias = x[(0,) * (x.ndim - 1)]
                    y, relu_mask = fd.dropout_forward(x, key=1, bias=bias, relu=True)
                    yield fd.dropout_backward(y, fd.Mask.from_array(np.asarray(relu_mask), 0.5))
                for window in (mask[:, 7], mask[::-1, 7:90]):
                    yield window.apply(np.ones(window.shape, order="F"))

        def record_digests():
            digests.append([hash(y.tobytes("A")) for y in generate_results()])

        digests = []
        fd.set_num_threads(2)
        record_digests()
        # The smallest stack that Python accepts.
        threading.stack_size(1024 * (52 if platform.machine() == "x86_64" else 160))
        thread = threading.Thread(target=record_digests)
        thread.start()
        thread.join()
        print(digests[0] == digests[1])
    """
    assert run_script(script) == "True"
