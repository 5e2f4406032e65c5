"""Find out what a student would save on your logged calls, and write the report for whoever approves it.

python from_logs.py litellm.jsonl
"""

import sys

import smallfirst as sf

recording = sf.import_(sys.argv[1], "calls")
cascade = sf.fit(recording, keep=0.95, volume=500_000, report="report.html")
cascade.save("calls.cascade")
print(cascade)
