"""Which functions can be read as stages, and why the others cannot."""

import pytest
from tvm import te, tirx, topi

from snaplight.analysis.accesses import overwritten_params, written_params
from snaplight.analysis.expressions import dtype_of
from snaplight.analysis.parsing import stages_of
from snaplight.analysis.stages import Declined
from tests import handwritten as functions
from tests.support import prim_func

X = te.placeholder([tirx.const(n, "int64") for n in (3, 6, 4)], name="x")
SYMBOLIC = te.placeholder((te.var("n"), 4), name="x")


def test_a_softmax_is_four_stages_with_32_bit_indices():
    stages = stages_of(prim_func(X, topi.nn.softmax(X, 1)))
    assert [stage.fold and stage.fold.combine for stage in stages] == [tirx.Max, None, tirx.Add, None]
    assert {dtype_of(index) for stage in stages for at in stage.loads for index in at.indices} == {"int32"}


@pytest.mark.parametrize(
    ("func", "reason"),
    [
        (prim_func(X, topi.argmax(X, 1)), "does more than store|not a plain sum"),
        (prim_func(SYMBOLIC, -SYMBOLIC), "symbolic"),
        (functions.scaled, "scalar parameters"),
        (functions.no_blocks, "not a list of blocks"),
        (functions.in_place, "in place"),
        (functions.overwrites_its_source, "in place"),
        (functions.shared_loop, "does not end in one block"),
        (functions.nested, "buffers of its own"),
        (functions.opaque, "repeats its block"),
        (functions.triangular, "bounds are not constant"),
        (functions.init_as_a_block, "not a plain sum"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_why_a_function_is_declined(func, reason):
    with pytest.raises(Declined, match=reason):
        stages_of(func)


@pytest.mark.parametrize(
    ("func", "written", "overwritten"),
    [
        (functions.triangular, ["y"], ["y"]),
        (functions.init_as_a_block, ["y"], ["y"]),
        (functions.matched_rows, ["y"], ["y"]),
        (functions.in_place, ["x"], []),
        (functions.histogram, ["counts"], []),
    ],
)
def test_which_parameters_are_written(func, written, overwritten):
    assert [param.name for param in written_params(func)] == written
    assert [param.name for param in overwritten_params(func)] == overwritten
