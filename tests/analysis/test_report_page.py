"""The HTML report in Chromium and in Firefox."""

import json
import math
import random
import threading

import pytest
from msgspec.structs import replace

from tests.support.analysis_builders import (
    ExperimentBuilder,
    run_analyze,
    write_ray_trial,
    write_repeats,
)
from tests.support.browsers import ChromiumPage, launch_chromium, launch_firefox
from tunecli.analysis.curves import compute_band, read_group_curves
from tunecli.analysis.loader import read_experiments
from tunecli.analysis.query_execution import build_query, rank_trials
from tunecli.analysis.report_server import ReportServer
from tunecli.model import events

pytestmark = pytest.mark.slow

MARKUP = '</script><img src="x.png"><a href="x">{{data}}'


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser_page(request, tmp_path_factory):
    if request.param == "chromium":
        launcher = launch_chromium()
    else:
        launcher = launch_firefox(tmp_path_factory.mktemp("profile"))
    with launcher as page:
        yield page


@pytest.fixture
def page(browser_page):
    yield browser_page
    # The page's Content-Security-Policy makes Chromium log any attempt to load a resource.
    assert browser_page.errors == []


@pytest.fixture(scope="module")
def sweep_report(tmp_path_factory):
    """The report of 40 trials, of which trial `n` has lr 1.7e-06 * (n + 1) and the nth score."""
    with ExperimentBuilder(tmp_path_factory.mktemp("sweep") / "sweep") as builder:
        for number in range(40):
            results = [
                {
                    "score": (427 - number) / 450 * step / 4,
                    "eval": {"loss": 10.0 ** (number % 3 - step)},
                    "timesteps_total": 100 * step,
                    "time_total_s": step / 2,
                }
                for step in range(1, 5)
            ]
            config = {"lr": 1.7e-06 * (number + 1), "optimizer": ["adam", "sgd"][number % 2]}
            directory = builder.add_trial(config, results, checkpoints=[2, 4])
            (directory / "output.log").write_text(f"\x1b[32mlog of trial {number}\x1b[0m\n")
    return write_report(builder.path)


def write_report(experiment_directory, *options, name="report.html"):
    path = experiment_directory.parent / name
    run_analyze(experiment_directory, "--html", path, *options)
    return path


def get_column(page, header):
    return page.get_texts(f"#trials td[data-header={json.dumps(header)}]")


def get_curve(page, trial_id):
    traces = page.get_traces("#learning-curves")
    return next(trace for trace in traces if trace["name"].startswith(trial_id))


def test_report_shows_user_text_as_text(page, tmp_path):
    with ExperimentBuilder(tmp_path / "study", repeats=4, name=MARKUP) as builder:
        for number in range(8):
            config = {MARKUP: [MARKUP, "plain"][number % 2]}
            results = [0, {"score": math.inf if number == 1 else number, MARKUP: 1, "__proto__": 2}]
            directory = builder.add_trial(config, results, error=MARKUP if number == 7 else None)
            (directory / "output.log").write_text(MARKUP)
    page.open(write_report(builder.path, "--filter", "id!='</script>'").as_uri())
    assert page.evaluate("document.title") == MARKUP
    assert MARKUP in page.get_text("#failures pre")
    assert "plain (1 missing)" in page.get_texts("#learning-curves .legend > *")
    assert MARKUP in page.get_text("#summary")
    assert MARKUP in page.get_texts("#learning-curves .legend > *")
    assert page.get_texts("#distribution .annotation-text").count(MARKUP) == 2
    page.set_control("metric", MARKUP)
    assert page.get_text("#learning-curves .ytitle").startswith(MARKUP[:30])
    page.click("#failures [data-trial]")
    assert {MARKUP, "__proto__"} <= set(page.get_texts("#trial h3"))
    assert MARKUP in page.get_texts("#trial pre")
    assert page.get_texts("img, main a, dialog a") == []


