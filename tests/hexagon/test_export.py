import struct

import numpy as np
import pytest
import tvm
from tvm import relax, te

import snaplight as sl
from snaplight.runtime.hexagon import elf
from snaplight.targets import HEXAGONS, hexagon_of
from tests.support import prim_func, random, relax_module

SHARED_OBJECT, HEXAGON = 3, 164  # ET_DYN, EM_HEXAGON
WEIGHTS = random((40, 24))


def network():
    return relax_module(lambda x: relax.op.nn.softmax(relax.op.matmul(x, relax.const(WEIGHTS))), x=(3, 40))


def increment():
    a = te.placeholder((4096,), "int32", "a")
    return prim_func(a, te.compute((4096,), lambda i: a[i] + 1))


@pytest.mark.parametrize("name", HEXAGONS)
def test_each_chip_has_a_target(name):
    assert hexagon_of(sl.target(name)) == hexagon_of(sl.target(f"qcom/{name}")) == HEXAGONS[name]
    assert sl.target(sl.target(name)).host.attrs["mcpu"] == name.replace("-", "")


def test_attributes_change_the_chip():
    chip = hexagon_of(sl.target("hexagon-v73", vtcm_capacity=4096, num_cores=2))
    assert (chip.version, chip.vtcm_bytes, chip.threads) == (73, 4096, 2)


@pytest.mark.parametrize(
    ("name", "attributes", "cause"),
    [
        ("hexagon-v67", {}, "unknown target .* hexagon-v66"),
        ("qcom/hexagon-v65", {}, "unknown Hexagon 'hexagonv65'"),
        ("hexagon-v68", {"num_cores": 0}, "num-cores must be at least 1"),
        ("hexagon-v68", {"vtcm": 1}, "bad target attribute"),
    ],
)
def test_bad_targets_are_refused(name, attributes, cause):
    with pytest.raises(sl.TargetError, match=cause):
        sl.target(name, **attributes)


@pytest.mark.parametrize("version", [66, 73])
def test_the_library_holds_the_kernels_and_the_executable(tmp_path, version):
    model = sl.compile(network(), f"hexagon-v{version}")
    model.export(tmp_path / "net.so")
    library = (tmp_path / "net.so").read_bytes()
    assert struct.unpack_from("<HH", library, 16) == (SHARED_OBJECT, HEXAGON)
    assert f"{library[elf.FLAGS_OFFSET]:x}" == str(version)
    symbols = elf.symbols(library)
    for name in ("_library_bin", "_library_ctx", *(kernel.name for kernel in model.kernels)):
        assert symbols[f"__tvm_ffi_{name}"]
    needed = {name for name, address in symbols.items() if address is None}
    assert {name for name in needed if not name.startswith(("TVM", "__hexagon_"))} <= {
        "expf",
        "memcpy",
        "memset",
    }
    assert b"relax.VMExecutable" in library
    assert np.float32(WEIGHTS[0, 0]).tobytes() in library


def test_a_function_is_exported_as_main(tmp_path):
    sl.compile(increment(), "hexagon-v68").export(tmp_path / "f.so")
    assert elf.symbols((tmp_path / "f.so").read_bytes())["__tvm_ffi_main"]


def test_a_dsp_library_takes_no_host(tmp_path):
    with pytest.raises(sl.InputError, match="takes no host"):
        sl.compile(increment(), "hexagon-v68").export(tmp_path / "f.so", host="android")
    assert not list(tmp_path.iterdir())


def test_tvm_compile_gives_hexagon_code():
    target = sl.target("hexagon-v68")
    built = tvm.compile(
        network(), target, relax_pipeline=sl.relax_pipeline(target), tir_pipeline=sl.TIR_PIPELINE
    )
    assert "allocframe" in built.mod.imports[0].inspect_source("s")


def test_a_bare_tag_is_refused_since_tvm_still_builds_it_for_the_host():
    """Once the first assertion fails, `targets._hexagon_host` can go."""
    assert 'triple = "hexagon' not in tvm.compile(increment(), "qcom/hexagon-v68").mod.inspect_source("ll")
    with pytest.raises(sl.TargetError, match=r"snaplight\.target"):
        tvm.compile(increment(), "qcom/hexagon-v68", tir_pipeline=sl.TIR_PIPELINE)
