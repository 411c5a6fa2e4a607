"""Who wasted the most CPU time in each month: python3 waste.py DIR [--unverified]"""

import sys

import pandas

columns = ["month", "user_name", "allocated_cpu_s", "wasted_cpu_s", "unverified"]
jobs = pandas.read_parquet(f"{sys.argv[1]}/jobs", columns=columns).assign(jobs=1)
totals = pandas.read_parquet(f"{sys.argv[1]}/months", columns=[*columns, "jobs", "carried_from_unix_s"])
totals["jobs"] *= totals.pop("carried_from_unix_s").isna()  # an earlier month has counted the others
rows = pandas.concat([jobs, totals]).astype({"month": str})

unverified = rows.unverified & ("--unverified" not in sys.argv)
unknown = rows.wasted_cpu_s.isna() & ~unverified
hours = rows[~unverified & ~unknown].groupby(["month", "user_name"])[["allocated_cpu_s", "wasted_cpu_s"]].sum() / 3600
hours.columns = ["allocated_h", "wasted_h"]
worst = hours.sort_values(["month", "wasted_h"], ascending=[True, False]).groupby("month").head(3)
print("No job is left to list." if worst.empty else worst.round(1).to_string())
if unverified.any():
    print("Jobs left out as unverified (--unverified adds them):", rows.jobs[unverified].sum())
if unknown.any():
    print("Jobs left out as incomplete or without a request:", rows.jobs[unknown].sum())
