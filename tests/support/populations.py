"""Seeded traffic with more structure than `simulated` has."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from smallfirst.core.output_table import Outputs


def with_middle(lines):
    """A good model and a useless one between the small and the large."""
    random = np.random.default_rng(1)
    for line in lines:
        sure = random.beta(2, 0.3)
        middle = {"text": "m", "logprobs": [np.log(sure)], "quality": int(random.random() < sure), "cost": 0.1}
        useless = {"text": "u", "logprobs": [-random.random()], "quality": int(random.random() < 0.3), "cost": 0.3}
        line["outputs"] = {"small": line["outputs"]["small"], "middle": middle, "useless": useless, **line["outputs"]}
    return lines


def with_embeddings(replay, width, strength):
    """The first model gains embeddings that tell a little of its quality, and so give a rule much to overfit."""
    random = np.random.default_rng(2)
    vectors = random.normal(size=(len(replay), width)) + strength * replay.quality[0][:, None] / width**0.5
    table = replay.outputs[0].table
    column = pa.array(vectors.tolist(), table["decoder_embedding"].type)
    table = table.set_column(table.column_names.index("decoder_embedding"), "decoder_embedding", column)
    return replace(replay, outputs=[Outputs(table), *replay.outputs[1:]])
