"""Why a request was answered by the model that answered it, and what an operator can do about that."""

from smallfirst.gateway.ledger import BY, Figures

FAILED = "failed"
MEANINGS = {
    "early": "Answered by a cheap stage",
    "cache": "Answered from the cache",
    "unsure": "To the last model: the cheap stage was unsure",
    "no-cascade": "To the last model: no cascade was serving",
    "setting": "To the last model: {} is not as it was tested",
    "prompt": "To the last model: another prompt, tools, format or turns than were tested",
    "pinned": "To the last model, which alone can take this: {}",
    "early-failure": "To the last model: a cheap stage failed or timed out",
    "redaction": "To the last model: the --redact function failed",
    FAILED: "Failed",
}
CURES = {
    "setting": "Have the client send {} as it did before, or leave it out if it is new.",
    "prompt": "If the prompt was edited by mistake, undo that.",
    "pinned": "Leave that out of the requests. Move a server's own field to the model's extra in models.toml.",
    "early-failure": "Check that model's server, or raise --timeout. The gateway's log says how it fails.",
    "redaction": "Mend the function, so that it gives a text for any text.",
}
LEARNED_AGAIN = ("setting", "prompt")  # by --auto


def counts_by_reason(figures: Figures) -> dict[str, int]:
    """The commonest first."""
    counts = {name.removeprefix(BY): value for name, value in figures.items() if name.startswith(BY)}
    counts[FAILED] = figures.get("errors", 0)
    return {
        reason: round(counts[reason]) for reason in sorted(counts, key=counts.__getitem__)[::-1] if counts[reason] > 0.5
    }


def shares_by_reason(figures: Figures) -> dict[str, float]:
    counts = counts_by_reason(figures)
    return {reason: number / sum(counts.values()) for reason, number in counts.items()}


def meaning_of(reason: str) -> str:
    kind, _, detail = reason.partition(":")
    return MEANINGS.get(kind, reason).format(detail)


def cure_of(reason: str, auto: bool) -> str | None:
    """None for a reason that is a cascade's ordinary work."""
    kind, _, detail = reason.partition(":")
    if kind not in LEARNED_AGAIN:
        return CURES.get(kind)
    learned = "the gateway learns the task again by itself" if auto else "fit a new cascade on such requests"
    return f"{CURES[kind].format(detail)} If all its requests are to stay like this, {learned}."
