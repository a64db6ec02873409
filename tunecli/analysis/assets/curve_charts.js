// The learning curves of the selected trials, and of one trial.

import { Chart, createAxis, formatLabel } from "report/chart.js";
import { splitByGroup, splitByTask } from "report/model.js";
import { computeBand, decodeCurve, getRange, smoothCurve } from "report/series.js";
import { SERIES_COLOR_COUNT, getSeriesColor, getTheme, narrowScreenQuery } from "report/theme.js";

const MAX_BACKGROUND_CURVES = 100;
const MAX_TASK_CHARTS = 12;
const MAX_LEGEND_LENGTH = 60;

/** Returns a Map from each trial that is drawn in colour to that colour. */
export function assignTrialColors({ report, view, trials }) {
  return new Map(
    splitByTask(trials).flatMap((task) => {
      const series =
        report.groups && view.showsMeans
          ? splitByGroup(report, task.trials)
          : task.trials.map((trial) => ({ trials: [trial] }));
      return series
        .slice(0, SERIES_COLOR_COUNT)
        .flatMap((item, index) => item.trials.map((trial) => [trial, getSeriesColor(index)]));
    }),
  );
}

/** Returns a card for each task, since tasks have different scales. */
export function buildCurveCards(context) {
  const tasks = splitByTask(context.trials);
  const cards = tasks.slice(0, MAX_TASK_CHARTS).map(({ task, trials }) => {
    const { note, legend, buildTraces } =
      context.report.groups && context.view.showsMeans
        ? describeGroupCurves(context, trials)
        : describeTrialCurves(context, trials);
    return {
      key: `curves ${task}`,
      size: tasks.length > 1 ? "" : "wide",
      title: task,
      note: note + (context.view.isLogY ? " A log scale omits values that are not positive." : ""),
      component: Chart,
      content: {
        height: narrowScreenQuery.matches || tasks.length > 1 ? 300 : 400,
        legend,
        buildFigure: () => ({
          traces: [...buildTraces(), ...buildHoveredTraces(context, trials)],
          layout: buildLayout(context, context.view.metric),
        }),
      },
    };
  });
  if (tasks.length > MAX_TASK_CHARTS) {
    const note = `${MAX_TASK_CHARTS} of ${tasks.length} tasks are drawn. Select a task to see another.`;
    cards.push({ key: "omitted", size: "wide", note });
  }
  return cards;
}

/** Returns the chart content of `metric` for `trial`, with its model's lineage if it has one. */
export function buildTrialChart(context, trial, metric) {
  const { view } = context;
  const color = getSeriesColor(0);
  const buildTraces = () => {
    const rawCurve = decodeCurve(trial.lineage ?? trial.history, metric, view.axisKey);
    const secondaryLine = { color: getTheme().secondary, width: 1 };
    return [
      trial.lineage &&
        createTrace(getCurve(trial.history, view, metric), "own results", {
          ...secondaryLine,
          dash: "dot",
        }),
      view.smoothing > 1 && createTrace(rawCurve, "not smoothed", secondaryLine),
      createTrace(smoothCurve(rawCurve, view.smoothing), trial.lineage ? "lineage" : trial.name, {
        color,
        width: 2,
      }),
    ].filter(Boolean);
  };
  return {
    height: 200,
    buildFigure: () => ({ traces: buildTraces(), layout: buildLayout(context, "") }),
  };
}

function getCurve(history, view, metric = view.metric) {
  return smoothCurve(decodeCurve(history, metric, view.axisKey), view.smoothing);
}

function createTrace({ x, y }, name, line, trialName) {
  const label = formatLabel(name, 60);
  return {
    x,
    y,
    line,
    name: label,
    mode: x.length > 1 ? "lines" : "markers",
    text: label,
    hoverinfo: "x+y+text",
    customdata: trialName && x.map(() => trialName),
  };
}

