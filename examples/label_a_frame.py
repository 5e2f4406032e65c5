"""Label a table that has a column `text`, with as few calls to the model as it takes.

python label_a_frame.py tickets.csv openai:gpt-6-sol
"""

import sys

import pandas as pd

import smallfirst as sf

template = "Is this about billing, delivery or fraud? Answer with that one word.\n{text}"
labelled = sf.answer(pd.read_csv(sys.argv[1]), sys.argv[2], template=template, keep=0.95)
print(labelled.groupby(["model", "answer"]).size())
