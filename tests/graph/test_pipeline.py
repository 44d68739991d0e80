"""Relax modules through `tvm.compile` and `snaplight.compile`."""

import re
import subprocess
import sys

import numpy as np
import pytest
import tvm
from tvm import relax, te, tirx, topi
from tvm.relax import op
from tvm.s_tir import dlight

import snaplight as sl
from tests.support import assert_close, conv2d, prim_func, random, relax_module, run, scheduled

SHAPE = (1, 6, 7, 5)
FIRST, SECOND = random((8, 6, 3, 3)) / 7, random((5, 8, 3, 3)) / 8


def network(between=op.nn.relu):
    def build(x):
        hidden = between(op.nn.conv2d(x, relax.const(FIRST), padding=1))
        return op.nn.conv2d(hidden, relax.const(SECOND), padding=1)

    return build


def reference(x, between=lambda x: np.maximum(x, 0)):
    return conv2d(between(conv2d(x, FIRST, padding=(1,) * 4)), SECOND, padding=(1,) * 4)


def build(mod, target="adreno-740", **options):
    """The executable and its OpenCL source. The wheel has no runtime to run them on."""
    target, before = sl.target(target), tvm.ir.save_json(mod)
    built = tvm.compile(
        mod, target, relax_pipeline=sl.relax_pipeline(target, **options), tir_pipeline=sl.TIR_PIPELINE
    )
    assert tvm.ir.save_json(mod) == before
    return built, built.mod.imports[0].imports[0].inspect_source()


def check(mod, expected, x, **options):
    before = tvm.ir.save_json(mod)
    model = sl.compile(mod, shapes={"x": x.shape}, **options)
    assert tvm.ir.save_json(mod) == before
    assert_close(run(model, x)[0], expected)
    return model


@pytest.mark.parametrize(("dtype", "write"), [(None, "write_imagef("), ("float16", "write_imageh(")])
def test_both_routes_give_the_same_kernels(dtype, write):
    mod = relax_module(network(), x=SHAPE)
    _, source = build(mod, dtype=dtype)
    kernels = sl.compile(mod, dtype=dtype).plan.kernels
    assert set(re.findall(r"Function: (\w+)", source)) == {kernel.name for kernel in kernels}
    stores = f"{write}out"
    assert source.count(stores) == sum(kernel.source.lower().count(stores) for kernel in kernels) > 0


@pytest.mark.parametrize("target", ["adreno-630", "adreno-830", "qcom/adreno-opencl-texture"])
def test_targets(target):
    mod = relax_module(network(), x=SHAPE)
    assert "image2d_array_t" in build(mod, target)[1]
    check(mod, reference(random(SHAPE)), random(SHAPE), target=target)


def test_a_target_without_room_for_textures_gets_buffers():
    mod, target = relax_module(network(), x=SHAPE), sl.target(texture_spatial_limit=0)
    assert "image2d_array_t" not in build(mod, target)[1]
    check(mod, reference(random(SHAPE)), random(SHAPE), target=target)


def test_the_vm_takes_all_storage_from_its_one_device():
    lowered = sl.relax_pipeline("adreno-740")(relax_module(network(), x=SHAPE))["main"].script()
    assert set(re.findall(r"alloc_storage\(R.shape\(\[\d+\]\), (\d+)", lowered)) == {"0"}
    assert set(re.findall(r"alloc_tensor\(.*, (\d+)\)", lowered)) > {"0"}  # which names the scope


@pytest.mark.parametrize("axes", [[0], [2, 3]], ids=["batch", "height and width"])
def test_symbolic_shapes(axes):
    shape = [tirx.Var(f"n{axis}", "int64") if axis in axes else n for axis, n in enumerate(SHAPE)]
    mod = relax_module(network(lambda x: op.nn.softmax(op.nn.max_pool2d(x, 1), 1)), x=shape)
    assert "__kernel" in build(mod)[1]
    x = random([n + 2 * (axis in axes) for axis, n in enumerate(SHAPE)])
    model = check(mod, reference(x, lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)), x)
    assert [kernel.rule for kernel in model.kernels].count("conv") == 2


