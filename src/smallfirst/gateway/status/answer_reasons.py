"""Why a request was answered by the model that answered it, and what an operator can do about that."""

from smallfirst.gateway.ledger import BY, Figures

FAILED = "failed"
PLAIN = {"early": "Answered by a cheap stage", "cache": "Answered from the cache", FAILED: "Failed"}
BECAUSE = {  # of a request that went to the last model
    "unsure": "the cheap stage was unsure",
    "no-cascade": "no cascade was serving",
    "new-setting": "they set {}, and the cascade was tested without that",
    "setting": "the cascade was tested only with {}",
    "prompt": "their prompt, tools, format or turns are not those that were tested",
    "pinned": "only that model can take their {}",
    "early-failure": "a cheap stage failed or timed out",
    "redaction": "the --redact function failed",
}
CURES = {
    "new-setting": "Have the client leave out {}.",
    "setting": "Have the client send {}.",
    "prompt": "If the prompt was edited by mistake, undo that.",
    "pinned": "Leave that out of the requests. Move a server's own field to the model's extra in models.toml.",
    "early-failure": "Check that model's server, or raise --timeout. The gateway's log says how it fails.",
    "redaction": "Mend the function, so that it gives a text for any text.",
}
LEARNED_AGAIN = ("new-setting", "setting", "prompt")  # by --auto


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


def because(reason: str) -> str:
    kind, _, detail = reason.partition(":")
    return BECAUSE.get(kind, reason).format(detail)


def meaning_of(reason: str) -> str:
    return PLAIN.get(reason) or f"To the last model, because {because(reason)}"


def cure_of(reason: str, auto: bool) -> str | None:
    """None for a reason that is a cascade's ordinary work."""
    kind, _, detail = reason.partition(":")
    if kind not in LEARNED_AGAIN:
        return CURES.get(kind)
    learned = "the gateway learns the task again by itself" if auto else "fit a new cascade on such requests"
    return f"{CURES[kind].format(detail)} If all its requests are to stay like this, {learned}."
