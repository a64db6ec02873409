"""Allocating the resources of nodes to trials."""

import math
from collections import Counter
from collections.abc import Mapping
from copy import copy
from functools import lru_cache
from typing import Self

from msgspec import Struct

from tunecli.model.commands import Placement
from tunecli.model.plan import Resources

#: Amounts are counted in integer millionths (units), so that fractions add up exactly.
_UNITS_PER_RESOURCE = 1_000_000


def _to_units(resources: Resources) -> dict[str, int]:
    return _convert_amounts(*resources.items())


@lru_cache
def _convert_amounts(*amounts: tuple[str, float]) -> dict[str, int]:
    # Rounding down lets three thirds fit. The small addend compensates for floating-point error.
    return {name: int(amount * _UNITS_PER_RESOURCE + 1e-3) for name, amount in amounts}


class _Node:
    """The capacity and the free units of one node."""

    def __init__(self, capacity: Resources) -> None:
        self.capacity: Resources = {}
        self.free_units: dict[str, int] = {}
        self.free_units_by_gpu: list[int] = []
        self.set_capacity(capacity)

    def set_capacity(self, capacity: Resources) -> None:
        """Change the capacity. Allocations remain, even if they exceed the new `capacity`."""
        old_units = _to_units(self.capacity)
        new_units = _to_units(capacity)
        for name in old_units | new_units:
            difference = new_units.get(name, 0) - old_units.get(name, 0)
            self.free_units[name] = self.free_units.get(name, 0) + difference
        added_gpu_count = math.ceil(capacity.get("gpu", 0)) - len(self.free_units_by_gpu)
        self.free_units_by_gpu += [_UNITS_PER_RESOURCE] * added_gpu_count
        self.capacity = capacity

    def find_gpus(
        self, requested_units: dict[str, int], allowed_gpus: frozenset[int] | None
    ) -> tuple[int, ...] | None:
        """Return the GPUs to use among `allowed_gpus`, or None if `requested_units` do not fit."""
        for name, amount in requested_units.items():
            if self.free_units.get(name, 0) < amount:
                return None
        gpu_units = requested_units.get("gpu", 0)
        if not gpu_units:
            return ()
        units_per_gpu = min(gpu_units, _UNITS_PER_RESOURCE)
        gpu_count = math.ceil(gpu_units / _UNITS_PER_RESOURCE)
        candidates = [
            index for index, free in enumerate(self.free_units_by_gpu) if free >= units_per_gpu
        ]
        if allowed_gpus is not None:
            candidates = [index for index in candidates if index in allowed_gpus]
        if len(candidates) < gpu_count:
            return None
        # Best fit: filling partly used GPUs first keeps the others entirely free.
        candidates.sort(key=self.free_units_by_gpu.__getitem__)
        return tuple(candidates[:gpu_count])

    def adjust_free_units(self, units: dict[str, int], gpus: tuple[int, ...], sign: int) -> None:
        """Add `units` on `gpus` to the free units if `sign` is 1, or subtract them if it is -1."""
        for name, amount in units.items():
            self.free_units[name] = self.free_units.get(name, 0) + sign * amount
        for index in gpus:
            self.free_units_by_gpu[index] += sign * min(units["gpu"], _UNITS_PER_RESOURCE)


class _SharedState(Struct):
    """What an allocator has in common with its restricted views."""

    nodes: dict[str, _Node]
    max_trials: int | None
    trial_count: int = 0


