"""How many of the machine's cores this process may use."""

import os


def cores() -> int:
    """Within its affinity mask and its container's quota, unless `OMP_NUM_THREADS` names a number."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    import joblib

    return int(joblib.cpu_count())
