"""Decides which modules run in training mode, by observing the random number generators.

The goal is that every draw of training mode is sampled, and that all else runs as in evaluation.

1. The *reference* pass runs in training mode with a fixed seed, and logs which module draws.
2. A *candidate* pass runs with the same seed. Each module that drew nothing is in evaluation. So is
   each module whose only draws are dropout calls, since the runner switches those calls on.
3. If both passes log the same generator states, no draw was lost, and the candidate is a valid
   sample. Otherwise the responsible modules return to training, and step 2 repeats.

For example, `x = self.drop(x) if self.training else x` logs a draw in `self.drop`. The first
candidate has the parent in evaluation, and lacks that draw. The second has it in training.

A module is *pinned* in evaluation if it raises in training, as a detector without targets does, or
if training only adds outputs, as with an auxiliary head. The procedure then starts over.
"""

import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .observer import PassLog
from .registry import ModuleRecord, UnsupportedModelError
from .runner import PassRunner
from .values import OutputSummary, copy_input

# A first pass may differ from all later ones, as when the callable loads a model on demand.
_MAX_REFERENCE_RETRIES = 1


@dataclass
class ObservedPass:
    """The result of one seeded pass from the model's initial state."""

    log: PassLog
    output: Any
    summary: OutputSummary
    error: Exception | None
    call_stack: list[ModuleRecord]  # At the error. Otherwise it is empty.

    def get_draws_by_owner(self) -> dict[ModuleRecord | None, list[float | None]]:
        """Return the `dropout_p` of each draw, grouped by the module that made it."""
        draws = defaultdict(list)
        for draw in self.log.draws:
            draws[draw.owner].append(draw.dropout_p)
        return draws

    def get_modules_with_other_draws(self) -> set[ModuleRecord | None]:
        """Return the modules that draw in any way other than a dropout call."""
        return {draw.owner for draw in self.log.draws if draw.dropout_p is None}

    def count_matching_draws(self, reference: "ObservedPass") -> int:
        """Return the length of the common prefix of both logs, plus 1 if they match entirely."""
        count = 0
        for draw, expected in zip(self.log.draws, reference.log.draws, strict=False):
            if (draw.dropout_p, draw.fingerprint) != (expected.dropout_p, expected.fingerprint):
                return count
            count += 1
        is_complete = self.error is None and len(self.log.draws) == len(reference.log.draws)
        return count + is_complete

    def has_draws_of(self, reference: "ObservedPass") -> bool:
        """Return whether this pass succeeded, and made exactly the draws of `reference`."""
        return self.count_matching_draws(reference) > len(reference.log.draws)

    def get_error_location(self) -> object:
        """Return a value that is equal for two passes that failed in the same way."""
        if self.error is None:
            return None
        frames = traceback.walk_tb(self.error.__traceback__)
        # The runner's own frames are omitted, as they depend on what it has intercepted before.
        lines = [
            (frame.f_code, line_number)
            for frame, line_number in frames
            if frame.f_globals.get("__package__") != __package__
        ]
        return type(self.error), lines, len(self.log.calls)


@dataclass
class Selection:
    """The outcome of mode selection. The modes themselves are in the registry."""

    sample: ObservedPass  # A pass in the selected modes.
    # False if the model draws from a source that cannot be seeded. All modules then keep training.
    is_reproducible: bool


class _IrreproducibleError(Exception):
    """Two passes in the same modes and with the same seed differ."""


def _is_fatal(error: Exception) -> bool:
    """Return whether no mode avoids `error`, or the mode that does would silently lose draws."""
    is_cpu_out_of_memory = "DefaultCPUAllocator" in str(error)  # It is a plain RuntimeError.
    return is_cpu_out_of_memory or isinstance(
        error, UnsupportedModelError | MemoryError | torch.OutOfMemoryError
    )


def _find_shortest_prefix[Item](
    items: Sequence[Item], is_sufficient: Callable[[Sequence[Item]], bool]
) -> int | None:
    """Return the smallest length from 1 for which `is_sufficient(items[:length])`, if any.

    The predicate must be monotonic. Each test is a pass, and 1 is the most likely answer.
    """
    if items and is_sufficient(items[:1]):
        return 1
    if len(items) <= 1 or not is_sufficient(items):
        return None
    too_short, sufficient = 1, len(items)
    while sufficient - too_short > 1:
        length = (too_short + sufficient) // 2
        if is_sufficient(items[:length]):
            sufficient = length
        else:
            too_short = length
    return sufficient


def _deduplicate(*groups: Iterable[ModuleRecord]) -> list[ModuleRecord]:
    return list(dict.fromkeys(record for group in groups for record in group))


