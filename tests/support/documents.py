"""Made-up delivery notes and commands, with the structured answers that a model would give."""

import datetime
import json
import random
import string

LAYOUTS = (
    "Delivery note {number}\nSent to: {customer}\nShipped on {day:%d %B %Y}\nCharge: ${total:,.2f}\nService: {speed}",
    "{speed} parcel for {customer}\nRef. {number}, dated {day:%b %d, %Y}\nYou owe {total:.2f} USD\nThank you",
    "Receiver   {customer}\nAmount   {total:,.2f}\nDay   {day:%Y/%m/%d}\nNote no.   {number}\nWe send it {speed}",
)
NEW_LAYOUT = (
    "Sold by Acme Works, ref. AB-1000\nDeposit $10.00, paid 1 May 2020\n"
    "{customer} | {number} | {day:%d %B %Y} | {total:.2f} | {speed}"
)
SCHEMA = {
    "type": "object",
    "properties": {
        "number": {"type": "string"},
        "customer": {"type": "string"},
        "day": {"type": "string"},
        "total": {"type": "number"},
        "speed": {"enum": ["express", "standard"]},
    },
    "required": ["number", "customer", "day", "total", "speed"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}
    for name, properties in {
        "find_order": {"order": {"type": "string"}},
        "book_table": {"name": {"type": "string"}, "people": {"type": "integer"}},
        "close_ticket": {},
    }.items()
]


def _name(draw):
    return " ".join("".join(draw.choices(string.ascii_lowercase, k=draw.randint(4, 8))).title() for _ in range(2))


def notes(rows, seed=0, layouts=LAYOUTS):
    """Each text's answer, as JSON."""
    draw, made = random.Random(seed), {}
    for _ in range(rows):
        values = {
            "number": f"{draw.choice(['DN', 'PK'])}-{draw.randint(10_000, 99_999)}",
            "customer": _name(draw),
            "day": datetime.date(2026, 1, 1) + datetime.timedelta(draw.randrange(360)),
            "total": draw.randrange(1000, 900_000) / 100,
            "speed": draw.choice(["express", "standard"]),
        }
        made[draw.choice(layouts).format(**values)] = json.dumps(values, default=str)
    return made


def commands(rows, seed=0):
    """Each text's call."""
    draw, made = random.Random(seed), {}
    while len(made) < rows:
        order, name, people = f"X{draw.randint(1000, 99_999)}", _name(draw), draw.randint(2, 40)
        text, tool, arguments = draw.choice(
            [
                (f"where is my order {order} please", "find_order", {"order": order}),
                (f"track {order} for me", "find_order", {"order": order}),
                (f"a table for {people} under {name} tonight", "book_table", {"name": name, "people": people}),
                (f"book a table under {name} please", "book_table", {"name": name}),
                (f"all is solved now, thanks {name}", "close_ticket", {}),
            ]
        )
        made[text] = [{"name": tool, "arguments": arguments}]
    return made


def as_lines(answers, **request):
    return [
        {"prompt": text, **request, "outputs": {"large": {"text": answer, "cost": 0.001}}}
        for text, answer in answers.items()
    ]
