"""Share one cascade among the tasks of an async program.

python many_at_once.py calls.cascade models.toml "Where is my parcel?" "I was charged twice"
"""

import asyncio
import sys

import smallfirst as sf

cascade = sf.Cascade.load(sys.argv[1], config=sys.argv[2])


async def main() -> None:
    for answer in await asyncio.gather(*map(cascade.acall, sys.argv[3:])):
        print(f"{answer.model}: {answer.text}")


asyncio.run(main())
