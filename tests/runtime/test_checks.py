"""Each limit, on both of its sides."""

from dataclasses import replace

import pytest

from snaplight.errors import DeviceError
from snaplight.runtime.backend import Built
from snaplight.runtime.checks import check_built, check_plan
from snaplight.runtime.devices import find_device
from snaplight.runtime.opencl import OpenCLRunner
from snaplight.runtime.plan import Buffer, Image, Kernel, Launch, LaunchPlan, Scalar

SIGNATURE = """__kernel void k(__read_only image2d_array_t a, __read_only image2d_array_t b,
                             __write_only image2d_array_t c, __global float* d, int n)"""
LAUNCH = Launch(0, (0, 0, 1, 2, Scalar(1, "int32")), (2, 3, 4), (2, 3, 4))
PLAN = LaunchPlan(
    kernels=(Kernel("k", SIGNATURE + " {}", local_bytes=64),),
    memories=(Image(5, 6, 7, "float16"), Image(1, 1, 1, "float32"), Buffer(2000)),
    constants={},
    inputs=(),
    outputs=(),
    launches=(LAUNCH,),
)


def limited(**limits):
    device = find_device()
    return replace(device, limits=replace(device.limits, pointer_bytes=8, **limits))


@pytest.mark.parametrize(
    "limit, enough, short, message",
    [
        ("image_extents", (5, 6, 7), (4, 6, 7), "5 texels of width"),
        ("image_extents", (5, 6, 7), (5, 5, 7), "6 texels of height"),
        ("image_extents", (5, 6, 7), (5, 6, 6), "7 layers"),
        ("work_group_size", 24, 23, "24 work-items in a group"),
        ("work_item_sizes", (2, 3, 4), (2, 3, 3), "4 work-items along a group's z axis"),
        ("read_images", 2, 1, "2 images to read"),
        ("write_images", 1, 0, "1 images to write"),
        ("argument_bytes", 36, 35, "36 bytes of arguments"),
        ("local_bytes", 64, 63, "64 bytes of local memory"),
        ("allocation_bytes", 2000, 1999, "2000 bytes in one allocation"),
        ("memory_bytes", 3696, 3695, "3696 bytes of memory"),
    ],
)
def test_limits(limit, enough, short, message):
    check_plan(PLAN, limited(**{limit: enough}))
    with pytest.raises(DeviceError, match=f"needs {message}, but device"):
        check_plan(PLAN, limited(**{limit: short}))


@pytest.mark.parametrize("feature", ["images", "fp16", "fp64"])
def test_features(feature):
    source = "#pragma OPENCL EXTENSION cl_khr_fp16 : enable\n#pragma OPENCL EXTENSION cl_khr_fp64 : enable"
    plan = replace(PLAN, kernels=(Kernel("k", source),))
    capable = replace(find_device(), images=True, fp16=True, fp64=True)
    check_plan(plan, capable)
    with pytest.raises(DeviceError, match=f"needs {feature}, which device"):
        check_plan(plan, replace(capable, **{feature: False}))


def test_the_runner_checks_before_it_allocates():
    with pytest.raises(DeviceError, match="bytes in one allocation"):
        OpenCLRunner(replace(PLAN, memories=(*PLAN.memories, Buffer(2**50))))


def test_local_memory_that_only_the_compiler_sees():
    body = " { __local float t[16384]; t[n] = d[0]; barrier(CLK_LOCAL_MEM_FENCE); d[1] = t[0]; }"
    with pytest.raises(DeviceError, match="65536 bytes of local memory"):
        OpenCLRunner(replace(PLAN, kernels=(Kernel("k", SIGNATURE + body),)), "oclgrind")


def test_a_launch_must_give_every_argument():
    with pytest.raises(DeviceError, match="takes 5 arguments, but the plan gives it 3"):
        OpenCLRunner(replace(PLAN, launches=(replace(LAUNCH, arguments=(0, 0, 1)),)))


def test_a_kernel_may_allow_smaller_groups_than_its_device():
    register_hungry = Built(None, "k", 16, 0, 5)  # no CPU driver lowers the limit
    with pytest.raises(DeviceError, match=r"24 work-items in a group, .* allows 16 .*max_num_threads=16"):
        check_built(register_hungry, LAUNCH, find_device())
