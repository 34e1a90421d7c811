"""The pickles of a release must load in all later ones. Never regenerate a file in pickles/."""

import copy
import io
import pickle

import numpy as np
import pytest
from helpers import KEY, assert_same_bits, get_reference_mask
from pickle_contents import SlottedLayer, SlottedMask, add_attributes, load_pickle, take_snapshot

import fastdrop as fd

SHAPE = (5, 27)
KEEP_MASK = get_reference_mask(0.25, SHAPE)

# The masks of format-1.pickle: name, keep_mask, mode, training, key, nbytes.
FORMAT_1_MASKS = [
    ("keyed", KEEP_MASK, "inverted", True, KEY, 0),
    ("stored", KEEP_MASK, "alpha", True, KEY, 17),
    ("keyed window", KEEP_MASK[::-2, 3:], "inverted", True, None, 0),
    ("broadcast bits", np.broadcast_to(KEEP_MASK[2], SHAPE), "unscaled", True, None, 4),
    ("evaluation", np.ones(SHAPE, bool), "classic", False, None, 0),
]


@pytest.fixture
def format_1():
    return load_pickle("format-1.pickle")


@pytest.mark.parametrize(("name", "keep_mask", "mode", "training", "key", "nbytes"), FORMAT_1_MASKS)
def test_mask_of_format_1_loads_completely(format_1, name, keep_mask, mode, training, key, nbytes):
    mask = format_1[name]
    np.testing.assert_array_equal(mask, keep_mask)
    assert (mask.p, mask.mode, mask.training) == (0.25, mode, training)
    assert (mask.key, mask.nbytes) == (key, nbytes)


def test_layer_of_format_1_continues_mask_sequence(format_1):
    expected_layer = fd.Dropout(keep_prob=0.8, mode="classic", shared_axes=0, rng=7)
    expected_layer(np.ones(SHAPE))
    assert repr(format_1["layer"]) == repr(expected_layer)
    assert_same_bits(format_1["layer"](np.ones(SHAPE)), expected_layer(np.ones(SHAPE)))


def test_objects_from_release_load_completely(subtests):
    contents = load_pickle("release-0.2.0.pickle")
    assert len(contents) == 16
    for name, (instance, snapshot) in contents.items():
        with subtests.test(name):
            assert take_snapshot(instance) == snapshot
            assert take_snapshot(pickle.loads(pickle.dumps(instance))) == snapshot


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_pickle_refers_only_to_public_classes(protocol):
    names = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    values = [
        fd.Mask.from_array(KEEP_MASK, 0.5),
        fd.Mask(3, mode=np.str_("alpha")),
        fd.Dropout(np.float32(1)),
    ]
    RecordingUnpickler(io.BytesIO(pickle.dumps(values, protocol))).load()
    assert names - {"_codecs.encode"} == {"fastdrop.Mask", "fastdrop.Dropout"}


@pytest.mark.parametrize("value", [fd.Mask(3), fd.Dropout()])
def test_setstate_rejects_later_format(value):
    with pytest.raises(ValueError, match=r"format 2.*upgrade"):
        object.__new__(type(value)).__setstate__({**value.__getstate__(), "format": 2})


@pytest.mark.parametrize(
    "copy_function",
    [
        copy.copy,
        copy.deepcopy,
        pytest.param(lambda value: pickle.loads(pickle.dumps(value, 0)), id="protocol_0"),
        pytest.param(lambda value: pickle.loads(pickle.dumps(value, 5)), id="protocol_5"),
    ],
)
@pytest.mark.parametrize(
    "original", [SlottedLayer(0.2), SlottedMask(9, 0.2)], ids=["layer", "mask"]
)
def test_copy_of_subclass_keeps_slots_and_attributes(original, copy_function):
    copied = copy_function(add_attributes(original))
    assert (type(copied), repr(copied)) == (type(original), repr(original))
    assert (vars(copied), copied.name) == ({"notes": [1]}, "first")
    assert getattr(copied, f"_{type(original).__name__}__private") == 2
    assert not hasattr(copied, "unset")


@pytest.mark.parametrize(
    "overrides",
    [
        dict(shape=(1,) * 70, strides=(0,) * 70),
        dict(shape=(5, -27)),
        dict(shape=(2**40, 2**40)),
        dict(shape=None),
        dict(strides=(2**62, 2**62)),
        dict(strides=(2**62, 1)),
        dict(strides=(2**70, 1)),
        dict(strides=(1, 1)),
        dict(strides=(-27, 1)),
        dict(strides=(1,)),
        dict(strides=(27.0, 1)),
        dict(offset=-1),
        dict(offset=2**63 - 5),
        dict(key=-1),
        dict(key=2**128),
        dict(key=None),
        dict(key=None, bits=b"short"),
        dict(key=None, bits="x" * 17),
        dict(bits=bytes(17)),
        dict(training=False),
        dict(p=2.0),
        dict(p=None),
        dict(mode="other"),
    ],
    ids=lambda overrides: str(overrides)[:40],
)
def test_mask_setstate_rejects_invalid_entry(overrides):
    state = fd.Mask(SHAPE, key=KEY).__getstate__()
    with pytest.raises(ValueError, match="Invalid pickle state"):
        object.__new__(fd.Mask).__setstate__({**state, **overrides})


@pytest.mark.parametrize("name", fd.Mask(1).__getstate__())
def test_mask_setstate_rejects_missing_entry(name):
    state = fd.Mask(SHAPE).__getstate__()
    del state[name]
    with pytest.raises(ValueError, match="Invalid pickle state"):
        object.__new__(fd.Mask).__setstate__(state)
