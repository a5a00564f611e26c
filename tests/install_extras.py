"""`python -m tests.install_extras [PYTHON...]`: each extra works in an environment that has no other."""

import sys
import tempfile
import tomllib
from pathlib import Path

from tests.install import ROOT, run, wheel

START = f"""
import os
os.environ |= dict(DO_NOT_TRACK="1", HF_HUB_DISABLE_TELEMETRY="1", MLFLOW_DISABLE_TELEMETRY="true")
import numpy as np, pyarrow as pa, pyarrow.csv, rowcall
DIGITS, ROWS = "{ROOT}/examples/digits.onnx", "{ROOT}/examples/digits.csv"
x = np.random.default_rng(0).random((200, 3))
y = (x[:, 0] > 0.5).astype(int)
def answer(model, rows, output="label", **options):
    with rowcall.Engine(rowcall.load(model, **options)) as engine:
        return engine.predict(rows)[output]
def learned(model, output="label"):
    return (answer(model, x, output) == y).mean() > 0.9
def judged(data, job=rowcall.evaluate):
    return job(DIGITS, data, label="label")["accuracy"] > 0.9
"""
# Audio is only for speech models, which run in PyTorch.
SCRIPTS = {
    "torch,audio": """
import soundfile
soundfile.write("a.flac", np.zeros(8000), 8000)
assert len(answer("hf://openai/whisper-tiny", {"audio": [open("a.flac", "rb").read()]}, "text")) == 1""",
    "catboost": """
import catboost
catboost.CatBoostClassifier(20, verbose=0).fit(x, y).save_model("m.cbm")
assert learned("m.cbm")""",
    "delta": """
import deltalake
deltalake.write_deltalake("table", pa.csv.read_csv(ROWS))
assert judged("table")""",
    "excel": """
import csv, subprocess, sys
subprocess.run([sys.executable, "-m", "pip", "install", "--target", "writer", "xlsxwriter"], check=True)
sys.path.append("writer")
import xlsxwriter
with xlsxwriter.Workbook("book.xlsx", {"strings_to_numbers": True}) as book:
    sheet = book.add_worksheet()
    for number, row in enumerate(csv.reader(open(ROWS))):
        sheet.write_row(number, 0, row)
assert judged("book.xlsx")""",
    "images": """
from PIL import Image
Image.new("RGB", (9, 9), "red").save("red.png")
mean = dict(example=np.ones((2, 3, 4, 4), np.float32), image_size=4, image_mean=0)
rows = {"image": [open("red.png", "rb").read()]}
assert answer(lambda x: x.mean((2, 3)), rows, "output", **mean).tolist() == [[1, 0, 0]]""",
    "lightgbm": """
import lightgbm
lightgbm.train({"objective": "binary", "verbose": -1}, lightgbm.Dataset(x, y), 20).save_model("m.txt")
assert learned("m.txt")""",
    "mlflow": """
import mlflow.pyfunc
class Above(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input):
        return (model_input[:, 0] > 0.5).astype(int)
from mlflow.types import Schema, TensorSpec
signature = mlflow.models.ModelSignature(*(Schema([TensorSpec(a.dtype, (-1, *a.shape[1:]))]) for a in (x, y)))
mlflow.pyfunc.save_model("m", python_model=Above(), signature=signature, pip_requirements=[])
assert learned("m", "prediction")""",
    "openvino": """
report = rowcall.optimize(DIGITS, ROWS, label="label")
(reason,) = [c.reason for c in report.candidates if "openvino" in c.candidate]
assert "pip install" not in reason, reason""",
    "sklearn": """
import joblib, sklearn.ensemble
joblib.dump(sklearn.ensemble.RandomForestClassifier(9).fit(x, y), "m.joblib")
assert learned("m.joblib")""",
    "spark": """
import sys
from pyspark.sql import SparkSession
os.environ |= dict(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
spark = SparkSession.builder.master("local[1]").getOrCreate()
assert judged(spark.read.csv(ROWS, header=True, inferSchema=True), rowcall.spark.evaluate)""",
    "text": """
assert answer("hf://Xenova/all-MiniLM-L6-v2", ["a text"], "embedding").shape == (1, 384)""",
    "torch": """
pair = {"query": ["a cat"] * 2, "document": ["cats purr", "tax law"]}
assert answer("hf://cross-encoder/ms-marco-MiniLM-L6-v2", pair, "score", optimize="exact").argmax() == 0""",
    "traces": """
from rowcall.server.traces import Traces
Traces("http/protobuf")""",
    "xgboost": """
import xgboost
xgboost.train({"objective": "binary:logistic"}, xgboost.DMatrix(x, y), 20).save_model("m.ubj")
assert learned("m.ubj")""",
}
SCRIPTS["xgboost-cpu"] = SCRIPTS["xgboost"]

if __name__ == "__main__":
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {name.rpartition(",")[2] for name in SCRIPTS} == declared.keys() - {"dev"}
    for base in sys.argv[1:] or [sys.executable]:
        for extra, script in SCRIPTS.items():
            with tempfile.TemporaryDirectory() as name:
                run(folder := Path(name), base, "-m", "venv", "env")
                python, pins = folder / "env/bin/python", ["torch==2.13.0"] * ("torch" in extra)
                run(
                    folder,
                    python,
                    "-m",
                    "pip",
                    "install",
                    "--no-compile",
                    *pins,
                    f"{wheel(folder, python)}[{extra}]",
                )
                run(folder, python, "-c", START + script)
                print(f"[{extra}] works alone on {run(folder, python, '--version').strip()}", flush=True)
