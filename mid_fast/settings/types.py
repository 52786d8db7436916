"""The settings' number types. jsonargparse checks them wherever a user gives a setting.

A type's docstring ends the sentence "it must be", in messages and in docs/settings.md.
"""

import math
from typing import TYPE_CHECKING

from jsonargparse.typing import restricted_number_type

if TYPE_CHECKING:  # a type that a call makes is unknown to mypy
    from builtins import float as BelowOne
    from builtins import float as FromOne
    from builtins import float as NonNegative
    from builtins import float as Positive
    from builtins import float as Share
    from builtins import int as Bases
    from builtins import int as Count
    from builtins import int as FromTwo
    from builtins import int as FromZero
    from builtins import int as Pixels
    from builtins import int as Stages
    from builtins import int as StemBases
else:
    _FINITE = "<", math.inf
    Count = restricted_number_type("Count", int, (">=", 1), docstring="at least 1")
    FromZero = restricted_number_type("FromZero", int, [(">=", 0), ("<", 2**63)], docstring="at least 0")
    FromTwo = restricted_number_type("FromTwo", int, (">=", 2), docstring="at least 2")
    Pixels = restricted_number_type("Pixels", int, [(">=", 16), ("<=", 2048)], docstring="between 16 and 2048")
    Stages = restricted_number_type("Stages", int, [(">=", 0), ("<=", 5)], docstring="between 0 and 5")
    Bases = restricted_number_type("Bases", int, [(">=", 1), ("<=", 9)], docstring="between 1 and 9")
    StemBases = restricted_number_type("StemBases", int, [(">=", 1), ("<=", 49)], docstring="between 1 and 49")
    Positive = restricted_number_type("Positive", float, [(">", 0), _FINITE], docstring="above 0")
    NonNegative = restricted_number_type("NonNegative", float, [(">=", 0), _FINITE], docstring="at least 0")
    FromOne = restricted_number_type("FromOne", float, [(">=", 1), _FINITE], docstring="at least 1")
    BelowOne = restricted_number_type("BelowOne", float, [(">=", 0), ("<", 1)], docstring="at least 0 and below 1")
    Share = restricted_number_type("Share", float, [(">=", 0), ("<=", 1), _FINITE], docstring="between 0 and 1")

__all__ = [
    "Bases",
    "BelowOne",
    "Count",
    "FromOne",
    "FromTwo",
    "FromZero",
    "NonNegative",
    "Pixels",
    "Positive",
    "Share",
    "Stages",
    "StemBases",
]
