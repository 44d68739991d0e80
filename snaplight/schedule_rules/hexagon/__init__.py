"""dlight rules for Hexagon DSPs."""

from snaplight.records import AnyRecords
from snaplight.schedule_rules.base import with_records
from snaplight.schedule_rules.hexagon.base import HexagonRule
from snaplight.schedule_rules.hexagon.fallback import Fallback
from snaplight.schedule_rules.hexagon.float_product import FloatProduct
from snaplight.schedule_rules.hexagon.integer_blocks import Blocks
from snaplight.schedule_rules.hexagon.integer_map import Elementwise, Reduction
from snaplight.schedule_rules.hexagon.integer_product import Product
from snaplight.schedule_rules.hexagon.integer_window import Window


def hexagon_rules(records: AnyRecords = None) -> list[HexagonRule]:
    """The rules to pass to `ApplyDefaultSchedule`. The last takes any function, so yours go before it.

    `records` is a file from `snaplight tune`, whose best plans replace the default ones.
    """
    integer: list[HexagonRule] = [Window(), Product(), Reduction(), Elementwise()]
    rules: list[HexagonRule] = [FloatProduct(), Blocks(integer), *integer, Fallback()]
    return with_records(rules, records)
