"""Lists the modules that make random draws."""

from torch import nn

from .mode_selection import ModeSelector
from .observer import PassLog
from .registry import ModuleRecord
from .runner import PassRunner

# A draw other than dropout can decide which modules run, as in LayerDrop. So such a model runs with
# a few more seeds, and with many more if its module calls prove to be random.
_MIN_PASS_COUNT = 5
_MAX_PASS_COUNT = 30


def list_stochastic_modules(runner: PassRunner, x: object) -> dict[str, nn.Module]:
    """Return the modules that draw, by qualified name and in call order."""
    logs = _collect_logs(runner, x)
    names = runner.registry.get_names(runner.model)
    call_order = runner.registry.get_directly_called()
    # A draw outside any `forward` belongs to the directly called module that needs to train.
    default_stack = [record for record in call_order if record.is_training]
    stochastic: set[ModuleRecord] = set()
    for log in logs:
        _merge_call_order(call_order, log.calls)
        for draw in log.draws:
            # A temporary module has no name, so its draws count as its caller's.
            named = [record for record in draw.call_stack or default_stack if record in names]
            stochastic.update(named[-1:])
    return {
        names[record]: module
        for record in call_order
        if record in stochastic and (module := record.get_module()) is not None
    }


def _collect_logs(runner: PassRunner, x: object) -> list[PassLog]:
    selector = ModeSelector(runner, x, seed=0, record_prefix=False)
    selection = selector.select_modes(None)
    if not selection.is_reproducible:
        raise ValueError(
            "Two passes with the same seed gave different outputs, so the model draws from a "
            "generator that cannot be observed. Use a global generator, or store yours as an "
            "attribute of a module."
        )
    logs = [selection.sample.log]
    eval_modules = [record for record in runner.registry.get_records() if record.prefers_evaluation]
    pass_count = _MIN_PASS_COUNT if selection.sample.get_modules_with_other_draws() else 1
    while len(logs) < pass_count:
        selector.seed += 100  # Each generator's seed is offset by its index.
        logs.append(selector.observe_pass(eval_modules).log)
        if len(logs[-1].calls) != len(logs[0].calls):
            pass_count = _MAX_PASS_COUNT
    return logs


def _merge_call_order(order: list[ModuleRecord], calls: list[ModuleRecord]) -> None:
    """Insert each new module of `calls` into `order`, after the one that preceded it."""
    known = set(order)
    index = sum(record.is_called_directly for record in order)
    for record in dict.fromkeys(calls):
        if record in known:
            index = order.index(record) + 1
        else:
            order.insert(index, record)
            index += 1
