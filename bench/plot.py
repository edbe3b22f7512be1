"""Reads the JSON of bench/compare, and writes the latency workload's percentiles as SVG."""

import json
import sys

from matplotlib import rcParams
from matplotlib.figure import Figure

row = next(each for each in json.load(sys.stdin) if each["workload"] == "latency")
rcParams["svg.fonttype"] = "none"
figure = Figure(figsize=(7, 3.4), layout="constrained")
axes = figure.subplots()
for key, label in (("ringlane", "Ringlane"), ("kafka", "Kafka, not flushing"), ("kafka_flushing", "Kafka, flushing")):
    if row[key]:
        millis = [micros / 1000 for micros in row[key]["end_to_end_latency_us"].values()]
        axes.semilogy(["p50", "p90", "p99", "p99.9", "max"], millis, marker="o", label=label)
axes.set(title=f"End-to-end latency at {row['rate']:,} records/s", ylabel="ms")
axes.yaxis.set_major_formatter("{x:g}")
axes.grid(alpha=0.3)
axes.legend()
figure.savefig(sys.stdout, format="svg", metadata={"Date": None, "Creator": None})
