"""The report's file, data and server, without a browser."""

import http.client
import json
import random
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from tests.support.analysis_builders import ExperimentBuilder, run_analyze
from tests.support.processes import wait_until
from tunecli import ExperimentAnalysis
from tunecli.analysis.loader import read_experiments
from tunecli.analysis.query_execution import build_query, rank_trials
from tunecli.analysis.report_data import build_report_data
from tunecli.model.errors import TuneError


@pytest.fixture
def trial_directory(tmp_path):
    with ExperimentBuilder(tmp_path / "run") as builder:
        return builder.add_trial({}, [1])


def test_importance_is_empty_for_noise():
    from tunecli.analysis.importance import compute_importances

    generator = random.Random(0)
    a, b, noise = ([generator.random() for _ in range(100)] for _ in range(3))
    assert compute_importances({"a": a, "b": b}, noise) == {}


def test_report_does_not_overwrite_non_html_file(trial_directory):
    with pytest.raises(TuneError, match="will not replace"):
        run_analyze(trial_directory, "--html", trial_directory / "result.json")


def test_report_with_other_extension_points_to_figure(trial_directory, tmp_path):
    with pytest.raises(TuneError, match=r"\.pdf.*--figure"):
        run_analyze(trial_directory, "--html", tmp_path / "report.pdf")
    assert not (tmp_path / "report.pdf").exists()


def test_comparison_saves_report_with_its_filter(trial_directory, tmp_path):
    comparison = ExperimentAnalysis(trial_directory.parent).compare(filter="score > 5")
    comparison.save_report(tmp_path / "report.html")
    assert b'"filters":["score>5"],"unfilteredCount":1' in (tmp_path / "report.html").read_bytes()


def test_report_data_covers_released_experiment():
    experiments = read_experiments(
        [str(Path(__file__).parents[1] / "fixtures/format_1/results/spec")]
    )
    data = build_report_data(rank_trials(experiments, build_query(experiments)))
    assert len(data["trials"]) == 3
    assert all(trial["history"]["metrics"] for trial in data["trials"])


def test_report_omits_log_outside_trial_directory(trial_directory, tmp_path):
    (tmp_path / "private.txt").write_text("private")
    (trial_directory / "output.log").symlink_to(tmp_path / "private.txt")
    (trial_directory / "stderr").write_text("10%\r100%\n")
    experiments = read_experiments([str(trial_directory)])
    data = build_report_data(rank_trials(experiments, build_query(experiments)))
    assert data["trials"][0]["logs"] == [["stderr", "100%"]]


def test_serve_rejects_port_in_use(trial_directory):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(TuneError, match=f"port {port}"):
            run_analyze(trial_directory, "--serve", "--port", port)


@pytest.mark.slow
def test_serve_answers_only_report_requests_on_loopback(trial_directory, tmp_path):
    process = subprocess.Popen(
        [sys.executable, "-m", "tunecli", "analyze", trial_directory.parent, "--serve"],
        stderr=subprocess.PIPE,
        text=True,
    )

    def send_request(path, method="GET", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request(method, path, headers=headers)
        return connection.getresponse()

    try:
        port = urlsplit(next(line for line in process.stderr if "http" in line).split()[4]).port
        (listener,) = psutil.Process(process.pid).net_connections()
        assert listener.laddr == ("127.0.0.1", port)
        assert b"<title>run</title>" in send_request("/").read()
        response = send_request("/data.json", Host="localhost:9000")
        assert len(json.load(response)["trials"]) == 1
        etag = response.headers["ETag"]
        assert send_request("/data.json", **{"If-None-Match": etag}).status == 304
        for host in ("example.test", f"localhost.example.test:{port}", ""):
            assert send_request("/", Host=host).status == 403
        for path in ("/journal.jsonl", "/../run/experiment.json", "/main.js"):
            assert send_request(path).status == 404
        for method in ("POST", "PUT", "DELETE"):
            assert send_request("/", method).status == 501

        shutil.move(trial_directory.parent, tmp_path / "moved")
        wait_until(lambda: send_request("/data.json").status == 503)
        shutil.move(tmp_path / "moved", trial_directory.parent)
        assert send_request("/data.json").status == 200
    finally:
        process.send_signal(signal.SIGINT)
        _, error_output = process.communicate()
    assert (process.returncode, error_output) == (0, "")
