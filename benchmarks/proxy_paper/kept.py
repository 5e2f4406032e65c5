"""Resuming: a step's arrays are computed once."""

import numpy as np


def kept(path, compute, *arguments):
    if not path.exists():
        print(f"Computing {path.stem}", flush=True)
        partial = path.with_suffix(".partial.npz")
        np.savez(partial, **compute(*arguments))
        partial.rename(path)
    return dict(np.load(path))
