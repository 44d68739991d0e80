"""A fixed sample of ONNX's operator cases, and the backend's own behaviour."""

import re
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from snaplight import onnx_backend
from snaplight.errors import DeviceError, InputError
from tests.graph.onnx_texts import parse, weight
from tests.onnx_suite.cases import PASSED, REFUSED, all_cases, operator_of, outcome_of
from tests.onnx_suite.table import page

PAGE = Path(__file__).parents[2] / "docs" / "onnx-operators.md"
PARTS = 4
# Each of these has been wrong.
HARD = """
    attention_4d_causal attention_3d_gqa_with_past_and_present constant_pad_negative_pads isinf_negative
    logsoftmax_small_log_probability_float32_axis_0 maxpool_with_argmax_2d_precomputed_pads
    mod_mixed_sign_int8 mod_mixed_sign_float32 resize_upsample_sizes_nearest rms_normalization_2d_axis0
    scatternd_multiply spacetodepth_crd_mode_example
"""


@pytest.mark.parametrize("part", range(PARTS))
def test_the_first_case_of_each_operator_that_the_manual_lists_as_whole(part):
    listed = re.findall(r"`(\w+)`", PAGE.read_text(encoding="utf-8").split("\n## ")[1])
    first = {operator_of(name): name for name in sorted(all_cases(), reverse=True)}
    outcomes = {first[operator]: outcome_of(first[operator]) for operator in listed[part::PARTS]}
    assert len(outcomes) > 20
    assert {name: outcome for name, outcome in outcomes.items() if outcome.kind != PASSED} == {}


@pytest.mark.parametrize("name", HARD.split())
def test_a_hard_case(name):
    outcome = outcome_of(f"test_{name}")
    assert outcome.kind == PASSED, outcome.reason


def test_refusals_reach_the_table_with_their_causes():
    names = ["det_2d", "nonzero_example", "cast_FLOAT_to_BFLOAT16", "split_to_sequence_1", "abs"]
    outcomes = {f"test_{name}": outcome_of(f"test_{name}") for name in names}
    assert [one.kind for one in outcomes.values()] == [REFUSED] * 4 + [PASSED]
    assert page(outcomes).splitlines()[-4:] == [
        "| `Cast` | 0 | 1 | element types that OpenCL lacks |",
        "| `Det` | 0 | 1 | the operator is not supported |",
        "| `NonZero` | 0 | 1 | the shape of its output depends on the data |",
        "| `SplitToSequence` | 0 | 1 | sequences, optionals or strings as inputs or outputs |",
    ]


def test_an_input_that_decides_a_shape_may_change_between_runs():
    prepared = onnx_backend.prepare(parse("g (float[6] x, int64[2] shape) => (y) { y = Reshape(x, shape) }"))
    x = weight(6)
    for shape in ([2, 3], [3, 2]):
        np.testing.assert_array_equal(prepared.run([x, np.array(shape)])["y"], x.reshape(shape), strict=True)
    with pytest.raises(InputError, match="'shape' is missing"):
        prepared.run({"x": x})
    with pytest.raises(InputError, match="has 2 inputs, not 1"):
        prepared.run(x)


def test_one_node_runs_and_another_device_is_refused():
    node, x = helper.make_node("Sub", ["a", "b"], ["c"]), weight(2, 3)
    np.testing.assert_array_equal(onnx_backend.run_node(node, [x, x[0]])[0], x - x[0])
    with pytest.raises(DeviceError, match="'CUDA'"):
        onnx_backend.run_node(node, [x, x], "CUDA")
