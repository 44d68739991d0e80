"""The rule for attention, in one launch that never holds more than a chunk of the scores."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
from tvm import s_tir, tirx
from tvm.s_tir.schedule import LoopRV
from tvm.target import Target

from snaplight.analysis.attention import TiledAttention, match_attention
from snaplight.analysis.building import function_of
from snaplight.analysis.expressions import Expr, index, substitute
from snaplight.analysis.extents import ceil_div
from snaplight.analysis.stages import Axis, Fold, Stage, vars_of
from snaplight.records import Data
from snaplight.schedule_rules.adreno.attention_plan import (
    AttentionPlan,
    AttentionProblem,
    AttentionTile,
    plan_attention,
)
from snaplight.schedule_rules.adreno.base import AdrenoRule
from snaplight.schedule_rules.adreno.work_items import (
    WorkGroup,
    WorkItems,
    expand,
    in_registers,
    own_loops,
    place,
    read,
    sum_over,
)
from snaplight.targets import Limits, chip_of

# Finite, so that a chunk whose keys are all masked subtracts no infinity from itself.
LOWEST = tirx.const(float(np.finfo("float32").min), "float32")
ZERO = tirx.const(0, "float32")


class Attention(AdrenoRule[TiledAttention, AttentionPlan]):
    """Each chunk of keys gets a softmax of its own, with two barriers, and is merged into running sums."""

    name = "attention"
    knobs = AttentionTile._fields

    def match(self, func: tirx.PrimFunc) -> TiledAttention:
        return match_attention(func)

    def plan(self, matched: TiledAttention, target: Target) -> Sequence[AttentionPlan]:
        return plan_attention(AttentionProblem.of(matched), chip_of(target), Limits.of(target))

    def settings(self, plan: AttentionPlan) -> Data:
        return plan.tile._asdict()

    def schedule(self, matched: TiledAttention, plan: AttentionPlan) -> s_tir.Schedule:
        chunked, func = _Chunked(matched, plan.tile), matched.reduction.func
        items, blocks = chunked.items, chunked.blocks
        sch = s_tir.Schedule(function_of(func.params, blocks, func.attrs))
        stages = {name: block[0] for name, block in blocks.items()}
        outermost: dict[str, LoopRV] = {}  # the first summed loop of each reduction
        for name, stage in reversed(stages.items()):
            group = sch.get_loops("store")[0]
            if name in chunked.operands:
                expand(sch, place(sch, name, stage, outermost[chunked.operands[name]]).values())
                continue
            if name == "running":
                # `compute_at` cannot place several stores to a buffer.
                sch.merge(sch.get_loops(name)[0], group)
            elif name != "store":
                place(sch, name, stage, outermost["running"] if chunked.chunk in stage.axes else group)
            loops = own_loops(sch, name, stage)
            items.arrange(sch, stage, loops, rolled=[chunked.chunk, *stage.reduce_axes[:-1]])
            if name == "running":
                sch.reorder(*(loops[axis] for axis in (chunked.chunk, items.split, items.item)))
            if stage.fold:
                outermost[name] = loops[stage.reduce_axes[0]]
        sch.bind(group, "blockIdx.x")
        for name, loop in outermost.items():
            sch.decompose_reduction(name, loop)
        if (seen := chunked.chunks_seen(sch.get(group).loop_var)) is not None:
            _shorten(sch, outermost["running"], seen)
        return sch


class _Chunked:
    """Attention restated over work-items and chunks of keys. `blocks` is in the order in which they run."""

    def __init__(self, attention: TiledAttention, tile: AttentionTile) -> None:
        self._attention, self._tile = attention, tile
        group, queries = WorkGroup(tile.group_tiles, tile.split), {attention.queries: tile.queries}
        self.items = items = WorkItems(attention.batch, queries, group, splits_are_neighbours=True)
        self.chunk = Axis.new("chunk", ceil_div(attention.terms.keys.extent, tile.split * tile.keys))
        self._query, self._key = items.offsets[attention.queries], Axis.new("key", tile.keys)
        self._slice = Axis.new("slice", tile.slices(attention.slices.extent))
        self._sharers = tile.split // tile.key_split  # work-items in a team
        self._own = items.hold(items.split.var)
        self._team = items.hold(items.split.var // self._sharers)
        self._slice_number = self._slice.var * self._sharers + items.hold(items.split.var % self._sharers)
        self.operands: dict[str, str] = {}  # the reduction that each is read for
        self.blocks = {"origin": items.held}
        peak, weights, mass = self._softmax(self._scores())
        self._finish(*self._merge(peak, mass, self._weighted_values(weights)))

    def chunks_seen(self, group: Expr) -> Expr | None:
        """Under a causal mask, how many chunks the last of a work-group's queries can see."""
        tile, lookahead = self._tile, self._attention.lookahead
        if lookahead is None:
            return None
        tiles = ceil_div(self._attention.queries.extent, tile.queries)
        end = (group * tile.group_tiles % tiles + tile.group_tiles) * tile.queries
        return tirx.max(ceil_div(end + lookahead, tile.split * tile.keys), 1)

    def _add(self, name: str, axes: Sequence[Axis], value: Expr, fold: Fold | None = None) -> Stage:
        self.blocks[name] = [in_registers(name, (*self._in_chunk, *axes), value, fold)]
        return self.blocks[name][0]

    def _share(self, name: str, outer: Sequence[Axis], axes: Sequence[Axis], value: Expr) -> Stage:
        """Neighbouring work-items use neighbouring addresses, each with the run of the last axis."""
        *leading, split, item = outer
        layout = (*leading, *axes[:-1], item, split, axes[-1])
        self.blocks[name] = [self.items.shared(name, (*outer, *axes), layout, value)]
        return self.blocks[name][0]

    @property
    def _in_chunk(self) -> tuple[Axis, ...]:
        return self.items.group, self.chunk, self.items.split, self.items.item

    def _at_key(self, value: Expr, scorer: Expr) -> tuple[Expr, Expr | None]:
        """`value` for a key of that work-item, or for the last key, and the test that the former exists."""
        keys, tile = self._attention.terms.keys, self._tile
        number = (self.chunk.var * tile.keys + self._key.var) * tile.split + scorer
        exists = number < keys.extent if keys.extent % (tile.keys * tile.split) else None
        at = {keys.var: number if exists is None else tirx.min(number, keys.extent - 1)}
        return substitute(value, at | self.items.position(self._attention.queries)), exists

    def _scores(self) -> Stage:
        terms, tile = self._attention.terms, (self._query, self._key)
        *texels, part = terms.depth
        queries = self._add("queries", [*texels, self._query, part], self._at_key(terms.query, self._own)[0])
        keys = self._add("keys", [*texels, self._key, part], self._at_key(terms.key, self._own)[0])
        product = read(queries) * read(keys)
        dots = self._add("dots", tile, product, sum_over(terms.depth, product))
        self.operands |= {"queries": "dots", "keys": "dots"}
        score, exists = self._at_key(terms.score, self._own)
        score = substitute(score, {terms.dot: read(dots)})
        masked = score if exists is None else tirx.Select(exists, score, tirx.const(-math.inf, "float32"))
        return self._add("scores", tile, masked)

    def _softmax(self, scores: Stage) -> tuple[Stage, Stage, Expr]:
        """A team's highest score in a chunk, the exponentials below it, and a work-item's sum of those."""
        query, key = self._query, self._key
        highest = functools.reduce(tirx.Max, (read(scores, {key: n}) for n in range(key.extent)))
        peaks = self._share("peaks", self._in_chunk, [query], highest)
        source, sources = self._sources(self._sharers)
        peak = self._add(
            "peak", [query], self._from(peaks, self._teammate(source)), Fold(sources, tirx.Max, LOWEST)
        )
        powers = self._add("powers", [key, query], tirx.exp(read(scores) - read(peak)))
        mass = functools.reduce(tirx.Add, (read(powers, {key: n}) for n in range(key.extent)))
        return peak, self._share("weights", self._in_chunk, [key, query], read(powers)), mass

    def _weighted_values(self, weights: Stage) -> Stage:
        attention, lane, step = (
            self._attention,
            self._attention.reduction.lane,
            Axis.new("step", self._sharers),
        )
        scorer = self._teammate(step.var)
        last = attention.slices.extent - 1
        value = substitute(attention.terms.value, {attention.slices.var: tirx.min(self._slice_number, last)})
        values = self._add("values", [step, self._key, self._slice, lane], self._at_key(value, scorer)[0])
        factors = self._add("factors", [step, self._key, self._query], self._from(weights, scorer))
        self.operands |= {"values": "partial", "factors": "partial"}
        product = read(factors) * read(values)
        return self._add(
            "partial", [self._query, self._slice, lane], product, sum_over([step, self._key], product)
        )

    def _merge(self, peak: Stage, mass: Expr, partial: Stage) -> tuple[Stage, Stage, Stage]:
        """One reduction over the chunks, whose sums are relative to the highest score so far."""
        axes, lane = (*self.items.work_item, self._query), self._attention.reduction.lane
        top = in_registers("top", axes, read(peak), Fold((self.chunk,), tirx.Max, LOWEST))
        new_top = tirx.Max(read(top), read(peak))

        def rescaled(so_far: Expr, term: Expr) -> Expr:
            return so_far * tirx.exp(read(top) - new_top) + term * tirx.exp(read(peak) - new_top)

        fold = Fold((self.chunk,), rescaled, ZERO)
        masses, sums = (
            in_registers("mass", axes, mass, fold),
            self.items.stage("sums", partial.axes[-3:], ZERO),
        )
        elements = [
            Stage(
                sums.buffer,
                axes,
                (*vars_of(axes), index(n), index(i)),
                read(partial, {self._slice: n, lane: i}),
                fold,
            )
            for n, i in np.ndindex(self._slice.extent, lane.extent)
        ]
        self.blocks["running"] = [masses, *elements, top]  # the others use the old `top`
        return top, masses, sums

    def _finish(self, top: Stage, masses: Stage, sums: Stage) -> None:
        attention, items, tile = self._attention, self.items, sums.axes[-3:]
        source, sources = self._sources(self._sharers)
        pooled = self._from(
            self._share("masses", items.work_item, [self._query], read(masses)), self._teammate(source)
        )
        mass = self._total("team_mass", [self._query], pooled, sum_over(sources, ZERO))
        if self._tile.key_split > 1:
            mass, sums = self._across_teams(top, mass, sums)
        total = read(sums) / read(mass)
        if attention.terms.zero_if_masked:
            total = tirx.Select(read(mass) > ZERO, total, ZERO)
        position, tests = items.owned([self._query.var])
        if self._tile.key_split > 1:
            tests.append(tirx.EQ(self._team, index(0)))
        if self._slice.extent * self._sharers > attention.slices.extent:
            tests.append(self._slice_number < attention.slices.extent)
        position |= {attention.slices.var: self._slice_number, attention.reduction.total: total}
        stores = (
            one.substituting(position, (*items.work_item, *tile)) for one in attention.reduction.outputs
        )
        self.blocks["store"] = [one.only_if(tests) for one in stores]

    def _across_teams(self, top: Stage, mass: Stage, sums: Stage) -> tuple[Stage, Stage]:
        own = {"tops": top, "team_masses": mass, "team_sums": sums}
        shared = [
            self._share(name, self.items.work_item, one.axes[3:], read(one)) for name, one in own.items()
        ]
        team, teams = self._sources(self._tile.key_split)
        peer = team * self._sharers + self._own % self._sharers
        their_top, their_mass, their_sums = (self._from(one, peer) for one in shared)
        highest = self._total("highest", [self._query], their_top, Fold(teams, tirx.Max, LOWEST))
        scale, fold = tirx.exp(their_top - read(highest)), sum_over(teams, ZERO)
        mass = self._total("total_mass", [self._query], their_mass * scale, fold)
        return mass, self._total("total", sums.axes[3:], their_sums * scale, fold)

    def _total(self, name: str, axes: Sequence[Axis], term: Expr, fold: Fold) -> Stage:
        self.blocks[name] = [self.items.stage(name, axes, term, fold)]
        return self.blocks[name][0]

    def _teammate(self, number: Expr) -> Expr:
        return self._team * self._sharers + number

    def _sources(self, count: int) -> tuple[Expr, tuple[Axis, Axis]]:
        """Axes over `count` work-items, a power of two. The second is unrolled."""
        outer, inner = Axis.new("sources", max(1, count // 4)), Axis.new("source", min(4, count))
        return outer.var * inner.extent + inner.var, (outer, inner)

    def _from(self, shared: Stage, work_item: Expr) -> Expr:
        return read(shared, {self.items.split: work_item} if self._tile.split > 1 else {})


def _shorten(sch: s_tir.Schedule, loop: LoopRV, most: Expr) -> None:
    """No primitive ends a loop early. The chunks that this skips would add exactly zero."""
    old = sch.get(loop)
    sch.state.replace(
        sch.get_sref(loop), tirx.For(old.loop_var, old.min, tirx.min(old.extent, most), old.kind, old.body)
    )
