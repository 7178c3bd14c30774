"""A CPU device that queues its work as a GPU does, and runs it as late as it may."""

import collections
import ctypes
import functools

from sparkgpu.kernel.targets.cpu import CpuDevice


class DeferredDevice(CpuDevice):
    """Host memory that is touched without waiting for the device gives wrong answers here."""

    on_host = echoes = False

    def __init__(self, kind, threads):
        super().__init__(threads)
        self._queue, self._done = collections.deque(), 0
        self.relay = self

    def prepare(self, launch):
        run = super().prepare(launch)
        return lambda step=0: self._queue.append(functools.partial(run, step))

    def _copier(self, pairs):
        return functools.partial(self._queue.append, super()._copier(pairs))

    def mark(self):
        return functools.partial(self._catch_up, self._done + len(self._queue))

    def _catch_up(self, count):
        check, self.check = self.check, lambda: None
        while self._done < count:
            self._done += 1
            self._queue.popleft()()
        self.check = check

    def fetch(self, address, host):
        ready = self.mark()

        def wait():
            ready()
            ctypes.memmove(host.ctypes.data, address, host.nbytes)

        return wait

    def deliver(self, host, address):
        """As early as it may, so that it spoils what queued work has yet to read there."""
        ctypes.memmove(address, host.ctypes.data, host.nbytes)

    def upload(self, source, target):
        self.synchronize()
        super().upload(source, target)

    def download(self, source, target):
        self.synchronize()
        super().download(source, target)

    def release(self, address):
        self.synchronize()
        super().release(address)
