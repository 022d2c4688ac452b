import ctypes
import mmap

import numpy as np
import pytest

from dualnet_cpu import Cpu
from dualnet_cpu.plan import executable
from dualnet_cpu.threads import loops

POISON = 0xFF  # as a float it is NaN, so a stray read shows in the result
GAP = 256


def before_a_wall(array):
    """A copy whose last byte is followed by a page that nobody may read."""
    size = -(-max(array.nbytes, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.fixture
def guard_regions(monkeypatch):
    """Poisoned gaps around each buffer of the arena and after each thread's scratch space, checked after every run.
    Inputs and outputs end at an unreadable page."""
    layouts = []
    initialise, begin, run = (getattr(executable.CpuExecutable, name) for name in ("__init__", "_begin", "run"))

    def spread_out(buffers, alignment):
        end = GAP
        for buffer in buffers:
            buffer.offset, end = end, end + -(-buffer.nbytes // alignment) * alignment + GAP
        layouts.append(buffers)
        return [end]

    def guarded_init(self, *arguments):
        initialise(self, *arguments)
        self.buffers = layouts.pop()

    def guarded_begin(self, inputs):
        self._workspaces._idle.clear()
        self.space, outputs = begin(self, inputs)
        outputs = [before_a_wall(output) for output in outputs]
        for slot, output in enumerate(outputs, self._needs.bases - len(outputs)):
            self.space.bases[slot] = output.ctypes.data
        self.space.arena[:] = self.space.scratch[:] = POISON
        return self.space, outputs

    def guarded_run(self, inputs):
        outputs = run(self, inputs)
        for buffer in self.buffers:
            start, size = self._binding.resolve((buffer.offset, buffer.nbytes))
            self.space.arena[start : start + size] = POISON
        assert (self.space.arena == POISON).all(), "a kernel wrote outside its buffers"
        spare = self.space.scratch[:, max(self._needs.scratch_bytes, 8) : -loops.CLOCK_BYTES]
        assert (spare == POISON).all(), "a kernel wrote beyond its scratch space"
        return outputs

    monkeypatch.setattr(executable, "assign_offsets", spread_out)
    monkeypatch.setattr(executable.CpuExecutable, "__init__", guarded_init)
    monkeypatch.setattr(executable.CpuExecutable, "_begin", guarded_begin)
    monkeypatch.setattr(executable.CpuExecutable, "run", guarded_run)
    monkeypatch.setattr(Cpu, "upload", lambda self, memory: before_a_wall(np.asarray(memory)))
