"""MNN 3.6.1, as recorded figures: this suite neither builds nor runs it.

MNN's own OpenCL kernels were captured with the device reported as an Adreno 740, in fp16, and priced by the
cost model. Its tuner was given the model's price in place of timings, and each figure is the better of its
image and buffer modes. Outputs were checked against onnxruntime. Weight transforms and the conversions of
inputs and outputs are left out.
"""

from __future__ import annotations

from benchmarks.clock import Clock
from benchmarks.results import Timing
from benchmarks.workloads import Workload

RECORDED_GPU = 740
RECORDED = {
    "3,64,224,7,2": Timing(233, 1, None),
    "64,64,56,3,1": Timing(160, 3, None, note="Winograd"),
    "128,128,28,3,1": Timing(130, 3, None, note="Winograd"),
    "256,256,14,3,1": Timing(116, 3, None, note="Winograd"),
    "512,512,7,3,1": Timing(157, 3, None, note="Winograd"),
    "64,256,56,1,1": Timing(104, 1, None),
    "1024,256,14,1,1": Timing(135, 1, None),
    "96,24,56,1,1": Timing(19, 1, None),
    "144,144,56,3,1,g144": Timing(32, 1, None),
    "576,576,14,3,2,g576": Timing(9, 1, None),
    "matmul:197x768x3072": Timing(904, 1, None, note="200 rows"),
    "int4:1x4096x4096x32": Timing(162, 1, None),
    "int4:1x4096x4096x128": Timing(138, 1, None),
    "resnet18": Timing(2965, 61, None),
    "resnet50": Timing(8967, 102, None),
    "mobilenet_v2": Timing(1953, 68, None),
}


def measure(workload: Workload, clock: Clock) -> Timing | None:
    """The figures are the model's for one chip, and compare with nothing else."""
    return RECORDED.get(workload.name) if clock.modelled and clock.gpu == RECORDED_GPU else None