def test_report_draws_any_metric_against_any_axis(page, sweep_report):
    page.open(sweep_report.as_uri())
    page.set_control("metric", "eval/loss")
    assert get_curve(page, "00000")["y"] == [0.1, 0.01, 0.001, 0.0001]
    assert get_column(page, "eval/loss")[:2] == ["0.0001", "0.001"]
    for key, expected_x in [
        ("timesteps_total", [100, 200, 300, 400]),
        ("time_total_s", [0.5, 1, 1.5, 2]),
    ]:
        page.set_control("axisKey", key)
        assert get_curve(page, "00000")["x"] == expected_x
    page.click("[name=isLogY]")
    assert page.map_elements("#learning-curves .chart", "element.layout.yaxis.type") == ["log"]
    page.set_control("smoothing", 2)
    assert get_curve(page, "00000")["y"][:3] == pytest.approx([0.1, 0.055, 0.0055])


def test_report_links_filter_table_and_charts(page, sweep_report):
    page.open(sweep_report.as_uri())
    page.click("[name=filter]")
    page.type_text("sgd lr < 1e-5")
    page.wait_for_charts()
    assert get_column(page, "id") == ["00001", "00003"]
    assert len(page.get_traces("#learning-curves")) == 2
    assert page.get_traces("[data-key='parameter lr']")[0]["customdata"] == ["00001", "00003"]

    page.set_control("filter", "")
    box = page.get_box("[data-key='parameter lr'] .nsewdrag")
    corners = [(0.02, 0.02), (0.2, 0.5), (0.3, 0.98)]
    page.drag_mouse(
        [(box["x"] + x * box["width"], box["y"] + y * box["height"]) for x, y in corners]
    )
    page.wait_for("!document.getElementById('clear-selection').hidden")
    page.wait_for_charts()
    selected_ids = get_column(page, "id")
    assert selected_ids[0] == "00000" and 5 < len(selected_ids) < 15
    assert len(page.get_traces("#learning-curves")) == len(selected_ids)
    page.click("#clear-selection")
    assert "40 of 40" in page.get_text("#match-count")
    assert "selectedpoints" not in page.get_traces("[data-key='parameter lr']")[0]

    page.click("[data-key='parameter lr'] .point")
    page.wait_for("document.querySelector('dialog[open]')")
    assert page.get_text("#trial h2") == "Trial 00000"


def test_report_row_opens_trial(page, sweep_report):
    page.open(sweep_report.as_uri())
    page.click("#trials tr[data-trial='00002'] td:last-child")
    assert page.get_texts("#trial .settings span") == [f"lr = {1.7e-06 * 3}", "optimizer = adam"]
    assert page.get_traces("#trial [data-key='metric eval/loss']")[0]["y"] == [10, 1, 0.1, 0.01]
    assert page.get_texts("#trial [data-key=checkpoints] td:first-child") == [
        "checkpoint_000002",
        "checkpoint_000004 (best)",
    ]
    assert page.get_texts("#trial pre") == ["log of trial 2"]
    page.click("#trial form button")
    page.wait_for("!document.querySelector('dialog[open]')")


def test_report_leads_each_failed_trial_to_its_traceback(page, tmp_path):
    with ExperimentBuilder(tmp_path / "run") as builder:
        builder.add_trial({"n": -1}, [1])
        for number in range(110):
            reason = "KeyError: 'x'" if number < 3 else f"ValueError: {number}"
            traceback = f'File "train.py", line {max(number, 1)}, in bug_{number}\n{reason}'
            index = builder.start_trial({"n": number})
            builder.record_event(events.Failed(index, 0.0, reason, traceback, final=True))
    page.open(write_report(builder.path).as_uri())
    assert page.get_texts("#failures summary")[:2] == ["KeyError: 'x' (2 trials)", "KeyError: 'x'"]
    page.click("#failures [data-trial='00002']")
    assert "bug_1\n" in page.get_text("#trial [data-key=error]")
    page.click("#trial form button")
    page.click("#failures [data-key=more] button")
    tracebacks = page.get_texts("#failures pre")
    assert len(tracebacks) == 109
    assert "bug_2\n" in tracebacks[1] and "bug_109\n" in tracebacks[-1]


