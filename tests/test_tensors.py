"""Tensors as users hold them, and modules that ask about their layout."""

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import ir, relax, tirx
from tvm.relax import op

import snaplight as sl
from tests.support import assert_close, random, relax_module

N = tirx.Var("n", "int64")
X = random((3, 4))
TARGETS = ["adreno-740", "hexagon-v68"]


class Foreign:
    """Another library's tensor, which offers nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def embedded(shape, *slices):
    view = np.full(shape, np.nan, "float32")[slices]
    view[...] = X
    return view


def read_only(array):
    array.flags.writeable = False
    return array


def at_an_offset():
    whole = tvm.runtime.tensor(np.concatenate([np.zeros(16, "float32"), X.ravel()]))
    return whole._create_view(X.shape, "float32", 64)


LAYOUTS = {
    "strided": lambda: embedded((6, 8), np.s_[::2], np.s_[1::2]),
    "sliced": lambda: embedded((5, 7), np.s_[1:4], np.s_[2:6]),
    "reversed": lambda: embedded((3, 4), np.s_[::-1], np.s_[::-1]),
    "transposed": lambda: X.T.copy().T,
    "fortran": lambda: np.asfortranarray(X),
    "read-only": lambda: read_only(X.copy()),
    "unaligned": lambda: np.frombuffer(b"\0" + X.tobytes(), "float32", offset=1).reshape(X.shape),
}


@pytest.fixture(scope="module", params=["fixed", "bounded", "symbolic", "hexagon"])
def negation(request):
    shape = X.shape if request.param in ("fixed", "hexagon") else (N, 4)
    options = {"bounded": {"bounds": {"n": 9}}, "hexagon": {"target": "hexagon-v68"}}.get(request.param, {})
    return sl.compile(relax_module(op.negative, x=shape), **options)


def test_any_layout_gives_the_contiguous_result(negation):
    arrays = [make() for make in LAYOUTS.values()]
    for given in [*arrays, *map(Foreign, arrays), tvm_ffi.from_dlpack(arrays[0]), at_an_offset()]:
        (result,) = negation.run({"x": given})
        assert_close(result, -X)
        assert result.flags.c_contiguous and result.flags.writeable
    assert_close(negation.run({"x": Foreign(np.broadcast_to(X[0], X.shape))})[0], -np.tile(X[0], (3, 1)))


def test_a_tensor_that_cannot_be_shared_is_refused_by_name(negation):
    with pytest.raises(sl.InputError, match=r"input 'x' is not an array.*byte order"):
        negation.run({"x": Foreign(X.astype(">f4"))})


def ask(question, *arguments):
    arguments = [tirx.const(one, "int64") if isinstance(one, int) else one for one in arguments]
    return relax.BlockBuilder.current().emit(
        ir.Call(ir.Op.get(f"relax.inspect.tensor_{question}"), arguments)
    )


def layout(x):
    return [ask("stride_i", x, 0), ask("stride_i", x, 1), ask("byte_offset", x), ask("elem_offset", x)]


def host_main(mod, name):
    """Hexagon's host is the DSP, so its host functions are built again for this machine."""
    target = sl.target(name)
    lowered = sl.relax_pipeline(target)(mod)
    built = tvm.compile(lowered, target, relax_pipeline=None, tir_pipeline=sl.TIR_PIPELINE)
    if name.startswith("hexagon"):
        built = tvm.compile(sl.relax_pipeline(target)(mod), "llvm", relax_pipeline=None)
    return relax.VirtualMachine(built, tvm.cpu())["main"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shape", [X.shape, (N, 4)], ids=["fixed", "symbolic"])
def test_the_pipelines_leave_inspection_on_the_host(target, shape):
    main = host_main(relax_module(lambda x: relax.Tuple(layout(x)), x=shape), target)
    assert list(main(tvm_ffi.from_dlpack(X))) == [4, 1, 0, 0]
    assert list(main(tvm_ffi.from_dlpack(LAYOUTS["strided"]()))) == [16, 2, 0, 0]
    assert list(main(at_an_offset())) == [4, 1, 64, 16]


@pytest.mark.parametrize("target", TARGETS)
def test_an_axis_out_of_range_is_refused(target):
    main = host_main(
        relax_module(lambda x, at: ask("stride_i", x, at), x=X.shape, at=ir.PrimType("int64")), target
    )
    assert main(tvm_ffi.from_dlpack(X), 0) == 4
    for axis, cause in [(-1, "may not be negative"), (2, "may not be larger")]:
        with pytest.raises(RuntimeError, match=cause):
            main(tvm_ffi.from_dlpack(X), axis)


def described(x):
    turned = relax.BlockBuilder.current().emit(op.permute_dims(x))
    others = [ask("shape_i", x, 0), ask("ndim", x), ask("dtype_bits", x), ask("stride_i", turned, 0)]
    return relax.Tuple([*layout(x), *others, op.size(x), turned])


@pytest.mark.parametrize("target", TARGETS)
def test_inspection_beside_kernels_compiles(target):
    target = sl.target(target)
    lowered = sl.relax_pipeline(target)(relax_module(described, x=(N, 4)))
    asking = [func for name, func in lowered.functions_items() if "_get_tensor" in name.name_hint]
    assert asking and all(func.attrs["tirx.is_host_func"] for func in asking)
    assert tvm.compile(lowered, target, relax_pipeline=None, tir_pipeline=sl.TIR_PIPELINE).mod


@pytest.mark.parametrize("options", [{}, {"bounds": {"n": 9}}, {"target": "hexagon-v68"}], ids=str)
def test_a_model_sees_the_compact_copy_of_its_input(options):
    *numbers, turned = sl.compile(relax_module(described, x=(N, 4)), **options).run(
        {"x": LAYOUTS["strided"]()}
    )
    assert [one.item() for one in numbers] == [4, 1, 0, 0, 3, 2, 32, 3, 12]
    assert_close(turned, X.T)


def test_a_model_takes_an_axis_that_its_fixed_sizes_give():
    mod = relax_module(lambda x: ask("stride_i", x, N - 3), x=(N, 4))
    assert sl.compile(mod).run({"x": X})[0] == 4
    with pytest.raises(sl.ModelError, match="axis -1 of a tensor of rank 2"):
        sl.compile(mod, shapes={"x": (2, 4)})
    with pytest.raises(sl.ModelError, match="a fixed axis"):
        sl.compile(mod, bounds={"n": 4})
