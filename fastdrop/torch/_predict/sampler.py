"""The sampling loop: one pass per sample, or several samples per pass under vmap."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..._predict import ForwardPass, Path
from .mode_selection import ModeSelector, Selection
from .observer import PassLog
from .prefix_cache import PrefixCache, ReplayMismatchError
from .registry import Modes, UnsupportedModelError
from .runner import PassRunner
from .values import OutputSummary, compute_input_signature, convert_to_tensor, map_output

# `vectorize=True` runs at most this many samples in one pass, which bounds its memory.
MAX_VECTORIZED_SAMPLES = 32

# A prefix cache is tried if it would save this multiple of the time that its verification takes.
# Set with bench/torch_predict.py.
_MIN_CACHE_GAIN = 2.0


class Sampler:
    """Samples one input after another.

    Modes are selected once for each structure and shape of input. A draw can depend on those, as
    in `if self.training and mask is not None`.
    """

    def __init__(
        self,
        runner: PassRunner,
        modules: Sequence[nn.Module | str] | None,
        rng: np.random.Generator,
        check_output: Callable[[object], None] | None = None,
    ) -> None:
        """`check_output` validates the raw output of each selection."""
        self._runner, self._modules, self._rng = runner, modules, rng
        self._check_output = check_output
        self._modes_by_signature: dict[int, Modes] = {}
        self._is_reproducible = True
        self._must_check_variance = False

    def seed_generators(self) -> None:
        """Seed all generators from `rng`."""
        self._runner.generators.set_seed(self._draw_seed())

    def get_variance_hint(self) -> str | None:
        """Return advice for identical samples, if those would show that no draw had an effect.

        A model whose rates are all 0 may still draw, as LayerDrop does. Only the first input is
        checked, and only if the model ran no dropout.
        """
        must_check, self._must_check_variance = self._must_check_variance, False
        if not must_check:
            return None
        return "Set a dropout rate above 0, or increase samples if a draw rarely has an effect."

    def generate_outputs(self, x: object, sample_count: int, *, use_cache: bool) -> Iterator[Any]:
        """Yield `sample_count` outputs of the model, with one pass each."""
        runner = self._runner
        first_seed, use_cache = self._draw_seed(), use_cache and sample_count > 2
        if self._restore_modes(x):
            runner.generators.set_seed(first_seed)
            output = runner.run_pass(x, record_prefix=use_cache)
        else:
            output = self._select_modes(x, first_seed, record_prefix=use_cache)
        cache, runner.observer.prefix_cache = runner.observer.prefix_cache, None
        expected = None
        if cache is not None and self._is_reproducible:
            suffix_seconds = runner.pass_seconds - cache.seconds
            if cache.seconds * (sample_count - 1) >= _MIN_CACHE_GAIN * suffix_seconds:
                expected = OutputSummary(output)
        yield output
        del output  # The next pass can reuse its memory.
        if not (cache and expected and self._verify_cache(cache, x, first_seed, expected)):
            cache = None
        del expected
        # With a new seed, the samples do not depend on whether the cache was tried.
        self.seed_generators()
        for _ in range(sample_count - 1):
            try:
                output = runner.repeat_pass(x, cache)
            except ReplayMismatchError:
                output, cache = runner.repeat_pass(x), None
            yield output
            del output

    def generate_passes(self, x: object, sample_count: int) -> Iterator[ForwardPass]:
        """Yield one pass per sample."""
        for output in self.generate_outputs(x, sample_count, use_cache=True):
            yield ForwardPass(output, [1.0], sample_count)
            del output

    def generate_vectorized_passes(self, x: object, sample_count: int) -> Iterator[ForwardPass]:
        """Yield passes under `torch.vmap`. Each array has the samples along its first axis."""
        first_output = None
        if not (has_modes := self._restore_modes(x)):
            first_output = self._select_modes(x, self._draw_seed(), record_prefix=False)
        if not self._is_reproducible or self._runner.generators.has_non_torch_draws():
            raise _create_vectorize_error(
                "It draws from a generator other than PyTorch's, so samples would share the draw."
            )
        if not has_modes:  # The pass that verified the modes is the first sample.
            yield ForwardPass(map_output(_add_sample_axis, first_output), [1.0], sample_count)
            del first_output
        self.seed_generators()
        for start in range(0 if has_modes else 1, sample_count, MAX_VECTORIZED_SAMPLES):
            count = min(MAX_VECTORIZED_SAMPLES, sample_count - start)
            yield ForwardPass(self._run_vectorized_pass(x, count), [1.0] * count, sample_count)

    def _draw_seed(self) -> int:
        return int(self._rng.integers(2**32))

    def _restore_modes(self, x: object) -> bool:
        """Apply the modes of an earlier input with the signature of `x`, if there was one."""
        modes = self._modes_by_signature.get(compute_input_signature(x))
        if modes is not None:
            self._runner.registry.set_modes(modes)
        return modes is not None

    def _select_modes(self, x: object, seed: int, *, record_prefix: bool) -> Any:
        """Select the modes for inputs like `x`, and return the sample that verified them."""
        selector = ModeSelector(self._runner, x, seed, record_prefix=record_prefix)
        selection = selector.select_modes(self._modules)
        if not self._modes_by_signature:
            self._check_draws(selection)
            self._must_check_variance = not selection.sample.log.has_dropout
        if self._check_output is not None:
            self._check_output(selection.sample.output)
        self._require_interception(selection.sample.log)
        self._is_reproducible &= selection.is_reproducible
        modes = self._runner.registry.get_modes()
        # Most signatures have equal modes, which then share one dict.
        modes = next(
            (known for known in self._modes_by_signature.values() if known == modes), modes
        )
        self._modes_by_signature[compute_input_signature(x)] = modes
        return selection.sample.output

    def _require_interception(self, log: PassLog) -> None:
        """Keep the hooks and the function mode for code that only other samples may reach."""
        runner, registry = self._runner, self._runner.registry
        # With several roots, or a draw in the callable's own code, a sample may choose its model.
        root_count = sum(record.is_root for record in registry.get_records())
        may_call_new_modules = root_count > 1 or any(draw.owner is None for draw in log.draws)
        registry.needs_hooks |= may_call_new_modules or registry.has_exclusions
        called = set(log.calls)
        for record in registry.get_records():
            if record.is_training:
                # A module that has not run yet may normalize by batch statistics.
                needs_function_mode = record.snapshot.has_buffers and record not in called
            else:
                needs_function_mode = record.has_fused_path
            runner.handlers.needs_function_mode |= needs_function_mode

    def _check_draws(self, selection: Selection) -> None:
        if selection.sample.log.draws or not selection.is_reproducible:
            return
        registry = self._runner.registry
        subject = "The model" if self._modules is None else "The modules in `modules`"
        message = (
            f"{subject} made no random draw in training mode, so all samples would be equal: there "
            "is no dropout, every dropout rate is 0, or the model's train() leaves it in "
            "evaluation. Set a rate above 0, or add a dropout layer."
        )
        pinned_names = [
            repr(name)
            for record, name in registry.get_names(self._runner.model).items()
            if record.is_pinned and not record.is_excluded
        ]
        if pinned_names:
            message += (
                " These modules stayed in evaluation, because in training they raise or return "
                f"another structure: {', '.join(pinned_names)}."
            )
        raise ValueError(message)

    def _verify_cache(
        self, cache: PrefixCache, x: object, seed: int, expected: OutputSummary
    ) -> bool:
        """Return whether a replayed pass reproduces the recorded one, which had this `seed`."""
        if not expected.has_floating_point():
            return False
        self._runner.generators.set_seed(seed)
        try:
            return OutputSummary(self._runner.repeat_pass(x, cache)).is_close(expected)
        except Exception:  # The recorded pass succeeded, so the replay is the cause.
            return False

    def _run_vectorized_pass(self, x: object, sample_count: int) -> Any:
        output = None

        def run_one_sample(zero: Tensor) -> dict[Path, Tensor]:
            """vmap can return only tensors, so the structure is passed through `output`."""
            tensors = {}

            def extract_tensor(leaf: object, path: Path) -> object:
                if (tensor := convert_to_tensor(leaf)) is None:
                    return leaf
                tensors[path] = tensor
                return tensor

            nonlocal output
            self._runner.handlers.batched_zero = zero
            output = map_output(extract_tensor, self._runner.run_pass(x))
            return tensors

        try:
            samples = torch.vmap(run_one_sample, randomness="different")(torch.zeros(sample_count))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, UnsupportedModelError) as error:
            raise _create_vectorize_error(str(error)) from error
        finally:
            self._runner.handlers.batched_zero = None
        return map_output(lambda leaf, path: samples.get(path, leaf), output)


def _add_sample_axis(leaf: object, _: Path) -> object:
    tensor = convert_to_tensor(leaf)
    return leaf if tensor is None else tensor[None]


def _create_vectorize_error(reason: str) -> ValueError:
    return ValueError(f"This model cannot run under torch.vmap; pass vectorize=False. {reason}")
