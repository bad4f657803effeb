"""Reads one number, however it is written, and compares two exactly, without an algebra library."""

import re
from dataclasses import dataclass
from fractions import Fraction

from offbeat.rollout.rewards.spelling import MULTIPLIERS

_MOST_DIGITS = 4000
_DECIMAL = r"(?:(?:\d{1,3}(?:[, ]\d{3})+|\d+)(?:\.\d+)?|\.\d+)"  # 1,200.5 or 1 200 or .5
# A sign; then, a line each, \frac{1}{2} (two lines), 1 1/2, 0.\overline{3} or 2^3; then e5 or
# \times 10^5; then "million" or %. Sums and products are left out, or a reply could repeat the
# question for its answer.
_QUANTITY = re.compile(
    r"(?P<sign>[-+]?) ?"
    rf"(?:(?:(?P<whole>\d+) ?)?\\frac ?(?:\{{ ?(?P<top>-?{_DECIMAL}) ?\}}|(?P<top1>\d)) ?"
    rf"(?:\{{ ?(?P<bottom>-?{_DECIMAL}) ?\}}|(?P<bottom1>\d))"
    rf"|(?:(?P<whole1>\d+) )?(?P<top2>{_DECIMAL}) ?/ ?(?P<bottom2>-?{_DECIMAL})"
    r"|(?P<start>\d*\.\d*)\\(?:overline|bar)\{(?P<cycle>\d+)\}"
    rf"|(?P<base>{_DECIMAL})(?: ?\^ ?[{{(]? ?(?P<power>[-+]?\d{{1,4}}) ?[}})]?)?)"
    r"(?:(?:[eE]| ?(?:\\times|\\cdot|\*) ?10 ?\^ ?)[{(]? ?(?P<exponent>[-+]?\d{1,3}) ?[})]?)?"
    rf"(?: ?(?P<multiplier>{'|'.join(MULTIPLIERS)}))?(?P<percent>\\%)?"
)


@dataclass(frozen=True, slots=True)
class Quantity:
    """A number that was read from text."""

    value: Fraction  # as written: 50 for 50%, and 7 for 7 dozen
    unit: Fraction  # 1/100 for a percentage, 12 for dozens, and otherwise 1
    is_decimal: bool  # it has a decimal point, and so may be rounded


def quantity(text: str) -> Quantity | None:
    """Reads an integer, decimal, fraction, mixed number or power from what `bare` returned."""
    if not (match := _QUANTITY.fullmatch(text)):
        return None
    parts = {name.rstrip("12"): part for name, part in match.groupdict().items() if part}

    def read(name: str, default: str = "0") -> Fraction:
        return Fraction(re.sub("[, ]", "", parts.get(name, default)))

    if len(parts.get("base", "")) * abs(read("power")) > _MOST_DIGITS:
        return None
    try:
        if "top" in parts:
            value = read("whole") + read("top") / read("bottom")
        elif cycle := parts.get("cycle"):
            nines = "9" * len(cycle) + "0" * len(parts["start"].partition(".")[2])
            value = Fraction(f"0{parts['start']}0") + Fraction(int(cycle), int(nines))
        else:
            value = read("base") ** int(read("power", "1"))
    except ZeroDivisionError:
        return None
    value *= Fraction(10) ** int(read("exponent"))
    unit = Fraction(1, 100 if "percent" in parts else 1)
    if (multiplier := parts.get("multiplier", "")) == "dozen":  # a question may ask for dozens
        unit *= MULTIPLIERS[multiplier]
    else:
        value *= MULTIPLIERS.get(multiplier, 1)
    return Quantity(-value if match["sign"] == "-" else value, unit, "." in text)


def same_quantity(one: Quantity, other: Quantity) -> bool:
    """Compares numbers. 50% equals 50 and 0.5, and a decimal to six places equals a fraction."""
    pairs = [(one.value, other.value)]
    if one.unit != other.unit:
        pairs.append((one.value * one.unit, other.value * other.unit))
    tolerance = 0.0
    if one.is_decimal or other.is_decimal:
        # Between two decimals, only a float's own error is let through.
        tolerance = 1e-5 if _never_ends(one.value) or _never_ends(other.value) else 1e-14
    most = Fraction(5, 10**7)
    return any(abs(a - b) <= min(most, Fraction(tolerance) * abs(b)) for a, b in pairs)


def _never_ends(value: Fraction) -> bool:
    return pow(10, value.denominator.bit_length(), value.denominator) != 0
