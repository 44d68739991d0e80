"""ONNX's own cases for single operators, and what becomes of one in the backend."""

import functools
import re
import warnings
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

from snaplight import onnx_backend
from snaplight.errors import InputError, ModelError
from tests.graph.nets import reference

PASSED, REFUSED, FAILED = "passed", "refused", "failed"
# ONNX's tolerances suit a backend that rounds each step as its reference does, and sums in the same order.
ROUNDING = {"float16": 2e-3, "float32": 1e-6}  # of the largest expected value
ROUNDED = "passes with the allowance for rounding"
# ONNX counts a window's overhang past the padding in this average. onnxruntime does not, and is followed.
DISPUTED = ("test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",)


@dataclass(frozen=True)
class Outcome:
    kind: str
    reason: str = ""


@functools.cache
def all_cases():
    with warnings.catch_warnings():  # Making the cases overflows on purpose.
        warnings.simplefilter("ignore")
        return {case.name: case for case in load_model_tests(kind="node")}


def operator_of(name):
    """A case with `_expanded` in its name is another's operator, written out in simpler ones."""
    return all_cases()[re.sub(r"_expanded(_ver\d+)?$", "", name)].model.graph.node[-1].op_type


def outcome_of(name):
    """A failure inside TVM does not name its cause, so it is no refusal."""
    case, note = all_cases()[name], ""
    try:
        prepared = onnx_backend.prepare(case.model)
        for inputs, outputs in case.data_sets:
            arrays, expected = list(map(_array, inputs)), list(map(_array, outputs))
            feeds = dict(zip((one.name for one in case.model.graph.input), arrays, strict=True))
            expected = reference(case.model, feeds) if name in DISPUTED else expected
            actual = prepared.run(arrays)
            try:
                _compare(actual, expected, case, {})
            except AssertionError:
                note = ROUNDED
                if "_expanded" in name:  # The steps may round more than the operator that gave `expected`.
                    expected = ReferenceEvaluator(case.model).run(None, feeds)
                _compare(actual, expected, case, ROUNDING)
    except (ModelError, InputError) as error:
        cause = error.__cause__
        is_named = cause is None or type(cause).__name__ in ("ValueError", "NotImplementedError", "Unsettled")
        return Outcome(REFUSED if is_named and "TVM could not" not in str(error) else FAILED, str(error))
    except Exception as error:
        return Outcome(FAILED, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")
    return Outcome(PASSED, note)


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _compare(actual, expected, case, rounding):
    for ours, theirs in zip(actual, map(np.asarray, expected), strict=True):
        if theirs.dtype.kind == "f":
            largest = float(np.abs(theirs[np.isfinite(theirs)]).max(initial=0))
            atol = max(case.atol, rounding.get(theirs.dtype.name, 0) * largest)
            np.testing.assert_allclose(ours, theirs, rtol=case.rtol, atol=atol, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)
