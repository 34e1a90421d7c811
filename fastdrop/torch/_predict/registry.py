"""Tracks every module that a model calls: its saved state, and the mode in which it must run."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import nn

from .._module import Dropout
from .._private_api import disable_torch_function, has_forward_hooks
from .generators import GeneratorSet
from .snapshot import ModuleSnapshot, get_storage_address, is_uninitialized

# PyTorch's normalization layers, which draw nothing. A subclass with its own `forward` may draw.
_NORMALIZATION_FORWARDS = frozenset({nn.BatchNorm1d.forward, nn.InstanceNorm1d.forward})


# In evaluation, these skip their children's dropout, unless a function mode is active.
_FUSED_PATH_TYPES = (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer)

# In these, the flag only switches dropout, or selects a fused path that would skip dropout. They
# can always run in training, so their dropout calls need no interception.
_FLAG_NEUTRAL_FORWARDS = frozenset(
    module_type.forward
    for module_type in (
        Dropout,
        nn.Dropout,
        nn.Dropout1d,
        nn.Dropout2d,
        nn.Dropout3d,
        nn.AlphaDropout,
        nn.FeatureAlphaDropout,
        *_FUSED_PATH_TYPES,
    )
)

# The most common layers that never draw. The generators need not be compared around their calls.
_DETERMINISTIC_TYPES = frozenset(
    {
        nn.Linear,
        nn.Conv2d,
        nn.Embedding,
        nn.LayerNorm,
        nn.BatchNorm2d,
        nn.ReLU,
        nn.GELU,
        nn.Identity,
    }
)


class UnsupportedModelError(ValueError):
    """The model cannot be sampled in any mode."""


class ModuleRecord:
    """The saved state and selected mode of one module.

    It refers to the module weakly, as a model may create modules in each pass.
    """

    def __init__(self, module: nn.Module, on_collected: Callable[[object], object]) -> None:
        self.get_module = weakref.ref(module, on_collected)
        self.snapshot = ModuleSnapshot(module)
        self.is_flag_neutral = type(module).forward in _FLAG_NEUTRAL_FORWARDS
        self.is_deterministic = type(module) in _DETERMINISTIC_TYPES and not (
            has_forward_hooks(module) or "forward" in vars(module)
        )
        self.has_fused_path = isinstance(module, _FUSED_PATH_TYPES)
        self.is_root = False  # Whether it was found on its own, not as a descendant.
        self.is_called_directly = False  # Whether a method runs without `__call__`.
        self.is_frozen = False  # In evaluation even after the model's `train()`.
        self.is_pinned = False  # Not allowed to run in training.
        self.prefers_evaluation = False  # Not required to run in training.
        self.is_excluded = False  # Outside the `modules` argument.
        self.has_disabled_dropout = False  # Passes `training=False` to a dropout call in training.

    @property
    def is_training(self) -> bool:
        """The value of the module's `training` flag during a pass."""
        return not (self.prefers_evaluation or self.is_frozen or self.is_pinned)

    def resolve_dropout_flag(self, training: bool) -> bool:
        """Return the `training` argument that a dropout call of this module must get."""
        if self.is_excluded:
            return False
        if training or self.is_frozen:
            return training
        if self.is_training:
            self.has_disabled_dropout = True
        return not self.has_disabled_dropout


# The `is_pinned` and `prefers_evaluation` of each module.
Modes = dict[ModuleRecord, tuple[bool, bool]]


