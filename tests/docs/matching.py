"""Comparing what was printed with what is expected of it."""

import re

_NUMBER = r"(?<![\d.])-?\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?"
_SLOT = re.compile(r"\{(?:(-?[\d.]+?)\.\.(-?[\d.]+))?\}")


def first_missing(expected, printed):
    """The first line of `expected` that `printed` lacks, after those before it; or None.

    In a line, `{}` is any number and `{2..3.5}` one in that range. All white space is alike.
    """
    text, at = f" {_plain(printed)} ", 0
    for line in filter(None, map(_plain, expected.splitlines())):
        at = _end_of(line, text, at)
        if at is None:
            return line
    return None


def with_slack(shown):
    """Output that a page shows, as expected lines. A number may be off by 1%, or by 1 in its last
    digit, since rounding differs between machines. `...` stands for any text."""

    def slot(number):
        value, digits = _value(number[0]), len(number[0].partition(".")[2])
        slack = max(abs(value) / 100, 1.001 * 10**-digits)
        return f"{{{value - slack:f}..{value + slack:f}}}"

    return re.sub(_NUMBER, slot, _plain_signs(shown).replace("...", "\n"))


def _end_of(line, text, start):
    literals, ranges = _SLOT.split(line)[::3], _SLOT.findall(line)
    pattern = rf"(?<!\w){f'({_NUMBER})'.join(map(re.escape, literals))}(?!\w|\.\d)"
    for found in re.compile(pattern).finditer(text, start):
        pairs = zip(map(_value, found.groups()), ranges, strict=True)
        if all(not low or float(low) <= value <= float(high) for value, (low, high) in pairs):
            return found.end()
    return None


def _value(number):
    return float(number.replace(",", ""))


def _plain_signs(text):
    return text.replace("−", "-")


def _plain(text):
    return " ".join(_plain_signs(text).split())
