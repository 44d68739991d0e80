"""Libraries for TVM's OpenCL runtime. The wheel lacks that runtime, so they are read and not run."""

import platform
import re
import struct
import subprocess
from contextlib import nullcontext

import numpy as np
import onnx
import pytest
import tvm
from tvm import ir, relax, te, tirx

import snaplight as sl
from benchmarks.layers import Layer
from snaplight.analysis.expressions import find, is_call, rewrite
from snaplight.cli import main
from snaplight.graph.size_checks import with_size_checks
from snaplight.graph.vm_storage import check_storage, fit_storage, planned_bytes, separate_constants
from snaplight.runtime.formulas import Formula, evaluate
from snaplight.runtime.plan import Image
from snaplight.runtime.sizing import Sizing
from snaplight.texture.scopes import GLOBAL, TEXTURE_SCOPES, image_extents
from tests.support import prim_func, random, relax_module

N = tirx.Var("n", "int64")
SHAPE = 1, 8, 6, 64
WEIGHTS = [random((8, 8, 3, 3), seed=seed) for seed in range(2)]


def network():
    def build(x):
        for weight in WEIGHTS:
            x = relax.op.nn.relu(relax.op.nn.conv2d(x, relax.const(weight), padding=1))
        return x

    return relax_module(build, x=SHAPE)


def readelf(path, *options):
    return subprocess.run(
        ["readelf", "-W", *options, path], capture_output=True, text=True, check=True
    ).stdout


def symbols(path):
    """The address and section of each dynamic symbol."""
    rows = re.findall(r"\d+: (\w+) +\w+ +\w+ +\w+ +\w+ +(\w+) (\w+)", readelf(path, "--dyn-syms"))
    return {name: (int(address, 16), section) for address, section, name in rows}


def embedded_modules(path):
    """The bytes of each module that TVM's loader finds, by kind."""
    with path.open("rb") as file:
        file.seek(symbols(path)["__tvm_ffi__library_bin"][0] + 8)  # the first segment is at address 0

        def sized(unit=1):
            return file.read(unit * struct.unpack("<Q", file.read(8))[0])

        count, _children = len(sized(8)) // 8 - 1, sized(8)
        return {kind: sized() for kind in (sized().decode() for _ in range(count)) if kind != "_lib"}


@pytest.fixture(scope="module")
def model():
    return sl.compile(network(), dtype="float16")