def test_report_ranks_leaves_of_nested_choice(page, tmp_path):
    generator = random.Random(0)
    with ExperimentBuilder(tmp_path / "run") as builder:
        for _ in range(50):
            optimizer = {"solver": "adam", "lr": 10 ** generator.uniform(-5, 0)}
            if generator.random() < 0.5:
                optimizer.update(solver="sgd", momentum=generator.random())
            config = {"width": generator.randrange(100), "optimizer": optimizer}
            builder.add_trial(config, [-abs(math.log10(optimizer["lr"]) + 2)])
    page.open(write_report(builder.path).as_uri())
    labels = page.get_texts("[data-key=importance] .annotation-text")
    percentages = {label.split("% ")[1]: int(label.split("% ")[0]) for label in labels}
    assert set(percentages) == {"optimizer/lr", "optimizer/solver", "optimizer/momentum", "width"}
    assert percentages["optimizer/lr"] > 80


def test_report_header_shows_command_line_filter(page, sweep_report):
    options = ["--filter", "id>=26"]
    page.open(write_report(sweep_report.parent / "sweep", *options, name="filtered.html").as_uri())
    assert "id>=26" in page.get_text("header") and "14 of 40" in page.get_text("header")


def test_report_curve_keeps_one_iteration_peak(page, tmp_path):
    results = [{"score": 0.5, "other": 1} for _ in range(3000)]
    results[500]["score"] = 0.75
    results[1501]["score"] = 0.99
    results[2002]["other"] = -5
    write_ray_trial(tmp_path / "run" / "trial", results)
    options = ["--metric", "score", "--mode", "max", "--scope", "best", "--at", "1000"]
    page.open(write_report(tmp_path / "run", *options).as_uri())
    (curve,) = page.get_traces("#learning-curves")
    points = dict(zip(curve["x"], curve["y"], strict=True))
    assert len(points) < 1100
    assert get_column(page, "score") == ["0.75"]
    assert points[501] == 0.75 and points[1502] == 0.99
    page.set_control("metric", "other")
    assert min(page.get_traces("#learning-curves")[0]["y"]) == -5


def test_report_filter_accepts_displayed_value_and_explains_errors(page, sweep_report):
    page.open(sweep_report.as_uri())
    for text, expected_ids in [
        ("score>=0.94889", ["00000"]),  # The value is 0.948888...
        ("score == 0.94889", ["00000"]),
        ("score>0.94444", ["00000", "00001"]),  # Trial 00002 has 0.944444...
        ("id=3", ["00003"]),
        ("loss>0.005 and optimizer!='sgd' id<10", ["00002", "00008"]),
    ]:
        page.set_control("filter", text)
        assert get_column(page, "id") == expected_ids
        assert page.get_text("#filter-error") == ""
    for text, expected_message in [("scroe>0.9", '"scroe"'), ("lr<x", '"x"'), ("lr=>1", "=>")]:
        page.set_control("filter", text)
        assert expected_message in page.get_text("#filter-error")
        assert len(get_column(page, "id")) == 20


def test_report_draws_lineage_of_pbt_winner(page, tmp_path):
    with ExperimentBuilder(tmp_path / "run") as builder:
        source, target = builder.start_trial({"lr": 1}), builder.start_trial({"lr": 2})
        for score in (10, 20, 30, 31):
            builder.report_result(source, score, checkpoint=score == 30)
        for score in (1, 2):
            builder.report_result(target, score)
        builder.exploit_checkpoint(target, source, "checkpoint_000003", {"lr": 3})
        for score in (40, 50):
            builder.report_result(target, score)
        builder.finish_trial(source)
        builder.finish_trial(target)
    page.open(write_report(builder.path, "--filter", "id==1").as_uri())
    lineage = get_curve(page, "00001 (lineage)")
    assert lineage["x"] == [1, 2, 3, 4, 5] and lineage["y"] == [10, 20, 30, 40, 50]
    assert get_curve(page, "00001 (own results)")["y"] == [1, 2, 40, 50]


