"""`python -m tests.cuda.compile_for CAPABILITY DTYPE`: compiles every launch that the real models' steps make.

It needs no GPU, but a process of its own, where Triton is not interpreting. Prints each kernel's most shared memory.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from gateway.kernels.cuda.card import Card
from gateway.kernels.cuda.kernels import CudaKernels
from tests.cuda.meta import META, DeviceWatch, heaviest_steps, meta_runner
from tests.support.real_shapes import REAL_SHAPES

capability, dtype, shared = int(sys.argv[1]), getattr(torch, sys.argv[2]), {}


class AbsentDriver:
    def get_current_target(self):
        return GPUTarget("cuda", capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(kernel, grid, *arguments, **constants):
    assert all(0 < size < limit for size, limit in zip(grid, (2**31, 2**16, 2**16), strict=False)), grid
    compiled = kernel.warmup(*arguments, grid=grid, **constants)
    assert compiled.asm["cubin"]
    name = f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"
    shared[name] = max(shared.get(name, 0), compiled.metadata.shared)


class Compiling(CudaKernels):
    def capture(self, step):
        step()
        return step


triton.runtime.driver.set_active(AbsentDriver())
for model in sys.argv[3:] or REAL_SHAPES:
    runner = meta_runner(model, Compiling(META, dtype, card=Card(divmod(capability, 10), 100, compile_only)), True, 1)
    with DeviceWatch():  # lets values be read, as zeros
        heaviest_steps(runner, 1 << 30)
        assert runner.capture()
print(json.dumps(shared))
