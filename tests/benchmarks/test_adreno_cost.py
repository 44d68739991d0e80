"""The cost model's counts. They are pinned, because published figures rest on them."""

import json
import struct
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.adreno_cost import Unsupported, capture, cli, frontend
from benchmarks.adreno_cost.launch import Argument, Launch, Memory, Program
from benchmarks.adreno_cost.roofline import GPUS, Cost
from benchmarks.adreno_cost.score import default_local_size, score

KERNELS = Path(__file__).with_name("kernels.cl")
ITEMS = 1024


def launch(kernel: str, *arguments: Argument, items: int = ITEMS) -> Launch:
    return Launch(Program(KERNELS.read_text()), kernel, (items, 1, 1), (64, 1, 1), arguments=arguments)


def cost(kernel: str, *arguments: Argument, items: int = ITEMS, gpu: int = 740) -> Cost:
    return score(GPUS[gpu], launch(kernel, *arguments, items=items)).cost


def buffer(size: int, handle: int) -> Argument:
    return Argument(8, memory=Memory(size, handle=handle))


def image(width: int, texel_bytes: int, handle: int) -> Argument:
    return Argument(8, memory=Memory(width * texel_bytes, texel_bytes, width, 1, handle))


def integer(value: int) -> Argument:
    return Argument(4, struct.pack("<i", value))


@pytest.mark.parametrize(("gpu", "gb_per_s"), [(730, 51), (740, 67), (750, 77)])
def test_a_large_copy_takes_the_launch_time_plus_its_bytes_over_the_bandwidth(
    gpu: int, gb_per_s: int
) -> None:
    items = 1 << 20
    copy = cost("copy", buffer(16 * items, 0), buffer(16 * items, 1), items=items, gpu=gpu)
    assert copy.limit == "dram"
    assert copy.microseconds == pytest.approx(5 + 32 * items / gb_per_s / 1e3)


def test_a_loop_runs_as_its_argument_says_and_only_inside_the_image() -> None:
    counts = cost("sum_texels", image(1000, 8, 0), image(1000, 8, 1), integer(7)).counts
    assert (counts["texel"], counts["image_store"]) == (7000, 1000)


def test_fp32_texels_cost_double() -> None:
    half, full = (
        cost("sum_texels", image(ITEMS, size, 0), image(ITEMS, 8, 1), integer(7)) for size in (8, 16)
    )
    assert full.bounds["texture"] == 2 * half.bounds["texture"]


def test_each_work_item_runs_its_own_trip_count() -> None:
    assert cost("triangle", items=128).counts["load"] == sum(range(128))


def test_local_memory_and_barriers_are_counted() -> None:
    counts, groups = cost("tree").counts, ITEMS // 64
    assert counts["barrier"] == 6 * ITEMS
    assert counts["local_store"] == (64 + 63) * groups
    assert counts["store"] == groups


def test_an_array_indexed_by_data_stays_in_private_memory() -> None:
    assert cost("histogram").counts["private_load"] == 9 * ITEMS


def test_a_branch_on_data_takes_its_costlier_side() -> None:
    counts = cost("branch_on_data").counts
    assert (counts["store"], counts["special"]) == (4 * ITEMS, 4 * ITEMS)


def test_vectors_structs_switches_and_built_ins_translate() -> None:
    buffers = [buffer(1 << 20, handle) for handle in range(3)]
    arithmetic = cost("arithmetic", *buffers, integer(100))
    assert (arithmetic.registers, arithmetic.counts["full"], arithmetic.counts["special"]) == (
        12,
        193984,
        24576,
    )


@pytest.mark.parametrize(
    ("refused", "cause"),
    [
        (launch("loop_on_data"), "trip count depends on data"),
        (launch("sum_texels"), "argument that was not given"),
        (launch("atomic"), "atomic_add"),
        (launch("absent"), "no kernel named absent"),
        (launch("copy", items=0), "empty grid"),
        (replace(launch("copy"), local_size=(2048, 1, 1)), "more than 1024"),
        (replace(launch("copy"), program=None), "source was not seen"),
        (replace(launch("copy"), program=Program("not OpenCL")), "clang: .*error"),
    ],
)
def test_what_cannot_be_scored_says_why(refused: Launch, cause: str) -> None:
    with pytest.raises(Unsupported, match=cause):
        score(GPUS[740], refused)


def test_a_missing_clang_is_named(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("PATH", "")
    with pytest.raises(FileNotFoundError, match="apt install clang-22"):
        frontend.kernel_function(Program("// never compiled before"), "copy", frontend.UNROLL)


def test_the_default_work_group_divides_the_grid() -> None:
    assert default_local_size((56, 56, 16)) == (8, 8, 2)


def test_the_last_pass_is_one_period_of_the_repeats() -> None:
    setup, first, second = launch("tree"), launch("copy"), launch("triangle")
    assert capture.last_pass([setup, first, second, first, second]) == [first, second]
    assert capture.last_pass([setup, first]) == [setup, first]


def test_a_broken_trace_is_refused(tmp_path: Path) -> None:
    trace = tmp_path / "cut.trace"
    trace.write_text("12 launch 34 56 copy 1024\n")
    with pytest.raises(ValueError, match="not a complete trace"):
        capture.read_trace(trace)


def test_the_command_scores_a_source_file(capsys: pytest.CaptureFixture[str]) -> None:
    words = [str(KERNELS), "--kernel", "sum_texels", "--global", "64,2", "--local", "64", "--arg", "n=3"]
    assert cli.main([*words, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["counts"]["texel"] == 3 * 128
    assert cli.main([str(KERNELS), "--kernel", "atomic", "--global", "64"]) == 1
    assert "UNSUPPORTED atomic" in capsys.readouterr().out


def test_the_command_refuses_a_program_that_launches_nothing(capfd: pytest.CaptureFixture[str]) -> None:
    assert cli.main(["--", sys.executable, "-c", ""]) == 2
    assert "no launch was captured" in capfd.readouterr().err
