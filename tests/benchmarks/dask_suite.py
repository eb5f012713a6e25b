"""The default fit of a logistic regression to one uncompressed Parquet file, on a `LocalCluster` of
two single-threaded workers with 1 GB each. The file, of 4 GB, is twice their combined limit. A pass
is the bytes that the workers read, over the size of the file; traffic is all that crossed the
loopback interface meanwhile. The floor is one pass that sums the columns. The operating system may
have the file cached. It is written to the temporary folder, which needs 4 GB free.
"""

import math
import tempfile
from dataclasses import replace
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import psutil
import pyarrow as pa
from distributed import Client, LocalCluster
from pyarrow import parquet

import pymc_laplace as pml
from tests.benchmarks import measure, simulate
from tests.benchmarks.report import Row, describe_fit, duration, growth, memory, within_memory
from tests.benchmarks.sampler import default_fit

PACKAGES = ("dask", "distributed", "pyarrow")
WORKERS, WORKER_LIMIT, COLUMNS = 2, 10**9, 50


def write(path, row_groups, rows):
    names = [f"x{i}" for i in range(COLUMNS)]
    schema = pa.schema([*((name, pa.float64()) for name in names), ("y", pa.int64())])
    with parquet.ParquetWriter(path, schema, compression="none", use_dictionary=False) as file:
        for seed in range(row_groups):
            X, y = simulate.dense(rows, COLUMNS, seed=seed + 1)
            file.write_table(pa.table([*X.T, y], schema=schema))
    return path


def read(path):
    return dd.read_parquet(path, split_row_groups=True)


def bytes_read():
    return psutil.Process().io_counters().read_chars


def watch(client, call):
    """Return a call's result, and its seconds, bytes read by the workers and bytes of traffic."""

    def counters():
        sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        return np.array([sum(client.run(bytes_read).values()), sent])

    before = counters()
    seconds, result = measure.timed(call)
    return result, np.array([seconds, *(counters() - before)])


def on_cluster(client, folder, options):
    rows = options.size(50_000, 5000)
    row_groups = options.size(math.ceil(2 * WORKERS * WORKER_LIMIT / (8 * COLUMNS * rows)), 4)
    path = write(folder / "large.parquet", row_groups, rows)
    size, workers = path.stat().st_size, client.run(lambda: psutil.Process().pid)
    # The workers import the package now, or reading its source would count as reading data.
    default_fit(pml.logistic_model(read(write(folder / "small.parquet", 8, 500)), "y"))

    _, (floor, *_) = watch(client, lambda: read(path).sum().compute())
    model, building = watch(client, lambda: pml.logistic_model(read(path), "y"))
    idata, fitting = watch(client, lambda: default_fit(model))
    name = f"{rows * row_groups:,} × {COLUMNS}, {memory(size)}"
    total = growth(name, building[0] + fitting[0], "one pass", floor)
    yield replace(total, note=describe_fit(idata))
    passes = (building[1] + fitting[1]) / size
    yield Row("passes over the file", f"{passes:.2f}", target="at most 4", met=passes <= 4)
    for step, (seconds, volume, traffic) in {"building": building, "fitting": fitting}.items():
        note = f"{volume / size:.1f} passes; traffic {memory(traffic)}"
        yield Row(step, duration(seconds), note=note)

    peak = max(client.run(measure.resident_bytes).values())
    row = within_memory("a worker's peak memory", peak, WORKER_LIMIT)
    restarted = client.run(lambda: psutil.Process().pid) != workers
    yield (
        replace(row, met=False, note="a worker restarted, so counts are low") if restarted else row
    )
    beta = idata["posterior"]["beta"].to_numpy().reshape(-1, COLUMNS + 1)
    truth = np.r_[0, simulate.coefficients(COLUMNS)[:, 0]]
    error = np.abs((beta.mean(axis=0) - truth) / beta.std(axis=0)).max()
    # The largest of 51 standard normal errors exceeds 4 once in 300 times.
    yield Row(
        "worst distance from the truth", f"{error:.1f} sd", target="under 4 sd", met=error < 4
    )


def parquet_file(options):
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(
            n_workers=WORKERS,
            threads_per_worker=1,
            memory_limit=WORKER_LIMIT,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            local_directory=folder,
        ) as cluster,
        Client(cluster) as client,
    ):
        yield from on_cluster(client, Path(folder), options)


def run(options):
    return options.each({"parquet": parquet_file})