def test_report_is_legible_at_390_pixels(page, sweep_report):
    page.open(sweep_report.as_uri(), width=390)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert get_column(page, "lr")[0] == "1.7e-06"
    boxes = page.map_elements(
        "td, .chart text",
        "{text: element.textContent, box: element.getBoundingClientRect(),"
        " parent: element.closest('.table-scroller, .chart').getBoundingClientRect()}",
    )
    clipped_texts = [
        item["text"]
        for item in boxes
        if item["text"]
        and not item["parent"]["left"] - 1
        <= item["box"]["left"]
        <= item["box"]["right"]
        <= item["parent"]["right"] + 1
    ]
    assert len(boxes) > 100 and clipped_texts == []
    plot = page.get_box("#learning-curves .nsewdrag")
    (legend,) = page.map_elements("#learning-curves .legend", "element.getBoundingClientRect()")
    assert plot["width"] > 230 and plot["height"] > 200 and legend["top"] >= plot["bottom"]


def test_report_scrolls_on_swipe_and_follows_dark_mode(page, sweep_report):
    if not isinstance(page, ChromiumPage):
        pytest.skip("Firefox's WebDriver BiDi emulates neither a swipe nor a colour scheme")
    page.open(sweep_report.as_uri(), width=390)
    session = page.playwright_page.context.new_cdp_session(page.playwright_page)
    for selector in ("#learning-curves", "[data-key='parameter lr']"):
        box = page.get_box(f"{selector} .nsewdrag")
        initial_offset = page.evaluate("scrollY")
        for step, event_type in enumerate(["touchStart", *["touchMove"] * 8, "touchEnd"]):
            points = [{"x": 200, "y": box["bottom"] - 20 - 20 * step}]
            if event_type == "touchEnd":
                points = []
            session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
        page.wait_for(f"scrollY > {initial_offset} + 100")

    page.playwright_page.emulate_media(color_scheme="dark")
    page.wait_for(
        "document.querySelector('.chart').layout.paper_bgcolor !== '#ffffff'"
        " && getComputedStyle(document.body).backgroundColor === 'rgb(17, 21, 27)'"
    )
    page.playwright_page.emulate_media(color_scheme="light")


def test_report_band_matches_python_implementation(page, tmp_path):
    generator = random.Random(0)
    with ExperimentBuilder(tmp_path / "run", repeats=4) as builder:
        for length in (9, 12, 12, 6):
            builder.add_trial({"arm": "a"}, [generator.random() for _ in range(length)])
    experiments = read_experiments([str(builder.path)])
    query = replace(build_query(experiments), smoothing=3)
    (group,) = rank_trials(experiments, query).groups
    band = compute_band(read_group_curves(group, "score", query), 100)
    page.open(write_report(builder.path, "--smooth", 3).as_uri())
    interval, mean = page.get_traces("#learning-curves")
    assert mean["y"] == pytest.approx(band.y)
    assert interval["y"] == pytest.approx(band.high + band.low[::-1])
    page.click("[name=showsMeans]")
    page.set_control("filter", "iterations=12")
    assert [len(trace["y"]) for trace in page.get_traces("#learning-curves")] == [12, 12]


def test_report_shows_tasks_and_their_statistics(page, tmp_path):
    scores = {
        ("easy", "a"): [900, 910, 920],
        ("easy", "b"): [990, 995, 1000],
        ("easy", "c"): [0, 10, 20],
        ("hard", "a"): [8, 9, 10],
        ("hard", "b"): [0, 1, 2],
        ("hard", "c"): [3, 4, 5],
    }
    page.open(write_report(write_repeats(tmp_path / "run", scores)).as_uri())
    assert "normalised score of a" in page.get_text("#summary")
    assert page.get_texts("#tasks [data-key=best] td") == [
        *["env=easy", "9", "b", "995"],
        *["env=hard", "9", "a", "9"],
    ]
    assert page.get_texts("#tasks [data-key=configs] td:first-child") == ["a", "b", "c"]
    assert page.get_texts("#tasks [data-key=improvements] td:nth-child(3)") == ["0.5", "1"]
    assert len(page.get_traces("#tasks")) == 6
    assert page.get_texts("#learning-curves .legend > *") == ["a", "b", "c"] * 2
    assert max(page.get_traces("[data-key='parameter algo']")[0]["y"]) == 1
    page.set_control("task", "env=hard")
    assert page.get_texts("#learning-curves h3") == ["env=hard"]
    assert max(page.get_traces("[data-key='parameter algo']")[0]["y"]) == 10