class ModuleRegistry:
    """Records modules as they are found, and controls their `training` flags.

    Each module's `train` method is shadowed by an instance attribute. So a callable that calls
    `eval()` first, as `SentenceTransformer.encode` does, cannot switch dropout off. Inside a
    `forward`, `eval()` is part of the model, and takes effect.
    """

    def __init__(self, generators: GeneratorSet) -> None:
        self.records: dict[int, ModuleRecord] = {}  # By `id(module)`, in order of registration.
        self.call_stack: list[ModuleRecord] = []  # The modules whose `forward` is running.
        self.has_exclusions = False
        self.is_registering = False
        # Whether passes must maintain `call_stack`, or may call modules that are not yet known.
        self.needs_hooks = False
        self._generators = generators
        self._uncopied_storages: set[int] = set()

    def get_records(self) -> list[ModuleRecord]:
        """Return a list, since the garbage collector can remove records at any time."""
        return list(self.records.values())

    def get_directly_called(self) -> list[ModuleRecord]:
        """Return the modules whose methods the callable runs without `__call__`."""
        return [record for record in self.get_records() if record.is_called_directly]

    def register_module(self, root: nn.Module) -> ModuleRecord:
        """Return the record of `root`. If it is new, save its state and call its `train()`."""
        if (record := self.records.get(id(root))) is not None:
            return record
        is_excluded = self.call_stack[-1].is_excluded if self.call_stack else self.has_exclusions
        is_first_root = not self.records
        with self._registering():
            modules = [module for module in root.modules() if id(module) not in self.records]
            with disable_torch_function():
                records = [self._create_record(module) for module in modules]
            initial_flags = [module.training for module in modules]
            _call_train(root)
        for module, record in zip(modules, records, strict=True):
            record.is_frozen = not module.training or _is_builtin_normalization(module)
            record.is_excluded = record.is_pinned = is_excluded
            self._prepare_module(module, record)
        records[0].is_root = True
        if not is_first_root:  # Each pass may create such a module, and only a hook can find it.
            self.needs_hooks |= initial_flags != [record.is_training for record in records]
        return records[0]

    def clear_modes(self) -> None:
        """Return to the modes after `train()`, for a new selection."""
        self.has_exclusions = False
        for record in self.get_records():
            record.prefers_evaluation = record.is_pinned = record.is_excluded = False

    def get_modes(self) -> Modes:
        """Return the selected modes, for `set_modes`."""
        return {
            record: (record.is_pinned, record.prefers_evaluation) for record in self.get_records()
        }

    def set_modes(self, modes: Modes) -> None:
        """Return to an earlier selection."""
        for record, mode in modes.items():
            record.is_pinned, record.prefers_evaluation = mode

    def apply_modes(self) -> None:
        """Set each module's `training` flag to its selected mode."""
        for record in self.get_records():
            if (module := record.get_module()) is not None:
                _set_flag(module, record.is_training)

    def save_before_write(self, tensor: object) -> bool:
        """Copy each of the model's tensors that shares memory with `tensor`.

        Return whether that memory was written for the first time.
        """
        is_first_write = (address := get_storage_address(tensor)) in self._uncopied_storages
        if is_first_write:
            self._uncopied_storages.remove(address)
            for record in self.get_records():
                for snapshot in record.snapshot.tensors:
                    if snapshot.storage_address == address:
                        snapshot.save_values()
        return is_first_write

    def save_initialized_modules(self) -> bool:
        """Save lazy modules that have created their parameters. Return whether there were any."""
        has_initialized = False
        for record, module in self._iterate_modules():
            if record.snapshot.is_lazy and not is_uninitialized(module):
                record.snapshot.restore_module(module)
                record.snapshot = ModuleSnapshot(module)
                self._track_snapshot(record.snapshot)
                has_initialized = True
        return has_initialized

    def reset_modules(self) -> None:
        """Undo the effects of earlier passes, and keep the selected modes."""
        self.restore_modules()
        with self._registering():
            for record, module in self._iterate_modules():
                if record.is_root:
                    _call_train(module)  # It may do more than set flags, such as unmerge weights.
        for record, module in self._iterate_modules():
            self._prepare_module(module, record)

    def restore_modules(self) -> None:
        """Give each module the state that it had when it was found."""
        # Inference mode permits writes to any tensor. In reverse order, the earliest snapshot of
        # a shared tensor is applied last.
        with disable_torch_function(), torch.inference_mode():
            for record, module in reversed(list(self._iterate_modules())):
                record.snapshot.restore_module(module)

    def get_names(self, model: object) -> dict[ModuleRecord, str]:
        """Return the qualified name of each module.

        Names are relative to `model` if it is a module, and otherwise to the largest root. Those
        under any other root start with its class and number, as in "Linear#1".
        """
        roots = [module for record, module in self._iterate_modules() if record.is_root]
        main_root = max(
            roots, key=lambda root: (root is model, len(list(root.modules()))), default=None
        )
        names: dict[ModuleRecord, str] = {}
        for index, root in enumerate(sorted(roots, key=lambda root: root is not main_root)):
            prefix = f"{type(root).__name__}#{index}" if index else ""
            for name, module in root.named_modules(prefix=prefix):
                if (record := self.records.get(id(module))) is not None:
                    names.setdefault(record, name)
        return names

    def _iterate_modules(self) -> Iterator[tuple[ModuleRecord, nn.Module]]:
        for record in self.get_records():
            if (module := record.get_module()) is not None:
                yield record, module

    @contextmanager
    def _registering(self) -> Iterator[None]:
        self.is_registering = True
        try:
            yield
        finally:
            self.is_registering = False

    def _create_record(self, module: nn.Module) -> ModuleRecord:
        _check_module_type(module)
        records, key = self.records, id(module)
        record = records[key] = ModuleRecord(module, lambda _: records.pop(key, None))
        self._track_snapshot(record.snapshot)
        return record

    def _track_snapshot(self, snapshot: ModuleSnapshot) -> None:
        for generator in snapshot.generators:
            self._generators.add_generator(generator)
        for tensor in snapshot.tensors:
            self._uncopied_storages.add(tensor.storage_address)

    def _prepare_module(self, module: nn.Module, record: ModuleRecord) -> None:
        """Prepare a module for passes: set its flag, and shadow its `train` method."""

        def train(mode: bool = True) -> nn.Module | None:
            target = record.get_module()
            if target is not None and self.call_stack and not self.is_registering:
                self.needs_hooks = True
                type(target).train(target, mode)
                _set_flag(target, target.training and record.is_training)
            return target

        _set_flag(module, record.is_training)
        vars(module)["train"] = train
        for tensor in record.snapshot.tensors:
            tensor.remove_gradient()


def _set_flag(module: nn.Module, training: bool) -> None:
    if module.training is not training:
        object.__setattr__(module, "training", training)  # `Module.__setattr__` is much slower.


def _call_train(module: nn.Module) -> None:
    with suppress(NotImplementedError):  # An exported program has one fixed mode.
        module.train()


def _is_builtin_normalization(module: nn.Module) -> bool:
    return type(module).forward in _NORMALIZATION_FORWARDS or isinstance(module, nn.SyncBatchNorm)


def _check_module_type(module: nn.Module) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise UnsupportedModelError(
            f"{module.original_name} is a TorchScript module, whose random draws cannot be "
            "controlled; pass the Python model from which it was made."
        )
    keras_layer_type = getattr(sys.modules.get("keras"), "Layer", ())
    if isinstance(module, keras_layer_type):
        raise UnsupportedModelError(
            f"{type(module).__name__} is a Keras layer, which ignores PyTorch's training flag. Set "
            "trainable=False on its BatchNormalization layers, and pass the outputs of several "
            "calls of model(x, training=True) to fastdrop.Prediction.from_samples."
        )