BETWEEN = {
    "argmax": (
        lambda x: x + op.argmax(x, 1, keepdims=True).astype("float32"),
        lambda x: x + x.argmax(1, keepdims=True),
    ),
    "cumsum": (lambda x: op.cumsum(x, 2), lambda x: x.cumsum(2)),
    "cumsum of the last axis": (lambda x: op.cumsum(x, -1), lambda x: x.cumsum(-1)),
    "cumprod": (lambda x: op.cumprod(x, 1), lambda x: x.cumprod(1)),
    "sort": (lambda x: op.sort(x, 1), lambda x: np.sort(x, 1)),
    "argsort": (lambda x: op.argsort(x, 3).astype("float32"), lambda x: np.argsort(x, 3)),
    "topk": (lambda x: op.topk(x, 8, 1, "values"), lambda x: -np.sort(-x, 1)),
    "scatter": (
        lambda x: op.scatter_elements(x, relax.const([[[[2]]]], "int64"), relax.const([[[[9.0]]]]), 1),
        lambda x: np.where(np.arange(x.size).reshape(x.shape) == 2 * 35, 9, x),
    ),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_an_opaque_operator_between_convs(name):
    between, expected = BETWEEN[name]
    mod = relax_module(network(between), x=SHAPE)
    assert "image2d_array_t" in build(mod)[1]
    model = check(mod, reference(random(SHAPE), expected), random(SHAPE))
    assert [kernel.rule for kernel in model.kernels].count("conv") == 2


def test_a_function_that_the_user_scheduled():
    hidden = te.placeholder([tirx.const(n, "int64") for n in (1, 8, 7, 5)])
    own = scheduled(prim_func(hidden, topi.nn.relu(hidden)), [dlight.gpu.Fallback()])

    def call(x):
        builder = relax.BlockBuilder.current()
        x = builder.emit(x)
        return relax.call_tir(builder.add_func(own.without_attr("global_symbol"), "own"), [x], x.ty)

    mod = relax_module(network(call), x=SHAPE)
    assert "own_kernel" in build(mod)[1]
    model = check(mod, reference(random(SHAPE)), random(SHAPE))
    assert [kernel.rule for kernel in model.kernels if kernel.name == "own"] == ["none"]


@pytest.mark.parametrize("private", [True, False])
def test_a_function_that_calls_another(private):
    builder = relax.BlockBuilder()
    x = relax.Var("x", relax.TensorType(SHAPE, "float32"))
    with builder.function("helper", [x], private=private):
        helper = builder.emit_func_output(network()(x))
    x = relax.Var("x", x.ty)
    with builder.function("main", [x]):
        builder.emit_func_output(op.negative(helper(x)))
    built, _ = build(builder.get())
    assert ("@helper" in built.as_text()) != private
    check(builder.get(), -reference(random(SHAPE)), random(SHAPE))


def test_several_entry_functions():
    mod = relax_module(network(), x=SHAPE)
    mod["other"] = relax_module(op.exp, x=(3, 4))["main"].with_attr("global_symbol", "other")
    built, _ = build(mod)
    assert {"main", "other"} <= set(re.findall(r"@(\w+):", built.as_text()))
    model = check(mod, reference(random(SHAPE)), random(SHAPE))
    assert not any("exp" in kernel.name for kernel in model.kernels)


def test_a_branch_needs_the_vm():
    def choose(x, flag):
        return relax.If(flag, network()(x), op.negative(network()(x)))

    mod = relax_module(choose, dataflow=False, x=SHAPE, flag=relax.TensorType((), "bool"))
    assert "image2d_array_t" in build(mod)[1]
    with pytest.raises(sl.ModelError, match="If cannot be part of a launch plan"):
        sl.compile(mod)


def test_a_module_that_is_already_legalised_and_fused():
    mod = relax.get_pipeline("zero")(relax_module(network(), x=SHAPE))
    assert "image2d_array_t" in build(mod)[1]
    check(mod, reference(random(SHAPE)), random(SHAPE))


STOCK_COMPILE = """
import sys, tvm
from tvm import relax

def sources():
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((1, 4, 6, 6), "float32"))
    with builder.function("main", [x]):
        with builder.dataflow():
            y = builder.emit_output(relax.op.nn.adaptive_avg_pool2d(relax.op.nn.softmax(x, 1), 2))
        builder.emit_func_output(y)
    cpu = relax.get_pipeline("default")(builder.get()).script()
    gpu = tvm.compile(builder.get(), tvm.target.Target("opencl", "llvm")).mod.imports[0].imports[0]
    return builder.get(), [cpu, sorted(gpu.inspect_source().splitlines())]

mod, before = sources()
import snaplight as sl
tvm.compile(mod, sl.target(), relax_pipeline=sl.relax_pipeline(sl.target()), tir_pipeline=sl.TIR_PIPELINE)
sys.exit(sources()[1] != before)
"""


def test_stock_tvm_compiles_the_same_after_snaplight_is_used():
    done = subprocess.run([sys.executable, "-c", STOCK_COMPILE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
