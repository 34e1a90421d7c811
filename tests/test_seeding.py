"""How `rng` determines the key of a call."""

import numpy as np
import pytest
from helpers import VECTORS, linux_only, run_script

import fastdrop as fd


@pytest.mark.parametrize("case", VECTORS["first_key_of_seed"])
def test_seed_gives_known_key(case):
    assert fd.Mask(1, rng=case["seed"]).key == int(case["key"], 16)


@pytest.mark.parametrize("bit_generator", ["PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"])
def test_rng_advances_two_words_in_training_and_none_in_evaluation(bit_generator):
    rng, expected_rng = (
        np.random.Generator(getattr(np.random, bit_generator)(3)) for _ in range(2)
    )
    for p, size in [(0.1, 100), (0.0, 5), (1.0, 5), (0.5, 0)]:
        # A float32 uses half of a 64-bit word, and the generator buffers the other half.
        assert rng.random(dtype="float32") == expected_rng.random(dtype="float32")
        fd.dropout(np.ones(size), p, training=False, rng=rng)
        low, high = expected_rng.integers(0, 2**64, 2, dtype=np.uint64).tolist()
        assert fd.dropout_forward(np.ones(size), p, rng=rng)[1].key == low + (high << 64)


def test_default_generator_is_independent_of_numpy_global_state():
    def draw_key_after_seeding():
        np.random.seed(0)  # noqa: NPY002
        key = fd.Mask(1).key
        assert np.random.random() == np.random.RandomState(0).random()  # noqa: NPY002
        return key

    assert draw_key_after_seeding() != draw_key_after_seeding()


@linux_only
@pytest.mark.slow
def test_default_generator_is_reseeded_after_fork():
    script = """
        import os, fastdrop as fd

        fd.Mask(1)  # Creates the default generator.
        for _ in range(2):
            if os.fork() == 0:
                print(fd.Mask(1).key, flush=True)
                os._exit(0)
            assert os.wait()[1] == 0
        print(fd.Mask(1).key)
    """
    assert len(set(run_script(script).split())) == 3
