import os
import sys

import pytest
from pyspark.sql import SparkSession

from tests.cluster import need_java, standalone


@pytest.fixture(scope="module")
def master(tmp_path_factory):
    need_java()
    with standalone(tmp_path_factory.mktemp("cluster"), cores=3) as url:
        yield url


@pytest.fixture(scope="module")
def spark(master):
    """Two executors that run one task of two cores each. A core of each worker is left for commands."""
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": False,
        "spark.ui.showConsoleProgress": False,
        "spark.log.level": "OFF",
        "spark.executor.cores": 2,
        "spark.executor.memory": "768m",
        "spark.task.cpus": 2,
        "spark.sql.shuffle.partitions": 4,
        "spark.scheduler.minRegisteredResourcesRatio": 1.0,
        "spark.cores.max": 4,
        "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": 0,
    }
    session = SparkSession.builder.master(master).config(map=settings).getOrCreate()
    yield session
    session.stop()


@pytest.fixture(scope="module")
def connect_url(spark):
    """A Spark Connect server, which shares the cluster and the driver's JVM."""
    service = getattr(spark._jvm.org.apache.spark.sql.connect.service, "SparkConnectService$")
    return f"sc://127.0.0.1:{getattr(service, 'MODULE$').localPort()}"


@pytest.fixture
def connect(connect_url, monkeypatch):
    """The current session for one test. The variable is how pyspark knows the kind of a process's session."""
    monkeypatch.setenv("SPARK_CONNECT_MODE_ENABLED", "1")
    session = SparkSession.builder.remote(connect_url).create()
    yield session
    session.stop()
