"""Cutting a text into tokens, so that a date, a number or an id varies as a whole."""

import re

_WEEKDAY = r"(?:(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day|Mon|Tue|Wed|Thu|Fri|Sat|Sun)"
_MONTH = (
    r"(?:January|February|March|April|May|June|July|August|September|October|November|December"
    r"|(?:Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec)\.?)"
)
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_ZONE = r"(?:Z| ?[+-]\d\d:?\d\d)?(?: (?:UTC|GMT|[A-Z]{1,2}[SDE]T))?"
_TIME = rf"\d{{1,2}}:\d\d(?::\d\d(?:\.\d{{1,9}})?)?(?: ?[AaPp][Mm])?{_ZONE}"
_PART = (
    rf"(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?(?:T{_TIME})?|\d\d?[-/]\d\d?[-/]\d\d(?:\d\d)?|\d\d?\.\d\d?\.\d{{4}}|{_TIME}"
    rf"|{_DAY}(?: of)? {_MONTH}(?:,? \d{{4}})?|{_MONTH}(?: \d{{4}}| {{1,2}}{_DAY}(?:,? \d{{4}})?)|{_WEEKDAY})(?![\w-])"
    r"|\d{4}年\d\d?月\d\d?日"
)
DATE = re.compile(rf"(?<!\w)(?:{_PART})(?:,? (?:at |on |the )?(?:{_PART}|(?:19|20)\d\d\b)){{0,4}}")
NUMBER = re.compile(r"[-+−]?[$€£¥]?-?\d{1,7}(?:[.,]\d{1,6}){0,4} ?[%$€£¥]?")

UNSPACED = r"\u0e01-\u0eff\u2e80-\ud7ff"  # scripts in which each character is a token
_LETTERS = rf"[^\W{UNSPACED}]+"
_WORD = re.compile(rf"{_LETTERS}(?:[.,:/@+-]{_LETTERS})*|[{UNSPACED}]")
_TOKEN = re.compile(rf"{DATE.pattern}|{_WORD.pattern}|\s+|.", re.DOTALL)
_JOINED = re.compile(rf"[^\W{UNSPACED}]{{2}}")


def tokens(text: str) -> list[str]:
    """Joined again, they are the text."""
    return _TOKEN.findall(text)


def words(text: str) -> list[str]:
    """As they are written. An amount or an address is one word."""
    return _WORD.findall(text)


def has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def is_code(word: str) -> bool:
    """Such as a number, an id or an address."""
    return "@" in word or any(map(str.isdigit, word))


def splits_a_word(before: str, after: str) -> bool:
    return bool(_JOINED.fullmatch(before[-1:] + after[:1]))
