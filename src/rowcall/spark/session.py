"""Getting a Spark session, and reading its failures."""

import json
import logging
import os
import re
import shutil
import sys
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from pyspark import TaskContext
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from rowcall import errors
from rowcall.data.batch import BATCH_BYTES
from rowcall.errors import Option, RowcallError

log = logging.getLogger("rowcall")

_CONNECT_RETRIES = 4  # about five seconds
_ON_THIS_MACHINE = re.compile(r"local(-cluster)?(\[.*\])?|spark://(127\.0\.0\.1|localhost):\d+")
_JAVA = "Spark needs Java 17 or later: install it (on Debian, apt-get install openjdk-17-jre-headless)"

# A task's error crosses the JVM as text, in the middle of a trace. These marks find it again.
BEGIN, END = "<rowcall>", "</rowcall>"
_MARKED = re.compile(rf"^(?:\w+\.)*(\w+): {BEGIN} (.*?) {END}", re.DOTALL | re.MULTILINE)


def current() -> SparkSession:
    with suppress(PySparkException):
        return SparkSession.active()
    if "SPARK_REMOTE" not in os.environ:
        _check_java()
    with readable():
        return SparkSession.builder.getOrCreate()


@contextmanager
def started(master: str) -> Iterator[SparkSession]:
    """A quiet session for one command."""
    warnings.filterwarnings("ignore", module="pyspark")
    with readable(f"cannot start Spark on {master.partition(';')[0]}"):  # a token may follow
        session = _connected(master) if master.startswith("sc://") else _classic(master)
    try:
        yield session
    finally:
        session.stop()


def _classic(master: str) -> SparkSession:
    _check_java()
    builder = SparkSession.builder.master(master).appName("rowcall").config("spark.log.level", "OFF")
    builder = builder.config("spark.ui.showConsoleProgress", sys.stderr.isatty())
    if _ON_THIS_MACHINE.fullmatch(master):
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        for key in ("spark.driver.host", "spark.driver.bindAddress"):
            builder = builder.config(key, os.environ["SPARK_LOCAL_IP"])
    return builder.getOrCreate()


def _connected(url: str) -> SparkSession:
    """Spark retries for ten minutes. That suits a job that is under way, but not a mistyped address."""
    from pyspark.sql.connect.client import SparkConnectClient
    from pyspark.sql.connect.conf import RuntimeConf

    if not hasattr(SparkConnectClient, "set_retry_policies"):
        # pyspark 3.5 already calls the server as it builds a session, so a client of our own goes first.
        with closing(SparkConnectClient(url, retry_policy={"max_retries": _CONNECT_RETRIES})) as client:
            RuntimeConf(client).get("spark.sql.session.timeZone")
        return SparkSession.builder.remote(url).getOrCreate()

    from pyspark.sql.connect.client.retries import DefaultPolicy

    session = SparkSession.builder.remote(url).getOrCreate()
    patient = session.client.get_retry_policies()
    session.client.set_retry_policies([DefaultPolicy(max_retries=_CONNECT_RETRIES)])
    try:
        log.debug("connected to Spark %s", session.version)
    except Exception:
        session.client.set_retry_policies([])  # pyspark calls the server again at exit
        raise
    session.client.set_retry_policies(patient)
    return session


def is_connect(session: SparkSession) -> bool:
    return "_jsc" not in vars(session)


def cores(session: SparkSession) -> int:
    """How many tasks the cluster runs at a time."""
    if not is_connect(session):
        return int(session.sparkContext.defaultParallelism)
    with readable():  # a range gets that many partitions
        return int(session.range(1 << 16).selectExpr("spark_partition_id()").distinct().count())


@contextmanager
def small_batches(session: SparkSession) -> Iterator[None]:
    """Batches that fit the CPU's cache cross from the JVM a quarter faster. A user's own setting stays."""
    key = "spark.sql.execution.arrow.maxBytesPerBatch"
    if session.conf.get(key, None) is not None:
        yield
        return
    session.conf.set(key, BATCH_BYTES)
    try:
        yield
    finally:
        session.conf.unset(key)


@contextmanager
def marked(*, marks: bool = True) -> Iterator[None]:
    """In a task: raise a rowcall error again between the marks, and without its long traceback."""
    try:
        yield
    except RowcallError as error:
        if TaskContext.get() is None:
            raise
        raise type(error)(f"{BEGIN} {_to_json(error)} {END}" if marks else str(error)) from None


def _to_json(error: RowcallError) -> str:
    """The error's parts, so that the driver can still spell its options as flags."""
    parts = [[p.name, p.value] if isinstance(p, Option) else p for p in RowcallError(error).parts]
    return json.dumps(parts, default=str).replace("<", r"\u003c")  # no text may look like a mark


def _from_json(text: str) -> list[str | Option]:
    try:
        return [part if isinstance(part, str) else Option(*part) for part in json.loads(text)]
    except (ValueError, TypeError):  # plain text, from an executor that lacks this version of rowcall
        return [text]


@contextmanager
def readable(doing: str = "the Spark job failed") -> Iterator[None]:
    """On the driver: a Spark failure as a short rowcall error, with Spark's own as its `__context__`."""
    try:
        yield
    except Exception as error:
        # By name, because a client of Spark Connect may lack py4j.
        if not isinstance(error, PySparkException) and not type(error).__module__.startswith("py4j."):
            raise
        text = str(error)
        if found := _MARKED.search(text):
            raise getattr(errors, found[1], RowcallError)(*_from_json(found[2])) from None
        if "JAVA_GATEWAY_EXITED" in text:
            raise RowcallError(f"{doing}: Java exited at once. {_JAVA}") from None
        causes = re.findall(r'^\s*details = "(.+)"', text, re.MULTILINE) or re.findall(  # gRPC's, or Java's
            r"^(?:: |Caused by: )?(?:[\w$]+\.)*(\w*(?:Exception|Error): .+)", text, re.MULTILINE
        )
        raise RowcallError(f"{doing}: {causes[-1] if causes else text.splitlines()[0]}") from None


def _check_java() -> None:
    home = os.environ.get("JAVA_HOME")
    if not shutil.which(os.path.join(home, "bin", "java") if home else "java"):
        raise RowcallError(
            f"{_JAVA}. There is no java {f'under JAVA_HOME, {home}' if home else 'on the PATH'}"
        )