@pytest.fixture(scope="module")
def library(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("android") / "libnet.so"
    model.export(path, host="android")
    return path


@pytest.fixture(scope="module")
def lowered():
    return sl.relax_pipeline("adreno-740")(network())


def test_android_can_load_it(library):
    assert re.search(r"Type: +DYN.*Machine: +AArch64", readelf(library, "-h"), re.DOTALL)
    assert set(re.findall(r"LOAD .* (\w+)$", readelf(library, "-l"), re.MULTILINE)) == {"0x4000"}
    dynamic = readelf(library, "-d")
    assert re.findall(r"\[(.*)]", dynamic) == ["libtvm_ffi.so", "libm.so", "libc.so", "libnet.so"]
    assert "TEXTREL" not in dynamic
    undefined = {name for name, (_, section) in symbols(library).items() if section == "UND"}
    assert undefined == {"TVMFFIErrorSetRaisedFromCStrParts"}
    assert list(library.parent.iterdir()) == [library]


def test_it_holds_the_models_kernels_and_weights(model, library):
    assert {f"__tvm_ffi_{one.name}" for one in model.kernels} <= set(symbols(library))
    modules = embedded_modules(library)
    assert set(modules) == {"relax.VMExecutable", "opencl"}
    kernels = re.findall(r"// Function: (\w+)", modules["opencl"].decode("latin-1"))
    assert sorted(kernels) == sorted(one.name for one in model.plan.kernels)
    assert b"image2d_array_t" in modules["opencl"] and b"write_imageh" in modules["opencl"]
    executable = modules["relax.VMExecutable"]
    assert all(array.tobytes() in executable for array in model.plan.constants.values())
    assert b"global.texture-weight" in executable
    loaded = tvm.get_global_func("ffi.Module.load_from_bytes.relax.VMExecutable")(executable)
    assert "@main" in loaded["as_text"]()


def test_a_function_for_this_machine(tmp_path):
    x = te.placeholder((5,))
    sl.compile(prim_func(x, te.compute((5,), lambda i: x[i] + 1))).export(path := tmp_path / "f.so", "native")
    assert {"x86_64": "X86-64", "aarch64": "AArch64"}[platform.machine()] in readelf(path, "-h")
    assert "__tvm_ffi_main" in symbols(path) and "NEEDED" not in readelf(path, "-d")


def test_the_command_is_quiet_and_takes_the_models_options(tmp_path, capfd):
    text = """<ir_version: 8, opset_import: ["" : 17]>
        net (float[N, 8, 6, 6] x) => (float[N, 8, 4, 4] y) { y = Conv(x, w) }"""
    proto = onnx.parser.parse_model(text)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS[0], "w"))
    onnx.save(proto, source := tmp_path / "net.onnx")
    words = ["compile", str(source), "--host", "android", "--shape", "x=3,8,6,6", "--dtype", "float16"]
    kernels, path = [], tmp_path / "net.so"
    for sums in ("float32", "float16"):
        assert main([*words, "--accumulate", sums, "-o", str(path)]) == 0
        out, err = capfd.readouterr()
        assert "on Android" in out and "Scope" not in err
        assert b"(3, 8, 6, 6)" in embedded_modules(path)["relax.VMExecutable"]
        kernels.append(embedded_modules(path)["opencl"])
    assert kernels[0] != kernels[1]


def test_tvm_still_warns_of_each_constant(lowered, capfd):
    built = tvm.compile(lowered, sl.target(), relax_pipeline=None, tir_pipeline=sl.TIR_PIPELINE)
    tvm.get_global_func("runtime.ModulePackImportsToTensor")(built.mod)
    assert "Scope Saving:" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("name", "host", "message"),
    [
        ("net.so", "ios", "host must be"),
        ("net.plan", "android", "takes no host"),
        ("no/net.so", None, "cannot write"),
    ],
)
def test_refusals(model, tmp_path, name, host, message):
    with pytest.raises(sl.InputError, match=message):
        model.export(tmp_path / name, host)
    assert not list(tmp_path.iterdir())


def identity():
    return onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> net (float[2] x) => (float[2] y) { y = Identity(x) }'
    )


@pytest.mark.parametrize(("target", "host"), [("adreno-740", "android"), ("hexagon-v68", None)])
def test_a_model_with_no_kernels(tmp_path, target, host):
    sl.compile(identity(), target).export(path := tmp_path / "net.so", host)
    assert "__tvm_ffi__library_bin" in symbols(path)


def test_a_library_with_bounds_has_the_plans_kernels(tmp_path):
    def build(x):
        return relax.op.nn.relu(relax.op.nn.conv2d(x, relax.const(WEIGHTS[0])))

    model = sl.compile(relax_module(build, x=(1, 8, N, 6)), bounds={"n": 9})
    model.export(path := tmp_path / "net.so", "android")
    kernels = re.findall(r"// Function: (\w+)", embedded_modules(path)["opencl"].decode("latin-1"))
    assert sorted(kernels) == sorted(one.name for one in model.plan.kernels)
    assert b"the model needs 0 <= (n - 2)" in path.read_bytes()


