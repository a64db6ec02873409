"""`--junit-xml`: a test suite for each experiment, and a test case for each trial."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element, ElementTree, SubElement

from tunecli.display.summary import get_missed_criteria, get_missing_metric_error
from tunecli.model import file_names
from tunecli.model.serialization import escape_multiline_text
from tunecli.model.trial import Status, Trial
from tunecli.runner.run import RunResult
from tunecli.store.logs import read_last_lines

if TYPE_CHECKING:
    from tunecli.analysis.baseline import BaselineReport

_MAX_ERROR_LINES = 100


def write_junit(
    results: Sequence[RunResult],
    path: str,
    error_message: str | None = None,
    baseline_reports: Mapping[str, BaselineReport] | None = None,
) -> None:
    """Write the report of `results` to `path`, with an error case if there is `error_message`.

    `baseline_reports` has the comparisons with `--baseline`, by experiment directory.
    """
    root = Element("testsuites")
    for result in results:
        _add_experiment_suite(root, result, (baseline_reports or {}).get(result.path))
    if error_message is not None:
        _add_error_suite(root, error_message)
    os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)


def _add_experiment_suite(root: Element, result: RunResult, report: BaselineReport | None) -> None:
    state = result.state
    name = _escape_text(result.plan.name)
    suite = SubElement(root, "testsuite", name=name, time=f"{state.get_elapsed_s():.3f}")
    for trial in state.trials:
        _add_trial_case(suite, trial, result.path)
    metric_error = get_missing_metric_error(result)
    if metric_error and not state.trials_by_status[Status.ERROR]:
        case = SubElement(suite, "testcase", classname=name, name="metric", time="0")
        SubElement(case, "failure", message=_escape_text(metric_error))
    if result.plan.pass_criteria:
        case = SubElement(suite, "testcase", classname=name, name="pass_criteria", time="0")
        missed_criteria = get_missed_criteria(result)
        if missed_criteria:
            failure = SubElement(case, "failure", message=_escape_text(missed_criteria[0]))
            failure.text = _escape_text("\n".join(missed_criteria))
        elif not state.finished:
            SubElement(case, "skipped", message="the run did not finish")
    if report is not None:
        _add_baseline_cases(suite, report)
    suite.set("tests", str(len(suite)))
    suite.set("failures", str(len(suite.findall("*/failure"))))
    suite.set("skipped", str(len(suite.findall("*/skipped"))))
    suite.set("errors", "0")


def _add_baseline_cases(suite: Element, report: BaselineReport) -> None:
    classname = suite.attrib["name"]
    for item in report.changes:
        name = _escape_text(f"baseline: {item.label}: {item.metric}")
        case = SubElement(suite, "testcase", classname=classname, name=name, time="0")
        description = _escape_text(item.describe_change())
        if item.change.is_regression:
            SubElement(case, "failure", message=description).text = description
        elif item.change.difference is None:
            SubElement(case, "skipped", message=description)
        else:
            SubElement(case, "system-out").text = description
    if report.errors:
        case = SubElement(suite, "testcase", classname=classname, name="baseline", time="0")
        SubElement(case, "failure", message=_escape_text(" ".join(report.errors)))


def _add_trial_case(suite: Element, trial: Trial, experiment_directory: str) -> None:
    seconds = f"{trial.last_result.get('time_total_s', 0):.3f}"
    case = SubElement(
        suite, "testcase", classname=suite.attrib["name"], name=trial.directory_name, time=seconds
    )
    if trial.status is Status.ERROR:
        error_path = os.path.join(experiment_directory, trial.directory_name, file_names.ERROR)
        failure = SubElement(case, "failure", message=_escape_text(trial.reason))
        failure.text = _escape_text(read_last_lines(error_path, _MAX_ERROR_LINES))
    elif trial.status is not Status.TERMINATED:
        SubElement(case, "skipped", message=trial.status.value)


def _add_error_suite(root: Element, message: str) -> None:
    counts = {"tests": "1", "failures": "0", "skipped": "0", "errors": "1"}
    suite = SubElement(root, "testsuite", counts, name="tunecli", time="0")
    case = SubElement(suite, "testcase", classname="tunecli", name="run", time="0")
    text = _escape_text(message.strip())
    SubElement(case, "error", message=text.partition("\n")[0]).text = text


def _escape_text(text: str) -> str:
    """Escape or remove the characters that XML 1.0 does not allow, even as entities."""
    return escape_multiline_text(text.replace("\ufffe", "").replace("\uffff", ""))
