"""What a sweep case consists of."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from numpy.random import Generator
from timing import Call

from .shapes import Shape

P = 0.1
SCALE = 1 / (1 - P)
SAMPLE_COUNT = 20
DEFAULT_SIZES = (16, 1000, 2**14, 2**16, 2**18, 2**20, 2**22, 30_000_000)


@dataclass(frozen=True)
class Workload:
    """The calls that are timed against each other, on one input.

    Attributes:
        shape: The shape of the input.
        call: The operation with fastdrop.
        baseline: The same operation without fastdrop, if there is one.
        reference: The operation without dropout, whose time is the unit of the reported ratio.
            The default is a float32 `np.multiply` of `shape`.
        detail: Random parameters other than the shape, for the report.
    """

    shape: Shape
    call: Call
    baseline: Call | None = None
    reference: Call | None = None
    detail: str = ""


@dataclass(frozen=True)
class Bound:
    """The largest acceptable time, over a range of sizes.

    Attributes:
        max_ratio: The time as a multiple of the reference's, or of the baseline's.
        min_size: The smallest element count to which the bound applies.
        max_size: The largest.
        backend: The backend to which it applies. None means every backend.
        relative_to_baseline: If True, `max_ratio` is a multiple of the baseline's time.
    """

    max_ratio: float
    min_size: int = 2**18
    max_size: float = math.inf
    backend: str | None = None
    relative_to_baseline: bool = False


@dataclass(frozen=True)
class Case:
    """One feature of the library.

    Attributes:
        name: The name in the report.
        create_workload: Builds a workload with a random shape of about the given element count.
        bounds: The first bound that matches the size and the backend applies.
        sizes: The element counts to measure by default.
        needs_enable: If True, the workload's call is the framework's own function. It is timed
            before `enable()` as the baseline, and again after it.
        is_multithreaded: If True, fastdrop uses its default thread count instead of one thread.
    """

    name: str
    create_workload: Callable[[Generator, int], Workload]
    bounds: tuple[Bound, ...] = ()
    sizes: tuple[int, ...] = DEFAULT_SIZES
    needs_enable: bool = False
    is_multithreaded: bool = False

    def find_bound(self, size: int, backend: str) -> Bound | None:
        for bound in self.bounds:
            if bound.min_size <= size <= bound.max_size and bound.backend in (None, backend):
                return bound
        return None


def list_sizes_up_to(max_size: int) -> tuple[int, ...]:
    return tuple(size for size in DEFAULT_SIZES if size <= max_size)
