"""A workbook's cell as its number format shows it, in English. A format that is not understood gives None."""

import datetime
import re
from decimal import ROUND_HALF_UP, Context, Decimal

_TOKEN = re.compile(r'"[^"]*"|\\.|[_*].|\[[^\]]*\]|(?i:AM/PM|General|y+|m+|d+|h+|s+|E[+-]0+)|.', re.DOTALL)
_DIGITS = ("0", "#", "?")
_COLOUR = re.compile(r"(?i)\[(?:black|blue|cyan|green|magenta|red|white|yellow|color ?\d+)\]")
# A spreadsheet shows these in the order of its user's own country, which the file does not tell.
_LOCAL_DATES = re.compile(r"(?i)mm-dd-yy$|m/d/yy h:mm$|\[\$-(?:F800|F400|x-sys)")
_ROUNDING = Context(prec=800, rounding=ROUND_HALF_UP)
_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"


def shown(value: object, number_format: str) -> str | None:
    if number_format in ("General", "@") or len(number_format) > 255 or isinstance(value, str | bool):
        return None
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(_COLOUR.sub("", number_format)):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    if any(re.match(r"\[[<>=]", token) for section in sections for token in section):
        return None
    text = None
    if isinstance(value, int | float):
        text = _number(Decimal(f"{value:.15g}"), sections)
    elif isinstance(value, datetime.timedelta):
        text = _duration(value, sections[0])
    elif isinstance(value, datetime.date | datetime.time) and not _LOCAL_DATES.match(number_format):
        text = _moment(value, sections[0])
    return (text and text.strip()) or None


def _literal(token: str) -> str:
    if token[0] in "_*":  # padding
        return ""
    if token[0] == "[":
        return token[2:-1].partition("-")[0] if token.startswith("[$") else ""
    return token[1:-1] if token[0] == '"' else token[-1] if token[0] == "\\" else token


def _number(value: Decimal, sections: list[list[str]]) -> str | None:
    place = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    tokens = sections[place]
    sign = "-" if value < 0 and not place else ""
    if "/" in tokens or not value.is_finite():  # a fraction
        return None
    value = abs(value).scaleb(2 * tokens.count("%"))
    if not any(token in _DIGITS for token in tokens):
        return sign + "".join(f"{value:f}" if token.lower() == "general" else _literal(token) for token in tokens)
    exponent = next((token for token in tokens if re.fullmatch(r"[Ee][+-]0+", token)), None)
    last = max(at for at, token in enumerate(tokens) if token in _DIGITS)
    point = tokens.index(".") if "." in tokens[: last + 2] else last + 1
    whole, fraction = tokens[:point], tokens[point + 1 :] if tokens[point : point + 1] == ["."] else tokens[point:]
    unit = Decimal(1).scaleb(-sum(token in _DIGITS for token in fraction))
    power = 0
    if exponent:
        if sum(token in _DIGITS for token in whole) != 1:
            return None
        power = value.adjusted() if value else 0
        power += value.scaleb(-power).quantize(unit, context=_ROUNDING) >= 10
    value = value.scaleb(-power - 3 * tokens[last:].count(",")).quantize(unit, context=_ROUNDING)
    before, _, after = f"{value:f}".partition(".")
    written = f"{exponent[0]}{power:+0{len(exponent) - 1}d}" if exponent else ""
    fraction = [f'"{written}"' if token == exponent else token for token in fraction if token != ","]
    separator = "." if tokens[point : point + 1] == ["."] else ""
    return (sign if value else "") + _whole(before.lstrip("0"), whole) + separator + _fraction(after, fraction)


def _whole(digits: str, tokens: list[str]) -> str:
    """Digits fill their places from the right, and the first place takes any that are left."""
    places = [at for at, token in enumerate(tokens) if token in _DIGITS]
    parts = ["" if token in (*_DIGITS, ",") else _literal(token) for token in tokens]
    if not places:
        return "".join(parts) + digits
    if "," in tokens[: places[-1]]:
        parts[places[0]] = f"{int(digits):,}" if digits else "0" * (tokens[places[-1]] == "0")
        return "".join(parts)
    for at in reversed(places):
        taken = len(digits) if at == places[0] else 1
        parts[at], digits = digits[-taken:] or "0" * (tokens[at] == "0"), digits[:-taken]
    return "".join(parts)


def _fraction(digits: str, tokens: list[str]) -> str:
    parts = []
    for token in tokens:
        if token in _DIGITS:
            parts.append(digits[0] if token == "0" or digits.strip("0") else "")
            digits = digits[1:]
        else:
            parts.append(_literal(token))
    return "".join(parts)


def _duration(value: datetime.timedelta, tokens: list[str]) -> str | None:
    written = "".join(tokens).lower()
    if written not in ("[h]:mm", "[hh]:mm", "[h]:mm:ss", "[hh]:mm:ss") or value.days < 0:
        return None
    minutes, seconds = divmod(round(value.total_seconds()), 60)
    return f"{minutes // 60:0{written.count('h')}}:{minutes % 60:02}" + f":{seconds:02}" * written.endswith("ss")


def _moment(value: datetime.date | datetime.time, tokens: list[str]) -> str | None:
    codes = [token.lower() for token in tokens if re.fullmatch(r"(?i)([ymdhs])\1*", token)]
    if "0" in tokens or (isinstance(value, datetime.time) and any(code[0] in "yd" for code in codes)):
        return None
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value)
    elif not isinstance(value, datetime.datetime):
        value = datetime.datetime.combine(value, datetime.time())
    hour = (value.hour % 12 or 12) if "AM/PM" in map(str.upper, tokens) else value.hour
    numbers = {"m": value.month, "d": value.day, "h": hour, "s": value.second}
    names = {"m": _MONTHS.split()[value.month - 1], "d": _DAYS.split()[value.weekday()]}
    parts = []
    at = 0
    for token in tokens:
        if at == len(codes) or token.lower() != codes[at]:
            parts.append(("AM", "PM")[value.hour >= 12] if token.upper() == "AM/PM" else _literal(token))
            continue
        letter, size = codes[at][0], len(token)
        # After an hour or before seconds, m is the minute.
        is_minute = letter == "m" and ((at and codes[at - 1][0] == "h") or "".join(codes[at + 1 :])[:1] == "s")
        if letter == "y":
            parts.append(f"{value.year}" if size > 2 else f"{value.year % 100:02}")
        elif size > 2 and letter in names:
            parts.append(names[letter][: 3 if size == 3 else None])
        else:
            parts.append(f"{value.minute if is_minute else numbers[letter]:0{size}}")
        at += 1
    return "".join(parts)
