"""Getting a Spark session, and reading its failures."""

import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from py4j.protocol import Py4JError
from pyspark import SparkContext, TaskContext
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from rowcall import errors
from rowcall.data.batch import BATCH_BYTES
from rowcall.errors import InvalidInput, Option, RowcallError

_ON_THIS_MACHINE = re.compile(r"local(-cluster)?(\[.*\])?|spark://(127\.0\.0\.1|localhost):\d+")
_JAVA = "Spark needs Java 17 or later: install it (on Debian, apt-get install openjdk-17-jre-headless)"

# A task's error crosses the JVM as text, in the middle of a trace. These marks find it again.
BEGIN, END = "<rowcall>", "</rowcall>"
_MARKED = re.compile(rf"^(?:\w+\.)*(\w+): {BEGIN} (.*?) {END}", re.DOTALL | re.MULTILINE)


def current() -> SparkSession:
    _check_java()
    with readable():
        return SparkSession.builder.getOrCreate()


@contextmanager
def started(master: str) -> Iterator[SparkSession]:
    """A quiet session for one command."""
    _check_java()
    builder = SparkSession.builder.master(master).appName("rowcall").config("spark.log.level", "OFF")
    builder = builder.config("spark.ui.showConsoleProgress", sys.stderr.isatty())
    if _ON_THIS_MACHINE.fullmatch(master):
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        for key in ("spark.driver.host", "spark.driver.bindAddress"):
            builder = builder.config(key, os.environ["SPARK_LOCAL_IP"])
    with readable(f"cannot start Spark on {master}"):
        session = builder.getOrCreate()
    try:
        yield session
    finally:
        session.stop()


def context_of(session: SparkSession) -> SparkContext:
    if not hasattr(session, "_jsc"):
        raise InvalidInput("expected a classic Spark session, got Spark Connect, which has no broadcasts")
    return session.sparkContext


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
    except (Py4JError, PySparkException) as error:
        text = str(error)
        if found := _MARKED.search(text):
            raise getattr(errors, found[1], RowcallError)(*_from_json(found[2])) from None
        if "JAVA_GATEWAY_EXITED" in text:
            raise RowcallError(f"{doing}: Java exited at once. {_JAVA}") from None
        causes = re.findall(
            r"^(?:: |Caused by: )?(?:[\w$]+\.)*(\w*(?:Exception|Error): .+)", text, re.MULTILINE
        )
        raise RowcallError(f"{doing}: {causes[-1] if causes else text.splitlines()[0]}") from None


def _check_java() -> None:
    home = os.environ.get("JAVA_HOME")
    if not shutil.which(os.path.join(home, "bin", "java") if home else "java"):
        raise RowcallError(
            f"{_JAVA}. There is no java {f'under JAVA_HOME, {home}' if home else 'on the PATH'}"
        )
