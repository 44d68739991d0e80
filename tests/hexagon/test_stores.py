import numpy as np
import pytest
import tvm

from snaplight.hexagon import pipeline
from tests.hexagon.support import integers, run

PATCHED_ROW = """
@T.prim_func(s_tir=True)
def main(a: T.Buffer((100,), "uint8"), out: T.Buffer((100,), "uint8")):
    for i in range(100):
        with T.sblock("row"):
            x = T.axis.spatial(100, i)
            out[x] = a[x] + a[x]
    for i in range(3):
        with T.sblock("patch"):
            x = T.axis.spatial(3, i)
            out[x * 2 + 94] = T.uint8(1)
"""


@pytest.mark.parametrize("is_ordered", [True, False], ids=["with the barrier", "LLVM still needs it"])
def test_a_scalar_store_overwrites_the_vector_before_it(is_ordered, monkeypatch):
    if not is_ordered:
        monkeypatch.setattr(pipeline, "order_stores", lambda func: func)
    a = integers((100,), "uint8")
    expected = a + a
    expected[94::2] = 1
    assert np.array_equal(run(tvm.script.from_source(PATCHED_ROW), a).output, expected) == is_ordered
