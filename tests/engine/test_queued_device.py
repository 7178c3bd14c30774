"""Exchanges and spilling on a device that lags behind the host, as a GPU does."""

from unittest.mock import Mock

import numpy as np
import pytest

from sparkgpu.sidecar.engine import resident_stepper, trade
from tests.engine.deferred import DeferredDevice
from tests.engine.kernels import assert_close, diffused, heat2, noise, summed, window_sum
from tests.harness import DEVICE


@pytest.fixture(autouse=True)
def lagging(monkeypatch):
    if DEVICE != "cuda":
        monkeypatch.setattr("sparkgpu.kernel.open_device", DeferredDevice)
    monkeypatch.setattr(resident_stepper, "_OVERLAP_CELLS", 1)


def watch_relays(vc):
    relays = [state.store.device.relay for state in vc._fleet.states.values()]
    for relay in relays:
        relay.deliver = Mock(wraps=relay.deliver)
    return [relay.deliver for relay in relays]


@pytest.mark.parametrize("quick_bytes", [0, 1 << 30])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("mode", ["nearest", "wrap"])
def test_steps_overlap_their_exchange(local, monkeypatch, quick_bytes, fused, mode):
    monkeypatch.setattr(trade, "_QUICK_BYTES", quick_bytes)
    vc, array = local(4), noise(40, 50)
    vc._runner.fuse_steps, deliveries = fused, watch_relays(vc)
    v = vc.parallelize(array, chunks=(10, 25))
    for steps in (1, 2, 75):
        v = v.iterate(heat2, 0.1, steps=steps, mode=mode)
    assert_close(v.collect(), diffused(array, 0.1, 78, mode))
    assert [deliver.called for deliver in deliveries] == [quick_bytes == 0] * 4
    for store in (state.store for state in vc._fleet.states.values()):
        assert store.pool.used == sum(tile.resident[0].nbytes for tile in store._resident)


def test_steps_do_without_the_relay_where_it_has_no_memory(local, monkeypatch):
    monkeypatch.setattr(trade, "_QUICK_BYTES", 0)
    vc, array = local(2), noise(40, 50)
    pool, asked = vc._fleet.states["0"].store.pool, []
    take, deliveries = pool.take, watch_relays(vc)
    monkeypatch.setattr(pool, "take", lambda n: asked.append(n) if n == 208 else take(n))
    found = vc.parallelize(array, chunks=(20, 50)).iterate(heat2, 0.1, steps=9).collect()
    assert_close(found, diffused(array, 0.1, 9))
    assert asked
    assert [deliver.call_count for deliver in deliveries] == [0, 8]


def test_a_chain_of_exchanges(local):
    vc, expected = local(3, tile_bytes=1), noise(30, 40)
    v = vc.parallelize(expected, chunks=(7, 25))
    for radius in (1, 2, 1, 1):
        v, expected = v.vmap(window_sum, radius), summed(expected, radius)
    assert_close(v.collect(), expected)


@pytest.mark.parametrize("host_limit", ["64k", "4m"])
def test_spilled_steps(local, host_limit):
    vc, array = local(2, memory_limit="128k", host_memory_limit=host_limit), noise(300, 400)
    found = vc.parallelize(array).iterate(heat2, 0.2, steps=21).collect()
    assert vc.stats()["spilled_bytes"] > 0
    np.testing.assert_array_equal(found, local(1).parallelize(array).iterate(heat2, 0.2, steps=21))
    assert_close(found, diffused(array, 0.2, 21))
