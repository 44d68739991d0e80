import pytest

from benchmarks.adreno_cost.roofline import GPUS
from benchmarks.floors import Work
from benchmarks.operators import Operator
from benchmarks.workloads import Workload


def work(name: str) -> Work:
    workload = Workload.named(name)
    return Work.of(workload.model, workload.inputs)


@pytest.mark.parametrize(
    ("name", "multiplies", "size"),
    [
        ("matmul:5x8x12", 5 * 8 * 12, 2 * (5 * 8 + 8 * 12 + 5 * 12)),
        ("int4:1x64x12x32", 64 * 12, 64 * 12 // 2 + 2 * (2 * 12 + 64 + 12)),
        ("int8:1x64x12x32", 64 * 12, 64 * 12 + 2 * (2 * 12 + 64 + 12)),
        ("attention:2x5x8", 2 * 2 * 25 * 8, 2 * 4 * 80),
        ("causal-attention:2x5x8", 2 * 2 * 15 * 8, 2 * 4 * 80),
        ("rms-norm:5x8", 0, 2 * 2 * 40),
        ("4,6,5,3,1", 4 * 6 * 25 * 9, 2 * (4 * 6 * 9 + 6 + 4 * 25 + 6 * 25)),
    ],
)
def test_multiplies_and_bytes_are_counted(name: str, multiplies: int, size: int) -> None:
    assert work(name) == Work(multiplies, size)


def test_the_slower_resource_sets_the_floor() -> None:
    matmul, copy = Work(197 * 768 * 3072, 6_000_000).floor(GPUS[740]), Work(1, 6_700_000).floor(GPUS[740])
    assert (round(matmul.microseconds), matmul.limit) == (227, "multiplies")
    assert (round(copy.microseconds), copy.limit) == (105, "DRAM")


@pytest.mark.parametrize(("rows", "image"), [(197, (14, 14)), (128, (8, 16)), (1, (1, 1))])
def test_a_matmul_becomes_a_conv_of_no_more_rows(rows: int, image: tuple[int, int]) -> None:
    layer = Operator("matmul", (rows, 8, 4)).as_conv()
    assert (layer.height, layer.width) == image
