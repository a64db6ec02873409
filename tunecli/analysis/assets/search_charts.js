// Parameter importance, the best value so far, and the Pareto front.

import { Chart, createAxis, formatLabel } from "report/chart.js";
import { createRowLabel } from "report/distribution_charts.js";
import { normaliseAcrossTasks } from "report/model.js";
import { createMarkerTrace } from "report/parameter_charts.js";
import { Table } from "report/table.js";
import { getSeriesColor, getTheme } from "report/theme.js";

const MAX_IMPORTANCE_BARS = 16;

export function buildSearchCards(rawContext) {
  const context = normaliseAcrossTasks(rawContext);
  const { report, valuedTrials } = context;
  return [
    report.parameters.length > 0 && buildImportanceCard(report),
    valuedTrials.length > 0 && buildProgressCard(context),
  ];
}

function buildImportanceCard({ importance, measures, trials, normalisedScores }) {
  const title = "Parameter importance";
  if (!importance.fractions) return { key: "no importance", title, note: importance.note };
  const bars = importance.fractions.slice(0, MAX_IMPORTANCE_BARS);
  const fractions = bars.map(([, fraction]) => fraction);
  const buildFigure = () => ({
    traces: [
      {
        type: "bar",
        orientation: "h",
        x: fractions,
        width: 0.35,
        hoverinfo: "skip",
        marker: { color: getSeriesColor(0) },
      },
    ],
    layout: {
      margin: { t: 4, r: 16, b: 24, l: 12 },
      dragmode: false,
      xaxis: createAxis("", { tickformat: ".0%" }),
      yaxis: { visible: false, range: [bars.length - 0.6, -0.8] },
      annotations: bars.map(([name, fraction], index) =>
        createRowLabel(`${Math.round(100 * fraction)}% ${name}`, { y: index - 0.2 }),
      ),
    },
  });
  return {
    key: "importance",
    title,
    note: `How much worse a random forest predicts the ${normalisedScores ? "normalised score" : measures[0]} without it, over all ${trials.length} trials.`,
    component: Chart,
    content: { height: 44 * bars.length + 50, buildFigure },
  };
}

function buildProgressCard({ view, valuedTrials, getValue, mode, measure }) {
  const orderedTrials = valuedTrials.toSorted((a, b) => a.creationNumber - b.creationNumber);
  const getSeriesName = (trial) => [trial.experiment, trial.task].filter(Boolean).join(", ");
  const series = [...Map.groupBy(orderedTrials, getSeriesName)];
  const buildTraces = ([, trials], index) => {
    const x = trials.map((trial) => trial.creationNumber);
    const y = trials.map(getValue);
    const color = getSeriesColor(index);
    const markers = createMarkerTrace(trials, x, y, color);
    if (!mode) return [markers];
    let bestValue = y[0];
    const bestValues = y.map((value) => (bestValue = Math[mode](bestValue, value)));
    return [
      markers,
      {
        x,
        y: bestValues,
        mode: "lines",
        hoverinfo: "skip",
        line: { color, shape: "hv", width: 2.5 },
      },
    ];
  };
  return {
    key: "progress",
    title: mode ? "Best so far" : "Trials in order",
    note: "Trials in the order of their creation.",
    component: Chart,
    content: {
      height: 300,
      legend:
        series.length > 1
          ? series.map(([text], index) => ({ text, color: getSeriesColor(index) }))
          : [],
      buildFigure: () => ({
        traces: series.flatMap(buildTraces),
        layout: { xaxis: createAxis("trials"), yaxis: createAxis(measure, { isLog: view.isLogY }) },
      }),
    },
  };
}

export function buildParetoCards({ report, trials }) {
  if (!report.pareto) return [];
  const selectedIndices = new Set(trials.map((trial) => trial.index));
  const points = report.pareto.points.filter((point) =>
    point.trialIndices.some((index) => selectedIndices.has(index)),
  );
  const metricPairs = report.metrics.flatMap((_, second) =>
    Array.from({ length: second }, (_, first) => [first, second]),
  );
  return [
    ...metricPairs.map((pair) => ({
      key: `pair ${pair}`,
      note: "Nothing else in the report beats an orange point in every objective.",
      component: Chart,
      content: { height: 340, buildFigure: () => buildParetoFigure(report, points, pair) },
    })),
    { key: "table", size: "wide", component: Table, content: report.pareto.table },
  ];
}

function buildParetoFigure({ metrics, modes, trials }, allPoints, [first, second]) {
  const traces = [false, true].map((isOnFront) => {
    const points = allPoints
      .filter((point) => point.isOnFront === isOnFront)
      .sort((a, b) => a.values[first] - b.values[first]);
    return {
      x: points.map((point) => point.values[first]),
      y: points.map((point) => point.values[second]),
      text: points.map((point) => formatLabel(point.label)),
      customdata: points.map(({ trialIndices }) =>
        trialIndices.length === 1 ? trials[trialIndices[0]].name : "",
      ),
      hoverinfo: "x+y+text",
      mode: isOnFront && metrics.length === 2 ? "lines+markers" : "markers",
      line: { width: 1, dash: "dot" },
      marker: {
        color: isOnFront ? getSeriesColor(1) : getTheme().secondary,
        size: isOnFront ? 9 : 6,
      },
    };
  });
  const createMetricAxis = (index) => createAxis(`${metrics[index]} (${modes[index]})`);
  return { traces, layout: { xaxis: createMetricAxis(first), yaxis: createMetricAxis(second) } };
}
