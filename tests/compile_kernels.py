"""Compiles, with no GPU, every Triton kernel at the shapes that a training step launches. Prints their names.

It is a script because Triton cannot compile in a process that has its interpreter on.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import fastlife
from fastlife.ops import backends, chain
from fastlife.speed.networks import UNet
from fastlife.speed.steps import first_job, on_backend
from fastlife_kernels import gpu
from helpers import tasks

TYPES = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.float64: "*fp64", torch.int64: "*i64"}
launches = {}


def record(kernel, grid, *arguments, **options):
    signature, constants, aligned = {}, {}, {}
    for i, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name], aligned[i,] = TYPES[value.dtype], [["tt.divisibility", 16]]
        else:
            signature[parameter.name] = "fp32" if isinstance(value, float) else "i32"
    launches[repr((kernel.__name__, signature, constants))] = ASTSource(kernel, signature, constants, aligned), options


def in_bfloat16(self, *arguments, start=chain.Chain.__init__):
    start(self, *arguments)
    self.hidden = torch.bfloat16


learner = fastlife.create("dts", device="cpu")
learner.learn(tasks()[0], steps=1)
gpu.launch, backends._obstacle = record, lambda *_: None
learner = on_backend(learner, "triton")
fastlife.ops.forward(learner.state.student.decoder.layers, torch.zeros(64, 64), "triton")  # float32, as in inference
chain.Chain.__init__ = in_bfloat16
first_job(learner, tasks()[1])(0)
unet = UNet(3, 32)
fastlife.ops.forward(unet, (torch.zeros(64, 3, 32, 32), torch.zeros(64)), "triton").sum().backward()
gpu.max_pool(torch.zeros(64, 32, 32, 64), torch.zeros(64, 16, 16, 64), 3, 2, 1)
gpu.gram(torch.zeros(200, 2048), shift=torch.zeros(2048).double())
gpu.gram(torch.zeros(2048, 200).double(), torch.zeros(2048, 200).double())

for source, options in launches.values():
    compiled = triton.compile(
        source, target=GPUTarget("cuda", int(sys.argv[1]), 32), options=options | {"enable_fp_fusion": True}
    )
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= 99 * 1024, source.constants  # the least that any supported GPU has
    print(source.name)
