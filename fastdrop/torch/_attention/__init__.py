"""Attention with dropout, in memory that is linear in the sequence length.

`_function.py` validates a call and selects an implementation. `_unblocked.py` handles small calls.
`_operator.py` makes `_blockwise.py` a differentiable operator, which handles the rest.
`_sharded.py` reduces a call on DTensors to one of those on each rank.
"""

from ._function import scaled_dot_product_attention, try_attention

__all__ = ["scaled_dot_product_attention", "try_attention"]
