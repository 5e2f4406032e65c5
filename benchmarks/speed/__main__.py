"""Times smallfirst and its peers in turn, on the same real inputs and cores. Run it on an idle machine."""

import transformers

from benchmarks.common import arguments, hardware, markdown, parser
from benchmarks.speed.cascades import cascades, decision
from benchmarks.speed.engines import choices, classifier, embeddings, memory, shots, t5, whisper
from benchmarks.speed.limits import encoder, phases
from benchmarks.speed.turns import HEADER

PARTS = {
    part.__name__: part
    for part in (t5, choices, classifier, embeddings, memory, shots, whisper, cascades, decision, encoder, phases)
}


def main():
    options = parser(__doc__)
    options.add_argument("parts", nargs="*", help=f"some of: {', '.join(PARTS)}")
    options.add_argument("--repeats", type=int, default=3)
    options.add_argument("--generate", action="store_true", help="time transformers' own decoding too, which is slow")
    given = arguments(options)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(hardware())
    for name in given.parts or PARTS:
        found = list(PARTS[name](given))  # rows of the table, and sentences
        rows = [one for one in found if isinstance(one, list)]
        print(
            "",
            *([markdown(HEADER, rows)] if rows else []),
            *(one for one in found if one not in rows),
            sep="\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
