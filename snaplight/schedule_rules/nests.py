"""What the default schedules ask about a function's loop nests."""

from __future__ import annotations

from tvm import ir, s_tir, tirx
from tvm.s_tir.dlight.analysis.common_analysis import get_sblockrealize
from tvm.s_tir.schedule import SBlockRV
from tvm_ffi import StructuralKey

from snaplight.analysis.expressions import Var, find, is_constant, loads, rewrite, variables
from snaplight.analysis.parsing import statements


def is_list_of_nests(func: tirx.PrimFunc) -> bool:
    """Whether all the function's work is in blocks, which is what schedule primitives can reach."""

    def is_nest(statement: tirx.Stmt) -> bool:
        if isinstance(statement, tirx.For):
            return all(map(is_nest, statements(statement.body)))
        return isinstance(statement, s_tir.SBlockRealize)

    root = func.body
    return isinstance(root, s_tir.SBlockRealize) and all(map(is_nest, statements(root.block.body)))


def with_named_extents(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Works around TVM, which cannot fuse loops of extents such as `2 * n + 1`. Each gets a name."""
    root, loops = func.body.block, find(func.body, tirx.For)
    inner = {loop.loop_var for loop in loops} | {one.var for one in find(root, (tirx.IterVar, tirx.Bind))}
    compound = (one.extent for one in loops if not isinstance(one.extent, tirx.IntImm | ir.Var))
    names = {
        StructuralKey(one): tirx.Var("length", one.ty)
        for one in compound
        if not loads(one) and inner.isdisjoint(variables(one))
    }
    if not names:
        return func

    def name(node: tirx.For | tirx.IterVar) -> tirx.For | tirx.IterVar:
        if isinstance(node, tirx.For):
            length = names.get(StructuralKey(node.extent))
            is_plain = length is not None and node.kind == tirx.ForKind.SERIAL and node.step is None
            return tirx.For(node.loop_var, node.min, length, node.kind, node.body) if is_plain else node
        if node.dom is None or (length := names.get(StructuralKey(node.dom.extent))) is None:
            return node
        return tirx.IterVar(ir.Range.from_min_extent(node.dom.min, length), node.var, node.iter_type)

    binds = (tirx.Bind(length, extent.key) for extent, length in names.items())
    body = tirx.stmt_seq(*binds, rewrite(root.body, (tirx.For, tirx.IterVar), name))
    named = s_tir.SBlock(
        [], [], [], root.name_hint, body, None, root.alloc_buffers, root.match_buffers, root.annotations
    )
    return func.with_body(s_tir.SBlockRealize([], True, named))


def fills_plain_loops(sch: s_tir.Schedule, block: SBlockRV) -> bool:
    """Whether the block alone fills a box of serial loops."""
    loops = [sch.get(loop) for loop in sch.get_loops(block)]
    names = {loop.loop_var for loop in loops}
    return all(
        isinstance(loop.body, tirx.For | s_tir.SBlockRealize)
        and loop.kind == tirx.ForKind.SERIAL
        and is_constant(loop.min, 0)
        and not is_constant(loop.extent, 0)
        and names.isdisjoint(variables(loop.extent))
        for loop in loops
    ) and names <= variables(list(get_sblockrealize(sch, block).iter_values))


def summed_vars(realize: s_tir.SBlockRealize) -> set[Var]:
    """The variables of the loops that are not spatial."""
    bindings = zip(realize.block.iter_vars, realize.iter_values, strict=True)
    return variables([value for it, value in bindings if it.iter_type != tirx.IterVar.DataPar])


def is_plain_reduction(realize: s_tir.SBlockRealize) -> bool:
    """Whether its iterators are its loops and index its one output, so that a copy of that is exact."""
    block = realize.block
    if block.init is None or not isinstance(block.body, tirx.BufferStore):
        return False
    indices = [value for value in block.body.indices if not isinstance(value, tirx.IntImm)]
    return (
        is_constant(realize.predicate, 1)
        and all(isinstance(value, tirx.Var | tirx.IntImm) for value in (*realize.iter_values, *indices))
        and len(set(indices)) == len(indices)
    )
