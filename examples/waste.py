"""Who wasted the most CPU time in each month: python3 waste.py DIR"""

import sys

import pandas

columns = ["month", "user_name", "allocated_cpu_s", "wasted_cpu_s", "unverified"]
jobs = pandas.read_parquet(f"{sys.argv[1]}/jobs", columns=columns)
jobs = jobs[jobs.wasted_cpu_s.notna() & ~jobs.unverified]
users = jobs.groupby(["month", "user_name"], observed=True)
hours = users[["allocated_cpu_s", "wasted_cpu_s"]].sum() / 3600
hours.columns = ["allocated_h", "wasted_h"]
worst = hours.sort_values(["month", "wasted_h"], ascending=[True, False]).groupby("month", observed=True).head(3)
print(worst.round(1).to_string())
