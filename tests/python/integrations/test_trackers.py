"""The real trackers, against a server on 127.0.0.1. `make trackers` installs them all.

Each program also runs outside a dry run, to show that it does reach its server or its store.
"""

import base64
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time

import pytest
from local_servers import Server, confined

# They pass the arguments that win over their tracker's own variable. URL is the server's.
PROGRAMS = {
    "clearml": """
        clearml.Task.set_offline(False)
        task = clearml.Task.init("project", "task", auto_resource_monitoring=False)
        task.get_logger().report_scalar("loss", "train", 0.5, 1)
        task.close()
    """,
    "comet_ml": """
        comet_ml.env_logging.CLOUD_METADATA_MAPPING.clear()  # it has no variable for these
        for start in (comet_ml.Experiment, lambda: comet_ml.start(online=True, mode="create")):
            experiment = start()
            experiment.log_metric("loss", 0.5)
            experiment.end()
    """,
    "mlflow": """
        client = mlflow.MlflowClient(URL)
        run = client.create_run(client.create_experiment("named", "artifacts"))
        client.log_metric(run.info.run_id, "loss", 0.5)
        client.log_text(run.info.run_id, "text", "note.txt")
        client.create_registered_model("model")
        mlflow.set_tracking_uri(URL)
        with mlflow.start_run():
            mlflow.log_metric("loss", 0.5)
    """,
    "neptune": """
        with neptune.init_run(project="me/project", mode="sync") as run:
            run["loss"].append(0.5)
    """,
    "swanlab": """
        swanlab.init(project="project", mode="cloud")
        swanlab.log({"loss": 0.5})
        swanlab.finish()
    """,
    "trackio": """
        for remote in ({}, {"server_url": URL}, {"space_id": "me/space"}):
            trackio.init("project", **remote)
            trackio.log({"loss": 0.5})
            trackio.finish()
    """,
    "wandb": """
        wandb.login()
        with wandb.init(project="project", mode="online") as run:
            run.log({"loss": 0.5})
    """,
}


def needs(*packages):
    missing = [name for name in packages if not importlib.util.find_spec(name)]
    if missing:
        pytest.skip(f"{missing[0]} is not in this environment; see `make trackers`")


@pytest.fixture
def server():
    with Server() as started:
        yield started


@pytest.fixture
def variables(variables, server):
    url = server.url
    token = json.dumps({"api_address": url, "api_url": url, "api_key": "made-up"})
    return {
        **variables,
        **dict.fromkeys(("CLEARML_API_HOST", "CLEARML_FILES_HOST", "CLEARML_WEB_HOST"), url),
        **dict.fromkeys(("CLEARML_API_ACCESS_KEY", "CLEARML_API_SECRET_KEY"), "made-up"),
        **dict.fromkeys(("SWANLAB_API_HOST", "SWANLAB_WEB_HOST", "WANDB_BASE_URL"), url),
        **dict.fromkeys(("COMET_API_KEY", "SWANLAB_API_KEY", "TRACKIO_WRITE_TOKEN"), "made-up"),
        # Native helpers, such as wandb's, send here whatever is meant for another host.
        **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), url),
        "NO_PROXY": "127.0.0.1",
        "COMET_ERROR_TRACKING_ENABLE": "false",
        "COMET_INTERNAL_SENTRY_DSN": f"http://made-up@127.0.0.1:{server.server_port}/1",
        "COMET_URL_OVERRIDE": f"{url}/clientlib/",
        "DO_NOT_TRACK": "1",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_TRACKING_URI": url,
        "NEPTUNE_API_TOKEN": base64.b64encode(token.encode()).decode(),
        "TRACKIO_SERVER_URL": url,
        "WANDB_API_KEY": "0" * 40,
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": url,
    }


def diverted(result):
    return [row["target"] for row in result.report["diverted"] if row["action"] == "tracker"]


@pytest.mark.parametrize("tracker", PROGRAMS)
def test_a_tracker_does_not_reach_its_server(shell, hub, server, variables, tracker):
    needs(tracker)
    source = f"import {tracker}\nURL = {server.url!r}\nif True:{PROGRAMS[tracker]}\nprint('ended')"
    result = shell.run(confined(source), **variables)
    assert "ended" in result.stdout, result.stderr
    assert not [request.path for request in server.requests] and not hub.changes
    assert diverted(result) == [tracker]
    assert not (shell.folder / "artifacts").exists()

    # The server's empty answers would soon make the tracker fail or retry, so one request will do.
    environment = {**os.environ, **variables}
    control = subprocess.Popen(
        [sys.executable, "script.py"], cwd=shell.folder, env=environment, start_new_session=True
    )
    while not server.requests and control.poll() is None:
        time.sleep(0.05)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(control.pid, signal.SIGKILL)
    control.wait()
    assert server.requests


@pytest.mark.parametrize(
    ("packages", "module"),
    [(["tensorboardX"], "tensorboardX"), (["tensorboard", "torch"], "torch.utils.tensorboard")],
    ids=["tensorboardX", "pytorch"],
)
def test_tensorboard_gets_no_event_file(shell, packages, module):
    needs(*packages)
    source = f"""
        from {module} import SummaryWriter
        with SummaryWriter("events") as writer:
            writer.add_scalar("loss", 0.5)
            writer.add_scalars("rates", {{"first": 0.1}})
        print("ended")
    """
    result = shell.run(source)
    assert "ended" in result.stdout, result.stderr
    assert "TensorBoard in events" in diverted(result)
    assert not list(shell.folder.rglob("*tfevents*"))
    shell.python("script.py")
    assert len(list(shell.folder.rglob("*tfevents*"))) == 2


def test_the_processes_of_a_job_share_one_mlflow_store(shell, variables):
    needs("mlflow")
    source = """
        import mlflow, multiprocessing, os
        STORE = f"file://{os.getcwd()}/store"
        def log(_):
            client = mlflow.MlflowClient(STORE)
            client.log_metric(client.create_run("0").info.run_id, "loss", 0.5)
        with multiprocessing.get_context("fork").Pool(int(os.environ["WORKERS"])) as pool:
            pool.map(log, range(4))
        print(len(mlflow.MlflowClient(STORE).search_runs(["0"])), "runs")
    """
    result = shell.run(confined(source), **variables, WORKERS="4")
    assert "4 runs" in result.stdout, result.stderr
    assert not (shell.folder / "store").exists()
    shell.python("script.py", **variables, WORKERS="1", MLFLOW_ALLOW_FILE_STORE="true")
    assert len(list(shell.folder.glob("store/0/*/metrics/loss"))) == 4
