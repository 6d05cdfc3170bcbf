"""What must hold inside the admission queue and the host cache at any moment."""

from collections import Counter


def check_queue(queue):
    assert len(queue._inside) <= queue._capacity + queue._spare
    assert queue._inside == sum(queue._places.values(), Counter())
    assert not queue._queues or not queue._fits(*queue._next())


def check_cache(cache):
    check_queue(cache.queue)
    assert len(cache._loaded) + cache._arriving <= cache._capacity
    assert all(map(cache.queue.in_use, cache._loading))
