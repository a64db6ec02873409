"""Reduces torch's per-call overhead, which dominates the training time of small networks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributions import Distribution

#: With fewer weights, threads spend their time on synchronisation, especially on a busy machine.
_MIN_WEIGHTS_FOR_THREADS = 200_000


def fuse_optimizers(policy: Any) -> None:
    """Enable fused Adam in the networks of `policy`, unless the user set `fused` or `foreach`."""
    for network in policy.modules():
        fuse_optimizer(getattr(network, "optimizer", None))


def fuse_optimizer(optimizer: Any) -> None:
    """Enable the fused kernel if `optimizer` is Adam, unless it has `fused` or `foreach` set."""
    if type(optimizer) is torch.optim.Adam:
        for group in optimizer.param_groups:
            if group["fused"] is None and group["foreach"] is None:
                group["fused"] = True


@contextmanager
def reduce_torch_overhead(policy: Any) -> Iterator[None]:
    """Disable the validation of action distributions, and use one thread if `policy` is small.

    Raises:
        FloatingPointError: On exit, if a weight of `policy` is NaN or infinite. This one check
            replaces the validation at every step.
    """
    previous_thread_count = torch.get_num_threads()
    was_validating = Distribution._validate_args
    if sum(weights.numel() for weights in policy.parameters()) < _MIN_WEIGHTS_FOR_THREADS:
        torch.set_num_threads(1)
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        torch.set_num_threads(previous_thread_count)
        Distribution.set_default_validate_args(was_validating)
        # In `finally`, this also replaces the obscure exception that the NaNs may have caused.
        if not all(weights.isfinite().all() for weights in policy.parameters()):
            raise FloatingPointError(
                "training diverged: the policy's weights are no longer finite. Lower the learning "
                "rate, and check that the environment's rewards and observations are finite."
            )
