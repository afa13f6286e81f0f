import threading

from hypothesis import given
from hypothesis import strategies as st

from bundles.utils.concurrency import prefetch_batches


@given(st.integers(0, 20), st.integers(1, 5))
def test_prefetch_batches_preserves_order(item_count, batch_size):
    futures = prefetch_batches(str, range(item_count), batch_size)

    assert [future.result() for future in futures] == [str(item) for item in range(item_count)]


@given(st.integers(0, 20), st.integers(1, 5))
def test_prefetch_batches_starts_at_most_two_batches_early(item_count, batch_size):
    started_items = []

    for index, _ in enumerate(prefetch_batches(started_items.append, range(item_count), batch_size)):
        assert len(started_items) <= index + 2 * batch_size
    assert sorted(started_items) == list(range(item_count))


def test_prefetch_batches_leaves_no_idle_thread():
    futures = prefetch_batches(lambda _: threading.current_thread(), range(3), 1)
    thread = next(futures).result()

    thread.join(timeout=30)

    assert not thread.is_alive()