def test_report_shows_pareto_front_and_missing_values(page, tmp_path):
    with ExperimentBuilder(tmp_path / "front", [("acc", "max"), ("cost", "min")]) as builder:
        for number, (acc, cost) in enumerate([(9, 9), (5, 1), (4, 2)]):
            builder.add_trial({"n": number}, [{"acc": acc, "cost": cost}])
    page.open(write_report(builder.path).as_uri())
    assert page.get_texts("#pareto-front td:first-child") == ["00000", "00001"]
    page.open(write_report(builder.path, "--at", "5", name="missing.html").as_uri())
    assert get_column(page, "acc") == ["", "", ""]


@pytest.fixture(scope="module")
def large_report(tmp_path_factory):
    generator = random.Random(0)
    with ExperimentBuilder(tmp_path_factory.mktemp("large") / "search") as builder:
        for _ in range(2000):
            config = {"idle": generator.random(), "lr": 10 ** generator.uniform(-4, 0)}
            metrics = {f"metric_{number}": generator.random() for number in range(19)}
            builder.add_trial(config, [{"score": 0, **metrics}, {"score": config["lr"], **metrics}])
    return write_report(builder.path)


def test_report_sorts_and_filters_2000_trials_with_20_metrics(page, large_report):
    page.open(large_report.as_uri())
    assert len(page.get_texts("[name=metric] option")) == 20
    assert page.get_traces("[data-key=importance]")[0]["x"][0] > 0.95
    page.click("#trials th:nth-child(4) button")
    rates = list(map(float, get_column(page, "lr")))
    assert rates == sorted(rates) and rates[0] < 2e-4
    page.set_control("filter", "lr > 0.5")
    assert 0.5 < min(map(float, get_column(page, "lr"))) < 0.6


def test_served_report_updates_and_keeps_view(page, tmp_path):
    def load_ranking():
        experiments = read_experiments([str(builder.path)])
        return rank_trials(experiments, build_query(experiments))

    with ExperimentBuilder(tmp_path / "run") as builder, ReportServer(load_ranking) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        page.open(server.url)
        assert "0 of 0" in page.get_text("#match-count")
        for number in range(30):
            builder.add_trial({"n": number}, [{"score": number, "loss": step} for step in range(9)])
        index = builder.start_trial({"n": 30})
        builder.report_result(index, {"score": 1, "loss": 5})
        builder.writer.flush()
        page.wait_for("document.querySelector('#match-count').textContent.includes('31 of 31')")

        page.set_control("metric", "loss")
        page.set_control("filter", "n>2")
        page.click("#trials th:nth-child(3) button")
        box = page.get_box("#learning-curves .nsewdrag")
        page.drag_mouse([(box["x"] + step * 100, box["y"] + step * 50) for step in (1, 2, 3)])
        page.wait_for("!document.querySelector('#learning-curves .chart').layout.xaxis.autorange")
        page.click("#trials .pager button:nth-child(2)")
        page.click("#trials tr[data-trial='00030']")
        view_expression = (
            "[document.querySelector('#trials').getBoundingClientRect().top,"
            " document.querySelector('#learning-curves .chart').layout.xaxis.range]"
        )
        view = page.evaluate(view_expression)

        builder.report_result(index, {"score": 2, "loss": 4})
        builder.add_trial({"n": 31}, [{"score": 0, "loss": 0}])
        page.wait_for("document.querySelector('#match-count').textContent.includes('29 of 32')")
        page.wait_for("document.querySelector('#trial').textContent.includes('last 4')")
        page.wait_for_charts()
        assert page.evaluate(view_expression) == view
        assert get_column(page, "n") == [str(number) for number in range(23, 32)]
        assert page.get_traces("#trial[open] [data-key='metric loss']")[0]["y"] == [5, 4]
        page.navigate("about:blank")
        server.shutdown()