def test_a_library_takes_the_sizes_that_its_plan_takes(tmp_path):
    """With no kernel, it runs here."""
    mod = relax_module(lambda x: x, x=(N,))
    mod["main"] = mod["main"].with_attr("tir_var_lower_bound", {"n": 3})
    sl.compile(mod, bounds={"n": 4}).export(path := tmp_path / "net.so", "native")
    run = relax.VirtualMachine(tvm.runtime.load_module(path), tvm.cpu())["main"]
    for size in (3, 4):
        assert (run(tvm.runtime.tensor(random((size,)))).numpy() == random((size,))).all()
    for size, message in ((0, "'n' must be from 1 to 4"), (5, "from 1 to 4"), (2, "needs 3 <= n")):
        with pytest.raises(ValueError, match=message):
            run(tvm.runtime.tensor(random((size,))))


@pytest.mark.parametrize("operator", ["+", "-", "*", "//", "%", "min", "max", "<=", "=="])
def test_a_library_computes_formulas_as_a_plan_does(operator):
    requirement = Formula(operator, Formula("-", "n", 3), Formula("-", 4, "n"))
    mod = with_size_checks(relax_module(lambda x: x, x=(N,)), Sizing({"n": 7}, requirements=(requirement,)))
    run = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())["main"]
    for size in range(1, 8):
        with (
            nullcontext() if evaluate(requirement, {"n": size}) else pytest.raises(ValueError, match="needs")
        ):
            run(tvm.runtime.tensor(random((size,))))


def test_a_function_keeps_its_symbolic_shape(tmp_path):
    x = te.placeholder((N,))
    sl.compile(prim_func(x, x + x), bounds={"n": 5}).export(path := tmp_path / "f.so", "native")
    assert b"Tensor([n], float32)" in path.read_bytes()


def test_caches_are_refused(tmp_path):
    def build(x, seen):
        return relax.Tuple([relax.op.concat([seen, x]), x + x])

    mod = relax_module(build, x=(1, 4), seen=(N, 4))
    with pytest.raises(sl.InputError, match=r"cannot hold caches.*\.plan"):
        sl.compile(mod, bounds={"n": 5}, caches={"seen": "output0"}).export(tmp_path / "net.so")


def test_the_models_own_files_are_not_replaced(tmp_path):
    onnx.save(identity(), source := tmp_path / "net.onnx")
    (records := tmp_path / "net.records").touch()
    model = sl.compile(source, records=records)
    for path in (source, records):
        with pytest.raises(sl.InputError, match="would overwrite"):
            model.export(path)
        path.unlink()
    model.export(tmp_path / "net.plan")


def test_the_models_external_data_is_not_replaced(tmp_path):
    network = Layer.parse("4,4,4,1,1").to_onnx()
    onnx.save(network, tmp_path / "net.onnx", save_as_external_data=True, location="data", size_threshold=0)
    with pytest.raises(sl.InputError, match="would overwrite"):
        sl.compile(tmp_path / "net.onnx").export(tmp_path / "data")


def test_a_failure_keeps_the_old_file(model, tmp_path, monkeypatch):
    (path := tmp_path / "net.so").write_text("old")
    monkeypatch.setattr("snaplight.runtime.hexagon.tools.find_zig", lambda: "false")
    with pytest.raises(sl.DeviceError, match="could not link"):
        model.export(path, "android")
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_storage_is_cut_to_what_its_images_need(lowered, monkeypatch):
    tensor = Image(64, 6, 2, "float32").nbytes
    check_storage(lowered, sl.target())
    assert planned_bytes(lowered) == 3 * tensor  # two that take turns, and the output
    monkeypatch.setattr("snaplight.graph.vm_storage.fit_storage", lambda mod, _: mod)
    unfitted = sl.relax_pipeline("adreno-740")(network())
    assert planned_bytes(unfitted) == 9 * tensor, "TVM no longer plans too much, so the work-around can go"


def test_storage_is_cut_in_every_function(lowered):
    mod = network()
    mod["other"] = network()["main"].with_attr("global_symbol", "other")
    assert planned_bytes(sl.relax_pipeline("adreno-740")(mod)) == 2 * planned_bytes(lowered)


