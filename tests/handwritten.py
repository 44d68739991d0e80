"""Functions in forms that TE never writes."""

from tvm.script import tirx as T


@T.prim_func(s_tir=True)
def nested(x: T.Buffer((3, 6, 4), "float32"), y: T.Buffer((3, 6, 4), "float32")):
    for i in range(3):
        with T.sblock("outer"):
            vi = T.axis.spatial(3, i)
            row = T.sblock_alloc_buffer((6, 4), "float32")
            for j, k in T.grid(6, 4):
                with T.sblock("double"):
                    vj, vk = T.axis.remap("SS", [j, k])
                    row[vj, vk] = x[vi, vj, vk] * T.float32(2)
            for j, k in T.grid(6, 4):
                with T.sblock("flip"):
                    vj, vk = T.axis.remap("SS", [j, k])
                    y[vi, vj, vk] = row[5 - vj, vk]


@T.prim_func(s_tir=True)
def opaque(x: T.Buffer((3, 6, 4), "float32"), y: T.Buffer((3, 6, 4), "float32")):
    for i, j, k in T.grid(3, 6, 4):
        with T.sblock("opaque"):
            y[i, j, k] = x[i, j, k] + T.if_then_else(j > 0, y[i, j - 1, k], T.float32(0))


@T.prim_func(s_tir=True)
def scan_called_spatial(x: T.Buffer((3, 6, 4), "float32"), y: T.Buffer((3, 6, 4), "float32")):
    for i, j, k in T.grid(3, 6, 4):
        with T.sblock("scan"):
            vi, vj, vk = T.axis.remap("SSS", [i, j, k])
            y[vi, vj, vk] = x[vi, vj, vk] + T.if_then_else(vj > 0, y[vi, vj - 1, vk], T.float32(0))


@T.prim_func(s_tir=True)
def in_place(x: T.Buffer((3, 6, 4), "float32")):
    for i, j, k in T.grid(3, 6, 4):
        with T.sblock("update"):
            vi, vj, vk = T.axis.remap("SSS", [i, j, k])
            x[vi, vj, vk] = x[vi, vj, vk] + T.float32(1)


@T.prim_func(s_tir=True)
def overwrites_its_source(x: T.Buffer((3, 6, 4), "float32")):
    old = T.sblock_alloc_buffer((3, 6, 4), "float32")
    for i, j, k in T.grid(3, 6, 4):
        with T.sblock("save"):
            vi, vj, vk = T.axis.remap("SSS", [i, j, k])
            old[vi, vj, vk] = x[vi, vj, vk]
    for i, j, k in T.grid(3, 6, 4):
        with T.sblock("flip"):
            vi, vj, vk = T.axis.remap("SSS", [i, j, k])
            x[vi, vj, vk] = old[2 - vi, vj, vk]


@T.prim_func(s_tir=True)
def shared_loop(x: T.Buffer((3, 6, 4), "float32"), y: T.Buffer((3, 6, 4), "float32")):
    total = T.sblock_alloc_buffer((3, 4), "float32")
    for i in range(3):
        for j, k in T.grid(6, 4):
            with T.sblock("total"):
                vi, vj, vk = T.axis.remap("SRS", [i, j, k])
                with T.init():
                    total[vi, vk] = T.float32(0)
                total[vi, vk] = total[vi, vk] + x[vi, vj, vk]
        for j, k in T.grid(6, 4):
            with T.sblock("subtract"):
                vi, vj, vk = T.axis.remap("SSS", [i, j, k])
                y[vi, vj, vk] = x[vi, vj, vk] - total[vi, vk]


@T.prim_func(s_tir=True)
def no_blocks(x: T.Buffer((3, 6, 4), "float32"), y: T.Buffer((3, 6, 4), "float32")):
    for i, j, k in T.grid(3, 6, 4):
        y[i, j, k] = x[i, j, k] + T.float32(1)


@T.prim_func(s_tir=True)
def blocks_and_bare_loops(x: T.Buffer((3, 6, 4), "float32"), y: T.Buffer((3, 6, 4), "float32")):
    twice = T.sblock_alloc_buffer((3, 6, 4), "float32")
    for i, j, k in T.grid(3, 6, 4):
        with T.sblock("twice"):
            vi, vj, vk = T.axis.remap("SSS", [i, j, k])
            twice[vi, vj, vk] = x[vi, vj, vk] * T.float32(2)
    for i, j, k in T.grid(3, 6, 4):
        y[i, j, k] = twice[i, 5 - j, k]


@T.prim_func(s_tir=True)
def lanes_outermost(x: T.Buffer((3, 6, 4), "float32"), y: T.Buffer((3, 6, 4), "float32")):
    for k, j, i in T.grid(4, 6, 3):
        with T.sblock("copy"):
            vi, vj, vk = T.axis.remap("SSS", [i, j, k])
            y[vi, vj, vk] = x[vi, vj, vk] + T.float32(1)


@T.prim_func(s_tir=True)
def lanes_backwards(x: T.Buffer((3, 6, 4), "float32"), y: T.Buffer((3, 6, 4), "float32")):
    for i, j, k in T.grid(3, 6, 4):
        with T.sblock("copy"):
            vi, vj, vk = T.axis.remap("SSS", [i, j, k])
            y[vi, vj, 3 - vk] = x[vi, vj, vk]


