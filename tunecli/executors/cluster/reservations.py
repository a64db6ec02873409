"""Reserving trials' resources on one node as Ray placement groups, which other jobs respect."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import ray
from ray.util import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tunecli.model.plan import Resources

NODE_ID_LABEL = "ray.io/node-id"
#: A released reservation is kept this long, so a sweep creates one for each slot, not each trial.
_IDLE_TIMEOUT_S = 1.0
#: The amounts that Ray reports as available lag behind a change by up to this many seconds.
_REPORT_DELAY_S = 0.4
#: Ray's resolution.
_MIN_AMOUNT = 1e-4
_RAY_NAMES = {"cpu": "CPU", "gpu": "GPU"}
_TUNECLI_NAMES = {ray_name: name for name, ray_name in _RAY_NAMES.items()}

# A lambda is pickled by value, so the task needs no `runtime_env`.
_get_gpu_ids = ray.remote(num_cpus=0, max_retries=0)(lambda: ray.get_gpu_ids())


def from_ray_resources(amounts: dict[str, float]) -> Resources:
    """Return Ray's `amounts` under tunecli's names, without those that trials cannot request."""
    return {
        _TUNECLI_NAMES.get(name, name): amount
        for name, amount in amounts.items()
        if name != "object_store_memory" and "_group_" not in name
    }


def build_bundle(resources: Resources) -> dict[str, float]:
    """Return the placement group bundle that holds a trial's `resources`."""
    bundle = {}
    for name, amount in resources.items():
        bundle[_RAY_NAMES.get(name, name)] = max(amount, _MIN_AMOUNT)
    if bundle.get("GPU", 0) > 1:
        bundle["GPU"] = math.ceil(bundle["GPU"])
    return bundle


class Reservation:
    """The placement `group` that holds `bundle`. It is None if `bundle` is empty."""

    def __init__(self, bundle: dict[str, float], group: Any) -> None:
        self.bundle = bundle
        self.group = group
        #: The ids of its GPUs, separated by commas.
        self.visible_devices = ""
        self.release_time = 0.0


class ReservationPool:
    """The reservations on the node `node_id`, which has the resources `capacity`. Thread-safe."""

    def __init__(self, node_id: str, capacity: Resources) -> None:
        self._node_id = node_id
        self._capacity = capacity
        self._condition = threading.Condition()
        self._pending_count = 0
        self._held_reservations: set[Reservation] = set()
        self._idle_reservations: list[Reservation] = []
        self._change_time = 0.0
        self._is_closed = False

    def compute_offer(self, available: Resources, query_time: float) -> Resources | None:
        """Return `available` plus what is held here, or None if `available` may be out of date."""
        with self._condition:
            if query_time < self._change_time + _REPORT_DELAY_S:
                return None
            amounts = Counter(available)
            for reservation in self._held_reservations:
                amounts.update(from_ray_resources(reservation.bundle))
        return {name: min(round(amounts[name], 4), total) for name, total in self._capacity.items()}

    def acquire_idle(self, resources: Resources) -> Reservation | None:
        """Return a reservation of `resources` if that needs no call to Ray."""
        bundle = build_bundle(resources)
        if not bundle:
            return Reservation(bundle, None)
        with self._condition:
            for reservation in reversed(self._idle_reservations):
                if reservation.bundle == bundle:
                    self._idle_reservations.remove(reservation)
                    return reservation
        return None

    def acquire(self, resources: Resources, is_cancelled: Callable[[], bool]) -> Reservation | None:
        """Wait for a reservation of `resources`. Return None once closed or `is_cancelled()`."""
        reservation = self.acquire_idle(resources)
        if reservation:
            return reservation
        with self._condition:
            if self._is_closed:
                return None
            self._pending_count += 1
        try:
            return self._create_reservation(resources, is_cancelled)
        finally:
            with self._condition:
                self._pending_count -= 1
                self._condition.notify_all()

    def release(self, reservation: Reservation) -> None:
        """Make `reservation` available to the next trial."""
        with self._condition:
            if reservation in self._held_reservations:
                reservation.release_time = time.monotonic()
                self._idle_reservations.append(reservation)

    def remove_idle(self, min_idle_s: float = _IDLE_TIMEOUT_S) -> None:
        """Return to Ray the reservations that were released at least `min_idle_s` ago."""
        with self._condition:
            cutoff_time = time.monotonic() - min_idle_s
            expired = [idle for idle in self._idle_reservations if idle.release_time <= cutoff_time]
            for reservation in expired:
                self._idle_reservations.remove(reservation)
        for reservation in expired:
            self._remove_reservation(reservation)

    def close(self) -> None:
        """Return all reservations to Ray, and create no more."""
        with self._condition:
            self._is_closed = True
            self._condition.wait_for(lambda: not self._pending_count)
            self._idle_reservations = list(self._held_reservations)
        self.remove_idle(0)

    def _create_reservation(
        self, resources: Resources, is_cancelled: Callable[[], bool]
    ) -> Reservation | None:
        self.remove_idle(0)
        bundle = build_bundle(resources)
        group = placement_group([bundle], bundle_label_selector=[{NODE_ID_LABEL: self._node_id}])
        self._change_time = time.monotonic()
        while not group.wait(1):
            idle_reservation = self.acquire_idle(resources)
            if idle_reservation or self._is_closed or is_cancelled():
                remove_placement_group(group)
                return idle_reservation
        reservation = Reservation(bundle, group)
        with self._condition:
            self._held_reservations.add(reservation)
            self._change_time = time.monotonic()
        if "GPU" in bundle:
            try:
                reservation.visible_devices = self._find_gpu_ids(reservation)
            except Exception:
                self._remove_reservation(reservation)
                raise
        return reservation

    def _find_gpu_ids(self, reservation: Reservation) -> str:
        """Ray reveals the GPUs of a placement group only to a task that runs in it."""
        result_reference = _get_gpu_ids.options(
            num_gpus=reservation.bundle["GPU"],
            scheduling_strategy=PlacementGroupSchedulingStrategy(reservation.group, 0),
        ).remote()
        while not ray.wait([result_reference], timeout=1)[0]:
            if self._is_closed:
                raise RuntimeError("the node was removed")
        return ",".join(map(str, ray.get(result_reference)))

    def _remove_reservation(self, reservation: Reservation) -> None:
        with self._condition:
            self._held_reservations.discard(reservation)
            self._change_time = time.monotonic()
        remove_placement_group(reservation.group)
