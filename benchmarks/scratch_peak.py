"""The peak head against an equally tuned plain one, from scratch, on two sets whose evidence is small.

    python benchmarks/scratch_peak.py DATA WORK

Both are `"compact"` with `strong` for 15 epochs at 64 pixels, with 3 trials and 3 seeds, on each set's own test split.
"""

import sys
from pathlib import Path

import pandas as pd
from shared_sets import METRICS

from outheads import compare

data, work = map(Path, sys.argv[1:])
design = {"arch": "compact", "recipe": "strong", "heads": ["peak"], "size": 64, "epochs": 15, "trials": 3, "seeds": 3}
tables = []
for name in "tiles", "solar":
    study = compare(data / name / "labels.csv", metric=METRICS[name], out=work / f"peak-{name}", n_jobs=1, **design)
    table = study.table.assign(set=name, metric=study.metric, value=study.table[study.metric])
    tables.append(table[["set", "metric", "head", "setting", "value", "sd", "difference", "low", "high"]])
pd.concat(tables).round(4).to_csv(Path(__file__).with_name("results") / "scratch_peak.csv", index=False)
