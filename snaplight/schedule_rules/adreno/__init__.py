"""dlight rules for Adreno GPUs."""

from snaplight.records import AnyRecords
from snaplight.schedule_rules.adreno.attention import Attention
from snaplight.schedule_rules.adreno.base import AdrenoRule
from snaplight.schedule_rules.adreno.conv import Conv
from snaplight.schedule_rules.adreno.fallback import Fallback, schedule_default, schedule_fallback
from snaplight.schedule_rules.adreno.matmul import Matmul
from snaplight.schedule_rules.adreno.normalization import Normalization
from snaplight.schedule_rules.adreno.reduction import Reduction
from snaplight.schedule_rules.adreno.transform import TileTransform
from snaplight.schedule_rules.base import with_records

__all__ = [
    "Attention",
    "Conv",
    "Fallback",
    "Matmul",
    "Normalization",
    "Reduction",
    "TileTransform",
    "adreno_rules",
    "schedule_default",
    "schedule_fallback",
]


def adreno_rules(accumulate: str = "float32", records: AnyRecords = None) -> list[AdrenoRule]:
    """The rules to pass to `ApplyDefaultSchedule`. The last takes any function, so yours go before it.

    `accumulate="float16"` lets float16 convs and matmuls sum in float16, which is faster and less exact.
    `records` is a file from `snaplight tune`, whose best plans replace the default ones.
    """
    rules: list[AdrenoRule] = [
        Conv(accumulate),
        Matmul(accumulate),
        TileTransform(),
        Reduction(),
        Attention(),
        Normalization(),
        Fallback(),
    ]
    return with_records(rules, records)
