"""Has host code skip a launch with no work-items.

Works around TVM's runtime, which starts one group instead, whose work-items then write outside their tensors.
"""

from __future__ import annotations

from tvm import tirx

from snaplight.analysis.expressions import all_of, is_call, rewrite


def skip_empty_launches(body: tirx.Stmt) -> tirx.Stmt:
    def guard(launch: tirx.Evaluate) -> tirx.Stmt:
        if not is_call(launch.value, "call_ffi_kernel"):
            return launch
        extents = zip(reversed(launch.value.attrs.launch_params), reversed(launch.value.args), strict=False)
        has_work = all_of(
            extent > 0
            for tag, extent in extents
            if str(tag).startswith(("blockIdx", "threadIdx"))
            and not (isinstance(extent, tirx.IntImm) and extent.value > 0)
        )
        return launch if has_work is None else tirx.IfThenElse(has_work, launch, None)

    return rewrite(body, tirx.Evaluate, guard)
