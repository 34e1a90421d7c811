"""The objects in pickles/release-0.2.0*.pickle, and what they must look like when loaded.

Those files were written by fastdrop 0.2.0, with `write_release_pickles`. Each maps a name to
`(object, snapshot)`, where the snapshot holds the object's observable state at that time. To
cover a later release, add new files. Never regenerate one: users have pickles just like it.
"""

import copy
import pickle
from pathlib import Path

import numpy as np

import fastdrop as fd

PICKLE_DIRECTORY = Path(__file__).parent / "pickles"
X = np.linspace(-1, 1, 5 * 27).reshape(5, 27)


class SlottedLayer(fd.Dropout):
    __slots__ = ("__private", "name", "unset")


class SlottedMask(fd.Mask):
    __slots__ = ("__dict__", "__private", "name", "unset")


def add_attributes(instance):
    """Set a slot, a name-mangled slot and a `__dict__` entry, and return `instance`."""
    instance.name, instance.notes = "first", [1]
    setattr(instance, f"_{type(instance).__name__}__private", 2)
    return instance


def compute_softmax_with_dropout(x):
    exponentials = np.exp(fd.dropout(x, 0.3))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def create_numpy_objects():
    stored_mask = fd.dropout_forward(np.asfortranarray(X), 0.25, mode="alpha", key=1)[1]
    used_layer = fd.Dropout(keep_prob=0.1, mode="classic", shared_axes=-1, rng=2)
    used_layer(X)
    return {
        "keyed mask": fd.Mask(X.shape, 0.25, key=2**128 - 1),
        "keyed window": fd.Mask((2**31, 2**31), 0.1, key=3)[-5:, 100:46:-2],
        "stored mask": stored_mask,
        "stored window": stored_mask[::-2, 3:],
        "broadcast mask": fd.Mask.from_array(X[2] > 0, mode="unscaled").broadcast_to(X.shape),
        "relu mask": fd.dropout_forward(X, 0.4, relu=True, key=4)[1],
        "evaluation mask": fd.dropout_forward(X, 0.2, mode="classic", training=False)[1],
        "evaluation relu mask": fd.dropout_forward(X, relu=True, training=False)[1],
        "empty mask": fd.Mask.from_array(np.ones((3, 0), bool), 0.5),
        "mask subclass": add_attributes(SlottedMask(X.shape, 0.2, key=5)),
        "used layer": used_layer,
        "evaluation layer": fd.Dropout(0.25, mode="classic").eval(),
        "layer subclass": add_attributes(SlottedLayer(0.2, rng=6)),
        "prediction": fd.predict(compute_softmax_with_dropout, X[:2, :3], rng=7),
        "prediction with samples": fd.predict(
            compute_softmax_with_dropout, X[:2, :3], samples=3, keep_samples=True, rng=8
        ),
        "prediction without entropy": fd.predict(fd.dropout, X[0, :3], method="exact"),
    }


def create_torch_objects():
    import fastdrop.torch

    named_module = fastdrop.torch.Dropout(0.1, inplace=True).eval()
    named_module.name = "first"
    return {
        "shared axes": fastdrop.torch.Dropout(0.25, shared_axes=(0, -1)),
        "evaluation": named_module,
    }


def get_attribute_value(instance, name):
    """Return an attribute as built-in values, or the name of the error that it raises."""
    try:
        value = getattr(instance, name)
    except (AttributeError, ValueError) as error:
        return type(error).__name__
    return (value.dtype.name, value.tolist()) if isinstance(value, np.ndarray) else value


def take_snapshot(instance):
    """Return the type, attributes and results of `instance`, as built-in values."""
    class_name = type(instance).__name__
    names = ["name", "notes", "unset", f"_{class_name}__private"]
    results = []
    if isinstance(instance, fd.Mask):
        names += ["shape", "p", "mode", "training", "key"]
        x = np.resize(X, instance.shape)
        results = [np.asarray(instance), instance.apply(x), fd.dropout_backward(x, instance)]
    elif isinstance(instance, fd.Dropout):
        names += ["p", "keep_prob", "mode", "shared_axes", "training"]
        layer = copy.deepcopy(instance)  # Leaves the generator of `instance` unchanged.
        results = [layer(X), layer(X), layer.backward(X)]
    elif isinstance(instance, fd.Prediction):
        names += ["mean", "var", "networks", "samples", "entropy", "mutual_information"]
    else:
        names += ["p", "inplace", "shared_axes", "training"]
    return {
        "type": f"{type(instance).__module__}.{class_name}",
        "results": [result.tolist() for result in results],
        **{name: get_attribute_value(instance, name) for name in names},
    }


def load_pickle(file_name):
    return pickle.loads((PICKLE_DIRECTORY / file_name).read_bytes())


def write_pickle(file_name, objects):
    contents = {name: (instance, take_snapshot(instance)) for name, instance in objects.items()}
    with (PICKLE_DIRECTORY / file_name).open("xb") as file:
        pickle.dump(contents, file, protocol=4)


def write_release_pickles():
    """Call this on import, not as `__main__`, so that the subclasses keep their module's name."""
    write_pickle(f"release-{fd.__version__}.pickle", create_numpy_objects())
    write_pickle(f"release-{fd.__version__}-torch.pickle", create_torch_objects())
