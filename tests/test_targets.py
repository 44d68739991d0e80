import pytest
from tvm.target import Target

import snaplight as sl
from snaplight.targets import CHIPS, Limits, chip_of, is_adreno


@pytest.mark.parametrize("model", CHIPS)
def test_each_chip_has_a_target(model):
    target = sl.target(f"adreno-{model}")
    assert chip_of(target) is CHIPS[model]
    assert {"adreno", "gpu"} <= set(target.keys)
    assert Limits.of(target) == Limits(16384, 2048, 256, CHIPS[model].local_bytes, 128)


@pytest.mark.parametrize("tag", ["qcom/adreno-opencl", "qcom/adreno-opencl-texture"])
def test_tvms_tags_keep_their_own_limits(tag):
    assert Limits.of(sl.target(tag)) == Limits.of(Target(tag)) == Limits(16384, 2048, 256, 16384, 128)


def test_attributes_lower_the_limits():
    target = sl.target("adreno-650", texture_spatial_limit=64, texture_depth_limit=8, max_num_threads=32)
    assert Limits.of(target) == Limits(64, 8, 32, 32768, 128)
    assert chip_of(target).model == "650"


def test_a_users_own_target_keeps_its_limits_and_host():
    host = {"kind": "llvm", "mtriple": "aarch64-linux-android"}
    own = Target({"kind": "opencl", "device": "adreno", "max_threads_per_block": 64}, host)
    target = sl.target(own, max_function_args=16)
    assert is_adreno(own)
    assert Limits.of(target) == Limits(16384, 2048, 64, 16384, 16)
    assert target.host.attrs["mtriple"] == host["mtriple"]


@pytest.mark.parametrize(
    ("name", "attributes", "cause"),
    [
        ("adreno-999", {}, "unknown target 'adreno-999'; choose from adreno-630"),
        (740, {}, "unknown target 740"),
        (None, {}, "unknown target None"),
        ("qcom/adreno-vulkan", {}, "not an Adreno OpenCL target"),
        (Target("opencl"), {}, "not an Adreno OpenCL target"),
        ("adreno-740", {"texture_limit": 4}, "texture_limit"),
        ("adreno-740", {"max_num_threads": "many"}, "max_num_threads"),
        ("adreno-740", {"max_num_threads": 0}, "max_num_threads must be at least 1"),
        ("adreno-740", {"texture_depth_limit": -1}, "texture_depth_limit must be at least 0"),
    ],
)
def test_bad_targets_are_refused_in_one_line(name, attributes, cause):
    with pytest.raises(sl.TargetError, match=cause) as caught:
        sl.target(name, **attributes)
    assert "\n" not in str(caught.value)