function describeTrialCurves({ report, view }, trials) {
  const otherTrials = trials.slice(SERIES_COLOR_COUNT);
  const stride = Math.ceil(otherTrials.length / MAX_BACKGROUND_CURVES);
  const backgroundTrials = otherTrials.filter((_, index) => index % stride === 0);
  const leadingTrials = trials.slice(0, SERIES_COLOR_COUNT);
  const showsSettings = leadingTrials.every((trial) => trial.legend.length <= MAX_LEGEND_LENGTH);
  const series = leadingTrials.map((trial, index) => {
    const showsLineage = Boolean(trial.lineage) && trial.isBest;
    const text = showsSettings ? trial.legend : trial.name;
    return {
      trial,
      showsLineage,
      text: showsLineage ? `${text} (lineage)` : text,
      color: getSeriesColor(index),
    };
  });
  const drawnCount = series.length + backgroundTrials.length;
  const notes = [
    otherTrials.length > 0 && "The first trials of the table are in colour.",
    drawnCount < trials.length && `${drawnCount} of ${trials.length} trials are drawn.`,
    series.some((item) => item.showsLineage) &&
      "The best trial's curve follows its model through the trials that trained it; its own results are dotted.",
    report.atLimit !== null &&
      view.axisKey === report.progressKey &&
      "Trials are compared at the vertical line.",
  ];
  const buildTraces = () => [
    ...backgroundTrials.map((trial) =>
      createTrace(
        getCurve(trial.history, view),
        trial.name,
        { color: getTheme().secondary, width: 1 },
        trial.name,
      ),
    ),
    ...series.toReversed().flatMap(({ trial, showsLineage, text, color }) => {
      const curve = getCurve(trial.history, view);
      if (!showsLineage) return [createTrace(curve, text, { color, width: 2 }, trial.name)];
      return [
        createTrace(
          curve,
          `${trial.name} (own results)`,
          { color, width: 1, dash: "dot" },
          trial.name,
        ),
        createTrace(
          getCurve(trial.lineage, view),
          `${trial.name} (lineage)`,
          { color, width: 3 },
          trial.name,
        ),
      ];
    }),
  ];
  return {
    note: notes.filter(Boolean).join(" "),
    legend: series.map(({ trial, text, color }) => ({ text, color, trialName: trial.name })),
    buildTraces,
  };
}

function describeGroupCurves({ report, view }, trials) {
  const groups = splitByGroup(report, trials);
  const drawnGroups = groups.slice(0, SERIES_COLOR_COUNT);
  const buildTraces = () => {
    const bands = drawnGroups
      .map((group, index) => {
        const curves = getAveragedCurves(group.trials, view);
        return {
          ...computeBand(curves, report.groups.marginFactors),
          label: group.label,
          color: getSeriesColor(index),
        };
      })
      .reverse();
    const means = bands.map((band) => ({
      ...createTrace(band, band.label, { color: band.color, width: 2 }),
      text: band.counts.map((count) => `${formatLabel(band.label)}: mean of ${count}`),
    }));
    return [...bands.map(createIntervalTrace), ...means];
  };
  const omissionNote =
    drawnGroups.length < groups.length
      ? ` ${drawnGroups.length} of ${groups.length} groups are drawn.`
      : "";
  return {
    note: `Group means, with 95% intervals.${omissionNote}`,
    legend: drawnGroups.map((group, index) => ({
      text: group.label,
      color: getSeriesColor(index),
    })),
    buildTraces,
  };
}

/** Returns the curves that a group's mean is of. This mirrors `read_group_curves` in curves.py. */
function getAveragedCurves(members, view) {
  const trials = members.filter((trial) => trial.isAveraged);
  const curves = trials.map((trial) =>
    decodeCurve(getDrawnHistory(trial), view.metric, view.axisKey),
  );
  const [, end] = getRange(curves.flatMap((curve) => curve.x.slice(-1)));
  for (const [index, { x, y }] of curves.entries()) {
    if (!trials[index].hasFinalValue || !(x.at(-1) < end)) continue;
    x.push(end);
    y.push(y.at(-1));
  }
  return curves.map((curve) => smoothCurve(curve, view.smoothing));
}

function getDrawnHistory(trial) {
  return (trial.isBest && trial.lineage) || trial.history;
}

/** Returns the shaded area between `low` and `high`. */
export function createIntervalTrace({ x, low, high, color }) {
  return {
    x: [...x, ...x.toReversed()],
    y: [...high, ...low.toReversed()],
    mode: "lines",
    fill: "toself",
    fillcolor: `${color}26`,
    line: { width: 0 },
    hoverinfo: "skip",
  };
}

function buildHoveredTraces({ view }, trials) {
  return trials
    .filter((trial) => trial.name === view.hoveredTrialName)
    .map((trial) =>
      createTrace(
        getCurve(getDrawnHistory(trial), view),
        trial.name,
        { color: getTheme().text, width: 4 },
        trial.name,
      ),
    );
}

function buildLayout({ report, view }, yTitle) {
  const shapes = [];
  if (report.atLimit !== null && view.axisKey === report.progressKey) {
    const line = { color: getTheme().text, width: 1, dash: "dot" };
    shapes.push({
      type: "line",
      x0: report.atLimit,
      x1: report.atLimit,
      yref: "paper",
      y0: 0,
      y1: 1,
      line,
    });
  }
  return {
    xaxis: createAxis(view.axisKey, { isLog: view.isLogX, hoverformat: ".10~g" }),
    yaxis: createAxis(yTitle, { isLog: view.isLogY }),
    shapes,
  };
}