class ModeSelector:
    """Selects the modes for one input, and stores them in the runner's registry."""

    def __init__(self, runner: PassRunner, x: object, seed: int, *, record_prefix: bool) -> None:
        self.runner, self.registry = runner, runner.registry
        self.x, self.seed, self.record_prefix = x, seed, record_prefix

    def select_modes(self, modules: Sequence[nn.Module | str] | None) -> Selection:
        """Run the procedure. If `modules` is set, only those and their descendants may draw."""
        copy_input(self.x)  # An input that cannot be copied is no error of a mode.
        self.registry.clear_modes()
        reference = self._run_reference()
        if modules is not None:
            reference = self._exclude_other_modules(modules, reference)
        retry_count = 0
        while True:
            try:
                if (sample := self._find_candidate(reference)) is not None:
                    return Selection(sample, is_reproducible=True)
            except _IrreproducibleError:
                if retry_count == _MAX_REFERENCE_RETRIES:
                    return Selection(self._run_reference(), is_reproducible=False)
                retry_count += 1
            reference = self._run_reference()

    def observe_pass(self, eval_modules: Iterable[ModuleRecord] = ()) -> ObservedPass:
        """Run a seeded pass from the initial state, with `eval_modules` in evaluation."""
        self._set_eval_modules(eval_modules := set(eval_modules))
        generators = self.runner.generators
        while True:
            self.runner.reset_model()
            generators.set_seed(self.seed)
            generators.save_checkpoints()
            log, output, error = PassLog(generators.get_fingerprint()), None, None
            try:
                output = self.runner.run_pass(
                    self.x,
                    log=log,
                    find_direct_calls=not eval_modules,
                    record_prefix=self.record_prefix and bool(eval_modules),
                )
            except Exception as model_error:
                if _is_fatal(model_error):
                    raise
                error = model_error
            # The log is invalid if it missed a generator, or holds the draws of initial weights.
            has_new_generators = generators.watch_used_generators()
            if not (self.registry.save_initialized_modules() or has_new_generators):
                call_stack = list(self.registry.call_stack)
                return ObservedPass(log, output, OutputSummary(output), error, call_stack)

    def _set_eval_modules(self, eval_modules: set[ModuleRecord]) -> None:
        for record in self.registry.get_records():
            record.prefers_evaluation = record in eval_modules

    def _run_reference(self) -> ObservedPass:
        """Run in training mode. Pin modules until that succeeds, or raise the model's error."""
        while (reference := self.observe_pass()).error is not None:
            self._pin_failing_module(reference)
        return reference

    def _pin_failing_module(self, failed: ObservedPass) -> None:
        assert failed.error is not None
        # The cause is most likely a running module, or else a recent one whose output is invalid.
        suspects = _deduplicate(
            reversed(failed.call_stack), reversed(failed.log.calls), self.registry.get_records()
        )
        suspects = [record for record in suspects if record.is_training]

        def avoids_error(eval_modules: Sequence[ModuleRecord]) -> bool:
            return (
                self.observe_pass(eval_modules).get_error_location() != failed.get_error_location()
            )

        length = _find_shortest_prefix(suspects, avoids_error)
        if length is None or avoids_error([]):  # No mode helps, or the error was transient.
            raise failed.error
        suspects[length - 1].is_pinned = True

    def _find_candidate(self, reference: ObservedPass) -> ObservedPass | None:
        """Return a pass that has the draws of `reference`, or None after pinning a module."""
        reference.output = None  # Only its summary is needed.
        modules_with_draws = reference.get_modules_with_other_draws()
        eval_modules = [
            record
            for record in _deduplicate(reference.log.calls, self.registry.get_directly_called())
            if record.is_training
            and not record.is_flag_neutral
            and record not in modules_with_draws
        ]
        candidate = self.observe_pass(eval_modules)
        while not candidate.has_draws_of(reference):
            # These modules are required to run in training.
            required = _attribute_differences(reference, candidate, eval_modules)
            required = required or [self._search_module(reference, candidate, eval_modules)]
            remaining = [record for record in eval_modules if record not in required]
            previous, candidate = candidate, self.observe_pass(remaining)
            if _has_other_structure(candidate, previous):
                if self._pin_auxiliary_head(reference, previous, eval_modules, required):
                    return None
                candidate = self.observe_pass(remaining)
            eval_modules = remaining
        if not candidate.summary.is_close(reference.summary):
            self._check_reproducible(reference, eval_modules)
        return candidate

    def _search_module(
        self, reference: ObservedPass, candidate: ObservedPass, eval_modules: list[ModuleRecord]
    ) -> ModuleRecord:
        """Find a module whose flag controls the first lost draw, as when another one reads it."""
        match_count = candidate.count_matching_draws(reference)
        running = candidate.call_stack.copy()
        for draw in reference.log.draws[match_count : match_count + 1]:
            running += draw.call_stack
        suspects = [record for record in reversed(running) if record in eval_modules]
        suspects = _deduplicate(suspects, eval_modules)

        def restores_draw(required: Sequence[ModuleRecord]) -> bool:
            observed = self.observe_pass(set(eval_modules) - set(required))
            return observed.count_matching_draws(reference) > match_count

        if (length := _find_shortest_prefix(suspects, restores_draw)) is None:
            raise _IrreproducibleError
        return suspects[length - 1]

    def _pin_auxiliary_head(
        self,
        reference: ObservedPass,
        previous: ObservedPass,
        eval_modules: list[ModuleRecord],
        required: list[ModuleRecord],
    ) -> bool:
        """Pin the module in `required` that changes the output structure, unless it draws."""

        def changes_structure(records: Sequence[ModuleRecord]) -> bool:
            return _has_other_structure(
                self.observe_pass(set(eval_modules) - set(records)), previous
            )

        length = 1 if len(required) == 1 else _find_shortest_prefix(required, changes_structure)
        if length is None:
            raise _IrreproducibleError
        record = required[length - 1]
        expected_draws = reference.get_draws_by_owner().get(record)
        record.is_pinned = previous.get_draws_by_owner().get(record) == expected_draws
        return record.is_pinned

    def _check_reproducible(
        self, reference: ObservedPass, eval_modules: list[ModuleRecord]
    ) -> None:
        """Rule out that an output differs from the reference because of an unobserved draw."""
        repeated = self.observe_pass()
        if not (repeated.has_draws_of(reference) and repeated.summary.is_close(reference.summary)):
            raise _IrreproducibleError
        self._set_eval_modules(set(eval_modules))
        self.runner.reset_model()

    def _exclude_other_modules(
        self, modules: Sequence[nn.Module | str], reference: ObservedPass
    ) -> ObservedPass:
        """Switch off the draws outside `modules`, and return the new reference pass."""
        names = self.registry.get_names(self.runner.model)
        listed = [self._resolve_module(module, names) for module in modules]
        included_ids = {id(descendant) for module in listed for descendant in module.modules()}
        for module_id, record in list(self.registry.records.items()):
            record.is_excluded = module_id not in included_ids
        self.registry.has_exclusions = True

        # An excluded module may stay in training if it calls an included one only in that mode.
        listed_records = {self.registry.records[id(module)] for module in listed}
        callers = _get_callers(reference, listed_records)
        modules_with_draws = reference.get_modules_with_other_draws()
        for record in self.registry.get_records():
            record.is_pinned |= record.is_excluded and (
                record in modules_with_draws or record not in callers
            )

        restricted = self._run_reference()
        skipped = (listed_records & callers) - set(restricted.log.calls)
        if skipped_names := sorted(names[record] for record in skipped):
            raise ValueError(
                f"modules includes {skipped_names[0]!r}, which runs only if an excluded module "
                "that makes its own draws is in training mode; include that module too."
            )
        return restricted

    def _resolve_module(self, module: nn.Module | str, names: dict[ModuleRecord, str]) -> nn.Module:
        for record, name in names.items():
            if (candidate := record.get_module()) is not None and module in (name, candidate):
                return candidate
        description = repr(module) if isinstance(module, str) else f"a {type(module).__name__}"
        raise ValueError(
            f"modules includes {description}, which is not part of the model; "
            "fastdrop.torch.find_stochastic_modules(model, x) lists the modules that draw."
        )


