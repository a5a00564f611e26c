"""`python -m bench [NAME...]` runs the named benchmarks, or all of them."""

import sys
from functools import partial

from bench import (
    WORK,
    cache,
    embeddings,
    endurance,
    explain,
    files,
    flights,
    gpu,
    images,
    kernels,
    many,
    optimize,
    pipelines,
    processes,
    protocols,
    rerank,
    rollout,
    serving,
    spark,
    spark_flights,
    split,
    startup,
    tabular,
    text,
)
from bench.workloads import WORKLOADS

BENCHMARKS = {
    **{name: partial(serving.run, name) for name in WORKLOADS},
    "flights": flights.run,
    "files": files.run,
    "sources": files.run_sources,
    "spark": spark.run,
    "spark-flights": spark_flights.run,
    "split": split.run,
    "text": text.run,
    "sentences": embeddings.run_served,
    "fastembed": embeddings.run_fastembed,
    "rerank": rerank.run,
    "rerank-served": rerank.run_served,
    "processes": processes.run,
    "boosters": tabular.run_boosters,
    "kernels": kernels.run,
    "pipelines": pipelines.run,
    "explain": explain.run,
    "loading": tabular.run_loading,
    "penguins": tabular.run_penguins,
    "optimize": optimize.run,
    "images": images.run,
    "images-memory": images.run_memory,
    "images-served": images.run_served,
    "gpu": gpu.run,
    "startup": startup.run,
    "protocols": protocols.run,
    "grpc": protocols.run_grpc,
    "overload": protocols.run_overload,
    "remote": protocols.run_remote,
    "many": many.run,
    "shadow": rollout.run,
    "endurance": endurance.run,
    "cache": cache.run,
    "cache-minilm": cache.run_minilm,
    "cache-size": cache.run_size,
}

names = sys.argv[1:] or list(BENCHMARKS)
if unknown := set(names) - BENCHMARKS.keys():
    sys.exit(f"unknown benchmark {', '.join(unknown)}: choose from {', '.join(BENCHMARKS)}")
WORK.mkdir(exist_ok=True)
for name in names:
    BENCHMARKS[name]()