def test_rows_are_padded_for_the_device(lowered):
    target = sl.target(image_base_address_alignment=8192)
    with pytest.raises(sl.LoweringError, match="does not fit the storage"):
        check_storage(lowered, target)
    check_storage(fit_storage(lowered, target), target)


def test_rows_are_padded_in_storage_that_a_symbolic_tensor_shares():
    def conv(x):
        return relax.op.nn.conv2d(x, relax.const(WEIGHTS[0].astype("float16")), padding=1)

    narrow = relax.TensorType((1, 8, N, 2), "float16")
    mod = relax_module(lambda x: conv(conv(relax.op.sort(conv(conv(x)), 1))), x=narrow)
    mod["main"] = mod["main"].with_attr("tir_var_upper_bound", {"n": 9})
    rows = 2 * 9
    assert planned_bytes(sl.relax_pipeline("adreno-740")(mod)) == 2 * rows * 256  # two storages take turns


def test_an_image_over_the_limits_is_refused(lowered):
    with pytest.raises(sl.LoweringError, match="cannot allocate"):
        check_storage(lowered, sl.target(texture_spatial_limit=32))


def changed(mod, kind, change):
    mod = mod.clone()
    mod["main"] = rewrite(mod["main"], kind, change)
    return mod


def test_a_tensor_in_another_scope_than_its_kernels_is_refused(lowered):
    def to_buffer(call):
        if not is_call(call, "vm.alloc_tensor"):
            return call
        return ir.Call(call.op, [*call.args[:4], tirx.const(0, "int64")], ret_ty=call.ty)

    with pytest.raises(sl.LoweringError, match="would pass it in global"):
        check_storage(changed(lowered, ir.Call, to_buffer), sl.target())


def stored_scopes(path, capfd):
    """The scope of each constant, which the VM logs as it loads them."""
    capfd.readouterr()
    executable = embedded_modules(path)["relax.VMExecutable"]
    tvm.get_global_func("ffi.Module.load_from_bytes.relax.VMExecutable")(executable)
    return sorted(re.findall(r"Scope Loaded: *(\S+)", capfd.readouterr().err))


def test_equal_constants_keep_their_own_scopes(tmp_path, monkeypatch, capfd):
    def build(x):  # packed, both constants are ones of shape (2, 3, 3, 4)
        x = relax.op.nn.conv2d(x, relax.const(np.ones((8, 1, 3, 3), "float32")), groups=8)
        return x + relax.const(np.ones((8, 3, 3), "float32"))

    model, path = sl.compile(relax_module(build, x=(2, 8, 5, 5))), tmp_path / "net.so"
    model.export(path, "android")
    assert stored_scopes(path, capfd) == ["global.texture", "global.texture-weight"]
    monkeypatch.setattr("snaplight.graph.vm_storage.separate_constants", lambda mod: mod)
    model.export(path, "android")
    merged = stored_scopes(path, capfd)
    assert len(merged) == 1, "TVM no longer merges constants across scopes, so the work-around can go"


@pytest.mark.parametrize("shape", [(3, 5, 4), (1, 2, 3, 5, 4)])
def test_a_separated_constant_has_the_same_image(shape):
    data = tvm.runtime.tensor(np.full(shape, np.nan, "float32"))
    devices = [relax.VDevice(sl.target(), 0, scope) for scope in (GLOBAL, *TEXTURE_SCOPES)]
    constants = [ir.GenericConst(data, relax.TensorType(shape, "float32", one)) for one in devices]
    mod = separate_constants(relax_module(lambda x: relax.Tuple(constants), dataflow=False, x=shape))
    stored = {one.ty.vdevice.memory_scope: one.value.shape for one in find(mod["main"], ir.GenericConst)}
    assert len(set(stored.values())) == len(devices)
    assert all(image_extents(stored[one], one) == image_extents(shape, one) for one in TEXTURE_SCOPES)
