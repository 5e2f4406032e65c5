"""Automate all that a classifier can do at 98% accuracy, and leave the rest to people.

python classifier_then_person.py labelled.csv new.csv

Both files have a column `text`, and the first a column `label` too. costs.toml says what a person's answer costs.
"""

import sys
from pathlib import Path

import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

import smallfirst as sf

train, known = train_test_split(pd.read_csv(sys.argv[1]), test_size=0.5, random_state=0)
pipeline = make_pipeline(TfidfVectorizer(), LogisticRegression(C=10)).fit(train["text"], train["label"])

costs = Path(__file__).with_name("costs.toml")
recording = sf.record(known, [pipeline, "person"], "people", template="{text}", reference="label", config=costs)
done = sf.fit(recording, keep=0.98).batch(pd.read_csv(sys.argv[2]))
print(f"{(done['model'] == 'person').sum()} of {len(done)} rows are left for a person.")
