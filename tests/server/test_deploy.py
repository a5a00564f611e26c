"""The files in deploy/, options from the environment, and shell completion. No container is run."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import joblib
import kubernetes_validate
import pytest
import typer
import yaml
from prometheus_client.parser import text_string_to_metric_families

from rowcall import cli
from tests.programs import need
from tests.serving import Client, command, get, post

ROOT = Path(__file__).parents[2]
DOCUMENTS = list(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))
# In a mount namespace of its own, each folder's file system is read-only. Then it is the Dockerfile's user.
READ_ONLY = """
for folder in $FOLDERS; do
    mount -o remount,bind,ro "$(findmnt -no TARGET -T "$folder" | tail -1)" || exit 1
done
exec unshare --map-user="$USER_ID" --map-group="$USER_ID" "$@"
"""


def test_the_manifest_fits_the_schemas_of_kubernetes():
    for document in DOCUMENTS:
        for version in ("1.30", "1.37"):
            kubernetes_validate.validate(document, version, strict=True)


@pytest.mark.slow
def test_the_containers_command_serves_as_a_user_who_can_write_nowhere(tmp_path, churn):
    steps = [line.split(" ", 1) for line in (ROOT / "deploy/Dockerfile").read_text().splitlines()]
    assert all((ROOT / path).exists() for verb, text in steps if verb == "COPY" for path in text.split()[:-1])
    image, (container,) = dict(steps), DOCUMENTS[0]["spec"]["template"]["spec"]["containers"]
    (tmp_path / "models").mkdir()
    shutil.copy(ROOT / "examples/digits.onnx", tmp_path / "models")
    joblib.dump(
        churn.model, named := tmp_path / "churn.joblib"
    )  # Numba compiles it, and cannot keep the result
    env = dict(pair.split("=") for pair in image["ENV"].split()) | {e["name"]: "k" for e in container["env"]}
    env |= {
        "ROWCALL_MODELS": f"{tmp_path}/models {named}",
        "ROWCALL_HOST": "127.0.0.1",
        "HOME": "/nonexistent",
    }
    env |= {"ROWCALL_PORT": "tcp://127.0.0.1:8000"}  # Kubernetes sets this for the service
    env |= {"FOLDERS": f"/ /tmp /var/tmp {tmp_path} {ROOT} {sys.prefix}", "USER_ID": image["USER"]}
    env |= {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "PYTHONPATH": str(ROOT / "src")}
    confined = [need("unshare"), "--map-root-user", "--mount", "sh", "-c", READ_ONLY, "sh"]
    if subprocess.run([*confined, "true"], env=env).returncode:
        pytest.skip("this needs user namespaces")
    assert subprocess.run([*confined, "mktemp"], env=env).returncode
    argv = [*confined, *json.loads(image["ENTRYPOINT"]), *container["args"], "--port", "0"]
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            with closing(Client(int(server.stdout.readline().rpartition(":")[2]))) as client:
                for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
                    assert client.ask(get(container[probe]["httpGet"]["path"])).status == 200
                assert client.ask(post(churn.records, path="/models/churn/predict")).status == 401
                reply = client.ask(
                    post(churn.records, "Authorization: Bearer k", path="/models/churn/predict")
                )
                assert reply.status == 200, reply.json
                assert [each["label"] for each in reply.json] == churn.labels
                assert Path(f"/proc/{server.pid}/maps").read_text().count("llvmlite")
        finally:
            server.terminate()
        assert [json.loads(line) for line in server.communicate()[1].splitlines()] == []
    assert server.returncode == 0


def test_every_option_comes_from_the_environment_and_a_flag_wins(monkeypatch):
    serve = typer.main.get_command(cli.app).commands["serve"]
    for option in [each for each in serve.params if each.param_type_name == "option"]:
        context = serve.make_context("serve", [])
        with monkeypatch.context() as patch:
            patch.setenv("ROWCALL_" + option.opts[0][2:].upper().replace("-", "_"), "a value")
            assert option.resolve_envvar_value(context) == "a value", option.name
    for name, text in {"PORT": "1", "WATCH": "false", "CORS": "a b"}.items():
        monkeypatch.setenv(f"ROWCALL_{name}", text)
    values = serve.make_context("serve", []).params
    assert (values["port"], values["watch"], list(values["cors"])) == (1, False, ["a", "b"])
    assert serve.make_context("serve", ["--port", "2"]).params["port"] == 2


def test_the_log_level_and_the_processs_metrics(tmp_path):
    shutil.copy(ROOT / "examples/digits.onnx", tmp_path)
    (tmp_path / "code.py").touch()  # a warning
    (tmp_path / "broken.onnx").write_text("no graph")  # an error
    env = os.environ | {"ROWCALL_LOG_LEVEL": "error", "ROWCALL_LOG_FORMAT": "json"}
    with command(tmp_path, env=env, stderr=subprocess.PIPE) as server, closing(Client(server.port)) as client:
        families = text_string_to_metric_families(client.ask(get("/metrics")).body.decode())
        figures = {sample.name: sample.value for family in families for sample in family.samples}
        resident = int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1])
        assert figures["process_resident_memory_bytes"] == pytest.approx(1024 * resident, rel=0.2)
        assert figures["process_cpu_seconds_total"] > 0 and figures["process_open_fds"] > 3
        server.terminate()
        assert [json.loads(line)["level"] for line in server.stderr] == ["error"]


def test_the_shell_completes_an_option():
    env = {"_ROWCALL_COMPLETE": "complete_bash", "COMP_WORDS": "rowcall serve --log-l", "COMP_CWORD": "2"}
    assert (
        subprocess.check_output([sys.executable, "-m", "rowcall"], env=os.environ | env) == b"--log-level\n"
    )
