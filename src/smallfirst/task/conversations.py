"""Which requests are turns of one conversation, and so one draw."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable

from smallfirst.core.request import Request

SURE_FROM = 3  # messages; many conversations open with the same one


def conversations(requests: Iterable[Request]) -> list[int]:
    """For each request, the place of its conversation's first.

    A request continues one whose messages it starts with. The system prompt may have changed meanwhile, as with a
    clock in it. Each is continued once, so equal openings stay apart, as they are in traffic.
    """
    rows = [message_prefixes(request) for request in requests]
    first = list(range(len(rows)))
    tips = defaultdict[bytes, dict[int, str]](dict)  # by their messages: requests that nothing continues yet
    seen: dict[bytes, int] = {}
    for place in sorted(first, key=lambda place: len(rows[place][1])):
        system, prefixes = rows[place]
        for length in range(len(prefixes) - 1, 0, -1):
            prefix = prefixes[length - 1]
            if waiting := tips.get(prefix):
                nearby = (tip for tip, _ in zip(waiting, range(256), strict=False))
                parent = next((tip for tip in nearby if waiting[tip] == system), next(iter(waiting)))
                del waiting[parent]
            elif length >= SURE_FROM and prefix in seen:
                parent = seen[prefix]
            else:
                continue
            first[place] = first[parent]
            break
        if prefixes:
            tips[prefixes[-1]][place] = system
            seen[prefixes[-1]] = place
    return first


def message_prefixes(request: Request) -> tuple[str, list[bytes]]:
    """A hash of the instructions, and one of the messages up to each."""
    system = hashlib.blake2b(digest_size=12)
    running = hashlib.blake2b(digest_size=12)
    prefixes = []
    for message in request.chat(None):
        written = f"{message.role}\0{message.text}\0".encode(errors="replace")
        if message.is_instruction:
            system.update(written)
        else:
            running.update(written)
            prefixes.append(running.digest())
    return system.hexdigest(), prefixes
