"""Reproduces Who Needs Decoders in its own set-up. Run it again to resume. `speed` needs an idle machine."""

import logging

from benchmarks.common import arguments, parser, run_parts
from benchmarks.proxy_paper import claims
from benchmarks.proxy_paper import speech as transcriptions
from benchmarks.proxy_paper.kept import kept
from benchmarks.proxy_paper.translation import HOME, Translation


def translation(given):
    by_set = Translation(given).scores()
    return "\n\n".join([claims.imitation(by_set), claims.detection(by_set), claims.uses(by_set[HOME])])


def speech(given):
    return claims.transcription(kept(given.out / "speech.npz", transcriptions.scores, given))


def speed(given):
    return claims.speed(Translation(given).speed())


def main():
    parts = {part.__name__: part for part in (translation, speech, speed)}
    options = parser(__doc__)
    options.add_argument("parts", nargs="*", help=f"some of: {', '.join(parts)}")
    options.add_argument("--teachers", type=int, default=3)
    options.add_argument("--epochs", type=int, default=1)
    options.add_argument("--foreign", type=int, default=300, help="sentences of each other domain")
    options.add_argument("--turns", type=int, default=3)
    given = arguments(options, logging.INFO)
    given.out /= "proxy-paper"
    given.out.mkdir(parents=True, exist_ok=True)
    run_parts(parts, given)


if __name__ == "__main__":
    main()
