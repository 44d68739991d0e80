"""dlight rules for Hexagon DSPs."""

from snaplight.schedule_rules.hexagon.base import HexagonRule
from snaplight.schedule_rules.hexagon.fallback import Fallback
from snaplight.schedule_rules.hexagon.float_product import FloatProduct
from snaplight.schedule_rules.hexagon.integer_map import Elementwise, Reduction
from snaplight.schedule_rules.hexagon.integer_product import Product
from snaplight.schedule_rules.hexagon.integer_window import Window


def hexagon_rules() -> list[HexagonRule]:
    """The rules to pass to `ApplyDefaultSchedule`. The last takes any function, so yours go before it."""
    return [
        FloatProduct(),
        Window(),
        Product(),
        Reduction(),
        Elementwise(),
        Fallback(),
    ]
