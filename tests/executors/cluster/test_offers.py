"""A node offers the resources that other jobs do not hold, which changes while trials run."""

from tunecli.engine.resources import ResourceAllocator

TRIAL = {"cpu": 1, "gpu": 1}


def test_allocator_keeps_allocations_when_offer_changes():
    allocator = ResourceAllocator({"a": {"cpu": 2, "gpu": 1}}, elastic=True)
    first = allocator.find_placement(TRIAL)
    allocator.allocate(first, TRIAL)
    assert allocator.find_placement(TRIAL) is None

    allocator.set_nodes({"a": {"cpu": 2, "gpu": 2}})
    second = allocator.find_placement(TRIAL)
    allocator.allocate(second, TRIAL)
    assert (first.gpus, second.gpus) == ((0,), (1,))

    allocator.set_nodes({"a": {"cpu": 2, "gpu": 1}})
    allocator.release(first, TRIAL)
    assert allocator.find_placement(TRIAL) is None
    allocator.release(second, TRIAL)
    assert allocator.find_placement(TRIAL)
    assert allocator.get_usage() == {"cpu": (0, 2), "gpu": (0, 1)}
