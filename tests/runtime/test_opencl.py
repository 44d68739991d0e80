"""The runner, on small hand-written kernels."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest

from snaplight.errors import DeviceError, InputError
from snaplight.runtime.devices import find_device
from snaplight.runtime.opencl import OpenCLRunner
from snaplight.runtime.plan import Buffer, Image, Kernel, Launch, LaunchPlan, Port, Scalar
from snaplight.runtime.programs import build_program, source_for

SCALE = Kernel(
    "scale",
    """__kernel void scale(__global const float* x, __global float* y, float factor) {
      y[get_global_id(0)] = factor * x[get_global_id(0)];
    }""",
)
ADD_IMAGES = Kernel(
    "add",
    """__kernel void add(__read_only image2d_array_t a, __read_only image2d_array_t b,
                         __write_only image2d_array_t y) {
      const sampler_t border = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP | CLK_FILTER_NEAREST;
      int4 at = (int4)(get_global_id(0), get_global_id(1), get_global_id(2), 0);
      write_imagef(y, at, read_imagef(a, border, at) + read_imagef(b, border, at + (int4)(1, 0, 0, 0)));
    }""",
)
NEGATE = Kernel(
    "negate",
    """__kernel void negate(__global const char* x, __global char* y) {
      y[get_global_id(0)] = !x[get_global_id(0)];
    }""",
)
X = np.arange(8, dtype="float32")

on_each_device = pytest.mark.parametrize("device", [None, "oclgrind"])


def scale_plan(shape=(8,), kernel=SCALE):
    """y = 3 * (2 * x), by two launches of one kernel."""
    size = int(np.prod(shape))
    return LaunchPlan(
        kernels=(kernel,),
        memories=(Buffer(4 * size), Buffer(4 * size), Buffer(8 * size)),
        constants={},
        inputs=(Port("x", shape, "float32", 0),),
        outputs=(Port("y", shape, "float32", 2),),
        launches=(
            Launch(0, (0, 1, Scalar(2, "float32")), (size, 1, 1), (1, 1, 1)),
            Launch(0, (1, 2, Scalar(3, "float32")), (size, 1, 1), (1, 1, 1)),
        ),
    )


@on_each_device
@pytest.mark.parametrize("shape", [(8,), (2, 3), (), (0, 3)])
def test_each_launch_keeps_its_own_arguments(device, shape):
    x = np.random.default_rng(0).integers(1, 9, shape).astype("float32")
    (y,) = OpenCLRunner(scale_plan(shape), device, poison=True).run([x])
    np.testing.assert_array_equal(y, 6 * x, strict=True)


@on_each_device
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("extents", [(5, 3, 2), (3, 1, 1)])
def test_images_are_row_major_with_a_zero_border(device, dtype, extents):
    shape = (*reversed(extents), 4)
    x, w = np.random.default_rng(0).integers(-9, 9, (2, *shape)).astype(dtype)
    plan = LaunchPlan(
        kernels=(ADD_IMAGES,),
        memories=(Image(*extents, dtype),) * 3,
        constants={1: np.asfortranarray(w)},
        inputs=(Port("x", shape, dtype, 0),),
        outputs=(Port("y", shape, dtype, 2),),
        launches=(Launch(0, (0, 1, 2), extents, (1, 1, 1)),),
    )
    runner = OpenCLRunner(plan, device, poison=True)
    shifted = np.pad(w[:, :, 1:], [(0, 0), (0, 0), (0, 1), (0, 0)])
    for given in (x, -x):
        np.testing.assert_array_equal(runner.run([given])[0], given + shifted, strict=True)


@pytest.mark.parametrize("width, size", [(2, 5), (0, 0)])
def test_a_tensor_may_be_smaller_than_its_image(width, size):
    port = Port("x", (size,), "float32", 0)
    plan = LaunchPlan((), (Image(width, 1, 1, "float32"),), {}, (port,), (port,), ())
    np.testing.assert_array_equal(OpenCLRunner(plan, poison=True).run([X[:size]])[0], X[:size], strict=True)


def test_booleans():
    ports = Port("x", (3,), "bool", 0), Port("y", (3,), "bool", 1)
    launch = Launch(0, (0, 1), (3, 1, 1), (1, 1, 1))
    plan = LaunchPlan((NEGATE,), (Buffer(3), Buffer(3)), {}, ports[:1], ports[1:], (launch,))
    x = np.array([True, False, True])
    np.testing.assert_array_equal(OpenCLRunner(plan).run([x])[0], ~x, strict=True)


def test_outputs_that_share_memory_are_separate_arrays():
    plan = scale_plan()
    plan = replace(
        plan,
        memories=(*plan.memories, Buffer(8)),
        constants={3: np.array(7, "int64")},
        outputs=(*plan.inputs, *plan.outputs, Port("view", (2, 4), "float32", 2), Port("c", (), "int64", 3)),
    )
    runner = OpenCLRunner(plan, poison=True)
    for array in runner.run([X]):
        array[...] = 0
    outputs = runner.run([X])
    runner.run([-X])
    for got, want in zip(outputs, [X, 6 * X, 6 * X.reshape(2, 4), np.array(7, "int64")], strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("in_image", [False, True])
def test_poison_shows_memory_that_nothing_wrote(dtype, in_image):
    memory = Image(2, 1, 1, dtype) if in_image else Buffer(32)
    plan = LaunchPlan((), (memory,), {}, (), (Port("y", (8,), dtype, 0),), ())
    assert np.isnan(OpenCLRunner(plan, poison=True).run([])[0]).all()


def test_threads_may_share_a_runner():
    runner = OpenCLRunner(scale_plan())
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: runner.run([X + n])[0], range(200)))
    np.testing.assert_array_equal(results, [6 * (X + n) for n in range(200)])


def test_profile_gives_a_time_for_each_launch():
    plan = scale_plan()
    empty = replace(plan.launches[0], global_size=(0, 1, 1))
    runner = OpenCLRunner(replace(plan, launches=(*plan.launches, empty)))
    assert [time > 0 for time in runner.profile([X], repeat=3)] == [True, True, False]
    with pytest.raises(InputError, match="at least 1"):
        runner.profile([X], repeat=0)


def test_progress_counts_kernels():
    calls = []
    OpenCLRunner(replace(scale_plan(), kernels=(SCALE, NEGATE)), progress=lambda *call: calls.append(call))
    assert calls == [(1, 2), (2, 2)]


@pytest.mark.parametrize("inputs", [[], [X, X], [X[:4]], [X.astype("int32")]])
def test_run_checks_its_inputs(inputs):
    with pytest.raises(InputError):
        OpenCLRunner(scale_plan()).run(inputs)


def test_a_kernel_is_built_once_for_all_runners():
    OpenCLRunner(scale_plan())
    builds = build_program.cache_info().misses
    OpenCLRunner(scale_plan((3,)))
    assert build_program.cache_info().misses == builds


def test_intels_cpu_runtime_gets_a_hint_and_a_gpu_does_not():
    intel = replace(find_device(), driver="intel", kind="cpu")
    assert "vec_type_hint" in source_for(intel, SCALE)
    assert source_for(replace(intel, kind="gpu"), SCALE) == SCALE.source


@on_each_device
def test_compiler_warnings_are_not_shown(device, capfd):
    noisy = replace(SCALE, source="#warning chatter\n" + SCALE.source)
    with warnings.catch_warnings(action="error"):
        OpenCLRunner(scale_plan(kernel=noisy), device)
    assert capfd.readouterr() == ("", "")


@on_each_device
def test_a_failed_build_names_the_first_error(device):
    broken = replace(SCALE, source=SCALE.source.replace("factor *", "first * second *"))
    with pytest.raises(DeviceError, match=r"\Akernel scale does not build .*undeclared.*'first'\Z"):
        OpenCLRunner(scale_plan(kernel=broken), device)


def test_a_driver_error_is_one_line():
    with pytest.raises(DeviceError, match=r"\Adevice .* could not create kernel absent: .*\Z"):
        OpenCLRunner(scale_plan(kernel=replace(SCALE, name="absent")))


def test_oclgrind_reports_an_access_out_of_range(capfd):
    plan = scale_plan()
    overrun = replace(plan.launches[0], global_size=(9, 1, 1))
    OpenCLRunner(replace(plan, launches=(overrun,)), "oclgrind").run([X])
    assert "Invalid write" in capfd.readouterr().err


def test_the_runner_imports_no_compiler():
    script = "import sys, snaplight.runtime.opencl; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"tvm", "tvm_ffi", "onnx"} & set(modules)
    layers = {name.split(".")[1] for name in modules if name.startswith("snaplight.")}
    assert layers == {"errors", "runtime", "targets"}


def test_a_kernel_that_the_driver_aborts_fails_the_run(monkeypatch):
    def abort(queue, *_):
        event = cl.UserEvent(queue.context)
        event.set_status(cl.status_code.OUT_OF_RESOURCES)
        return event

    runner = OpenCLRunner(scale_plan())
    with monkeypatch.context() as patch, pytest.raises(DeviceError, match="could not run the model"):
        patch.setattr(cl, "enqueue_nd_range_kernel", abort)
        runner.run([X])
    assert (runner.run([X])[0] == 6 * X).all()