def _get_callers(observed: ObservedPass, records: set[ModuleRecord]) -> set[ModuleRecord]:
    """Return the modules that are running whenever one of `records` is involved in a draw."""
    stacks = [draw.call_stack for draw in observed.log.draws]
    return {caller for stack in stacks if not records.isdisjoint(stack) for caller in stack}


def _has_other_structure(first: ObservedPass, second: ObservedPass) -> bool:
    have_succeeded = first.error is None and second.error is None
    return have_succeeded and first.summary.structure != second.summary.structure


def _attribute_differences(
    reference: ObservedPass, candidate: ObservedPass, eval_modules: list[ModuleRecord]
) -> list[ModuleRecord]:
    """Return the modules in `eval_modules` that the logs show to be responsible for a difference.

    For each module whose draws differ, that is the innermost caller that ran in both passes. All
    layers of a model are thus corrected in one step.
    """
    if candidate.error is not None:
        return []
    expected, actual = reference.get_draws_by_owner(), candidate.get_draws_by_owner()
    common = set(reference.log.calls) & set(candidate.log.calls)
    common.update(record for record in eval_modules if record.is_called_directly)
    responsible = {
        next((record for record in reversed(draw.call_stack) if record in common), None)
        for draw in reference.log.draws + candidate.log.draws
        if expected.get(draw.owner) != actual.get(draw.owner)
    }
    return [record for record in eval_modules if record in responsible]