class ResourceAllocator:
    """Tracks the free resources of `nodes`, for all experiments that run concurrently.

    At most `max_trials` trials hold an allocation at once. If `elastic` is true, nodes may join
    later, so a trial that fits on no node waits instead of failing.
    """

    def __init__(
        self, nodes: Mapping[str, Resources], max_trials: int | None = None, elastic: bool = False
    ) -> None:
        self.elastic = elastic
        self._state = _SharedState({}, max_trials)
        self._allowed_gpus: frozenset[int] | None = None
        self.set_nodes(nodes)

    def restrict_gpus(self, indices: frozenset[int]) -> Self:
        """Return a view that shares all allocations, and places trials only on GPUs `indices`."""
        view = copy(self)
        view._allowed_gpus = indices
        return view

    def set_nodes(self, nodes: Mapping[str, Resources]) -> None:
        """Replace the capacities by node name. The name of a removed node must not be reused."""
        self._state.nodes = {name: self._state.nodes.get(name) or _Node({}) for name in nodes}
        for name, node in self._state.nodes.items():
            node.set_capacity(nodes[name])

    def set_max_trials(self, max_trials: int) -> None:
        """Replace the limit on concurrent trials. Existing allocations remain."""
        self._state.max_trials = max_trials

    def limit_trials(self, max_trials: int) -> bool:
        """Allow at most `max_trials` at once. Return whether that is below the jobs or CPUs."""
        previous_limit = self._state.max_trials
        if previous_limit is None:
            self._state.max_trials = max_trials
            return max_trials < sum(
                node.capacity.get("cpu", 0) for node in self._state.nodes.values()
            )
        self._state.max_trials = min(previous_limit, max_trials)
        return max_trials < previous_limit

    def clamp_trial_count(self, count: int) -> int:
        """Return how many of `count` further trials `max_trials` allows now."""
        if self._state.max_trials is None:
            return count
        return max(0, min(count, self._state.max_trials - self._state.trial_count))

    def find_placement(self, resources: Resources) -> Placement | None:
        """Return a placement on the first node that has `resources` free, without allocating."""
        if self._state.max_trials is not None and self._state.trial_count >= self._state.max_trials:
            return None
        requested_units = _to_units(resources)
        for name, node in self._state.nodes.items():
            gpus = node.find_gpus(requested_units, self._allowed_gpus)
            if gpus is not None:
                return Placement(name, gpus)
        return None

    def allocate(self, placement: Placement, resources: Resources) -> None:
        """Reserve `resources` at `placement`, which `find_placement` has just returned."""
        self._state.trial_count += 1
        self._state.nodes[placement.node].adjust_free_units(
            _to_units(resources), placement.gpus, -1
        )

    def release(self, placement: Placement, resources: Resources) -> None:
        """Free the `resources` that were allocated at `placement`, whose node may be removed."""
        self._state.trial_count -= 1
        if placement.node in self._state.nodes:
            self._state.nodes[placement.node].adjust_free_units(
                _to_units(resources), placement.gpus, +1
            )

    def describe_shortage(self, resources: Resources) -> str | None:
        """Return why `resources` fit on no node even if it is idle, or None if they fit on one."""
        capacities = [node.capacity for node in self._state.nodes.values()]
        for capacity in capacities:
            if _Node(capacity).find_gpus(_to_units(resources), self._allowed_gpus) is not None:
                return None
        max_amounts = {}
        for name in resources:
            max_amounts[name] = max((capacity.get(name, 0) for capacity in capacities), default=0)
        if self._allowed_gpus is not None:
            max_amounts["gpu"] = len(self._allowed_gpus)
        names = [name for name in resources if resources[name] > max_amounts[name]]
        if not names:  # Each amount fits on some node, but no node has all of them.
            names = list(resources)
        requested = ", ".join(f"{name}: {resources[name]:.12g}" for name in names)
        available = ", ".join(f"{name}: {max_amounts[name]:.12g}" for name in names)
        if self.elastic:
            return f"a trial needs {requested}, but the most that a node can spare is {available}"
        return f"a trial needs {requested}, but this machine offers {available}"

    def get_usage(self) -> dict[str, tuple[float, float]]:
        """Return the (allocated, total) amounts over all nodes, by resource name."""
        total_units: Counter[str] = Counter()
        free_units: Counter[str] = Counter()
        for node in self._state.nodes.values():
            total_units.update(_to_units(node.capacity))
            free_units.update(node.free_units)
        usage = {}
        for name, total in total_units.items():
            allocated = total - free_units[name]
            usage[name] = (allocated / _UNITS_PER_RESOURCE, total / _UNITS_PER_RESOURCE)
        return usage
