"""The time until the HTML report of 2,000 trials and 20 metrics is usable, in both browsers.

    python benchmarks/report.py [--trials 2000] [--results 100]

It needs the dev extra. The page is usable once the table is filled and the learning curves are
drawn. Each time is the median of three loads, and is also given relative to a report of one trial.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.analysis_builders import ExperimentBuilder, run_analyze
from tests.support.browsers import launch_chromium, launch_firefox

METRIC_COUNT = 20


def write_report(directory, trial_count, result_count):
    generator = random.Random(0)
    with ExperimentBuilder(directory) as builder:
        for _ in range(trial_count):
            config = {f"parameter_{number}": generator.random() for number in range(6)}
            results = [
                {
                    "score": config["parameter_0"] * step + generator.random(),
                    **{f"metric_{number}": generator.random() for number in range(1, METRIC_COUNT)},
                }
                for step in range(result_count)
            ]
            builder.add_trial(config, results)
    path = directory.with_suffix(".html")
    run_analyze(directory, "--html", path)
    return path


def time_page_load(page, path):
    """Return the median seconds until the page is usable, and until every chart is drawn."""
    usable_times = []
    complete_times = []
    for _ in range(3):
        page.navigate("about:blank")
        start_time = time.perf_counter()
        page.navigate(path.as_uri())
        page.wait_for("document.querySelector('#learning-curves .scatterlayer path')")
        usable_times.append(time.perf_counter() - start_time)
        page.wait_for_charts()
        complete_times.append(time.perf_counter() - start_time)
    return statistics.median(usable_times), statistics.median(complete_times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--results", type=int, default=100)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryDirectory() as profile:
        small_report = write_report(Path(directory, "small"), 1, arguments.results)
        report = write_report(Path(directory, "large"), arguments.trials, arguments.results)
        print(f"The report has {report.stat().st_size / 1e6:.1f} MB.")
        launchers = {"Chromium": launch_chromium(), "Firefox": launch_firefox(Path(profile))}
        for name, launcher in launchers.items():
            with launcher as page:
                baseline_time, _ = time_page_load(page, small_report)
                usable_time, complete_time = time_page_load(page, report)
            print(
                f"{name}: usable in {usable_time:.2f} s ({usable_time / baseline_time:.1f} times "
                f"one trial's report), complete in {complete_time:.2f} s"
            )


if __name__ == "__main__":
    main()