@T.prim_func(s_tir=True)
def one_flat_loop(x: T.Buffer((3, 6, 4), "float32"), y: T.Buffer((3, 6, 4), "float32")):
    for n in range(72):
        with T.sblock("copy"):
            v = T.axis.spatial(72, n)
            y[v // 24, v // 4 % 6, v % 4] = x[v // 24, v // 4 % 6, v % 4] + T.float32(1)


@T.prim_func(s_tir=True)
def half_a_texel_a_block(x: T.Buffer((3, 6, 4), "float32"), y: T.Buffer((3, 6, 4), "float32")):
    for i, j, k in T.grid(3, 6, 2):
        with T.sblock("low"):
            vi, vj, vk = T.axis.remap("SSS", [i, j, k])
            y[vi, vj, vk] = x[vi, vj, vk + 2]
    for i, j, k in T.grid(3, 6, 2):
        with T.sblock("high"):
            vi, vj, vk = T.axis.remap("SSS", [i, j, k])
            y[vi, vj, vk + 2] = x[vi, vj, vk]


@T.prim_func(s_tir=True)
def init_as_a_block(x: T.Buffer((3, 6, 4), "float32"), y: T.Buffer((3, 1, 4), "float32")):
    for i, k in T.grid(3, 4):
        with T.sblock("start"):
            vi, vk = T.axis.remap("SS", [i, k])
            y[vi, 0, vk] = T.float32(1)
    for j, i, k in T.grid(6, 3, 4):
        with T.sblock("add"):
            vj, vi, vk = T.axis.remap("RSS", [j, i, k])
            y[vi, 0, vk] = y[vi, 0, vk] + x[vi, vj, vk]


@T.prim_func(s_tir=True)
def triangular(x: T.Buffer((3, 6, 4), "float32"), y: T.Buffer((3, 6, 4), "float32")):
    for i, j, k in T.grid(3, 6, 4):
        for r in range(j + 1):
            with T.sblock("sum"):
                vi, vj, vk = T.axis.remap("SSS", [i, j, k])
                vr = T.axis.reduce(6, r)
                with T.init():
                    y[vi, vj, vk] = T.float32(0)
                y[vi, vj, vk] = y[vi, vj, vk] + x[vi, vr, vk]


@T.prim_func(s_tir=True)
def annotated_for_a_cpu(x: T.Buffer((3, 6, 4), "float32"), y: T.Buffer((3, 6, 4), "float32")):
    for i in T.parallel(3):
        for j in T.unroll(6):
            for k in T.vectorized(4):
                with T.sblock("copy"):
                    vi, vj, vk = T.axis.remap("SSS", [i, j, k])
                    y[vi, vj, vk] = x[vi, vj, vk] + T.float32(1)


@T.prim_func(s_tir=True)
def local_temporary(x: T.Buffer((3, 6, 4), "float32"), y: T.Buffer((3, 6, 4), "float32")):
    total = T.sblock_alloc_buffer((3, 4), "float32", scope="local")
    for i, j, k in T.grid(3, 6, 4):
        with T.sblock("total"):
            vi, vj, vk = T.axis.remap("SRS", [i, j, k])
            with T.init():
                total[vi, vk] = T.float32(0)
            total[vi, vk] = total[vi, vk] + x[vi, vj, vk]
    for i, j, k in T.grid(3, 6, 4):
        with T.sblock("subtract"):
            vi, vj, vk = T.axis.remap("SSS", [i, j, k])
            y[vi, vj, vk] = x[vi, vj, vk] - total[vi, vk]


@T.prim_func(s_tir=True)
def matched_rows(x: T.Buffer((3, 6, 4), "float32"), y: T.Buffer((3, 6, 4), "float32")):
    for i in range(3):
        with T.sblock("outer"):
            vi = T.axis.spatial(3, i)
            source = T.match_buffer(x[vi, 0:6, 0:4], (6, 4), offset_factor=1)
            row = T.match_buffer(y[vi, 0:6, 0:4], (6, 4), offset_factor=1)
            for j, k in T.grid(6, 4):
                row[j, k] = source[j, k] + T.float32(1)


@T.prim_func(s_tir=True)
def loop_from_one(x: T.Buffer((3, 6, 4), "float32")):
    for i in range(1, 3):
        for j, k in T.grid(6, 4):
            with T.sblock("update"):
                vi = T.axis.spatial((1, 3), i)
                vj, vk = T.axis.remap("SS", [j, k])
                x[vi, vj, vk] = x[vi, vj, vk] + T.float32(1)


@T.prim_func(s_tir=True)
def histogram(at: T.Buffer((500,), "int32"), counts: T.Buffer((2, 2, 4), "float32")):
    for i in range(500):
        with T.sblock("count"):
            v = T.axis.spatial(500, i)
            counts[1, 0, at[v]] = counts[1, 0, at[v]] + T.float32(1)


@T.prim_func(s_tir=True)
def scaled(x: T.Buffer((3, 6, 4), "float32"), scale: T.float32, y: T.Buffer((3, 6, 4), "float32")):
    for i, j, k in T.grid(3, 6, 4):
        with T.sblock("scale"):
            vi, vj, vk = T.axis.remap("SSS", [i, j, k])
            y[vi, vj, vk] = x[vi, vj, vk] * scale
