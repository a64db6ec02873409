// Histograms and box plots of the selected metric.

import { Chart, createAxis, formatLabel } from "report/chart.js";
import { splitByGroup, splitByTask } from "report/model.js";
import { getRange } from "report/series.js";
import { SERIES_COLOR_COUNT, getSeriesColor, narrowScreenQuery } from "report/theme.js";

const MAX_BIN_COUNT = 40;
const MAX_TASK_COUNT = 12;
const MAX_POINTS_PER_BOX = 200;

export function buildDistributionCards(context) {
  const { report, getValue, measure } = context;
  return splitByTask(context.trials)
    .slice(0, MAX_TASK_COUNT)
    .flatMap(({ task, trials }) => {
      const groups = report.groups ? splitByGroup(report, trials) : [{ label: "", trials }];
      const samples = groups
        .slice(0, SERIES_COLOR_COUNT)
        .map((group, index) => {
          const valuedTrials = group.trials.filter((trial) => getValue(trial) !== null);
          return {
            label: group.label,
            trials: valuedTrials,
            values: valuedTrials.map(getValue),
            color: getSeriesColor(index),
          };
        })
        .filter((sample) => sample.values.length);
      if (!samples.length) return [];
      const height = Math.max(240, 60 * samples.length + 60);
      const createCard = (title, buildFigure) => ({
        key: `${title} ${task}`,
        title: task ? `${title}: ${task}` : title,
        component: Chart,
        content: { height, buildFigure: () => buildFigure(samples, measure) },
      });
      return [
        createCard("Histogram", buildHistogramFigure),
        createCard("Box plot", buildBoxFigure),
      ];
    });
}

/** Stacks a histogram for each sample, on common bins and a common scale. */
function buildHistogramFigure(samples, measure) {
  const allValues = samples.flatMap((sample) => sample.values);
  const [minimum, maximum] = getRange(allValues);
  const binCount =
    maximum > minimum ? Math.min(MAX_BIN_COUNT, Math.ceil(2 * Math.sqrt(allValues.length))) : 1;
  const binWidth = (maximum - minimum) / binCount;
  const binCenters = Array.from(
    { length: binCount },
    (_, index) => minimum + (index + 0.5) * binWidth,
  );
  const countsBySample = samples.map((sample) => {
    const counts = Array(binCount).fill(0);
    for (const value of sample.values)
      counts[Math.min(binCount - 1, Math.floor((value - minimum) / binWidth) || 0)] += 1;
    return counts;
  });
  const [, maxCount] = getRange(countsBySample.flat());
  const getAxisSuffix = (index) => (index ? index + 1 : "");
  const layout = {
    bargap: 0.08,
    annotations: [],
    xaxis: createAxis(measure, { anchor: `y${getAxisSuffix(samples.length - 1)}` }),
  };
  const traces = samples.map(({ label, color }, index) => {
    const bottom = 1 - (index + 1) / samples.length;
    const top = bottom + (label ? 0.7 : 1) / samples.length;
    const suffix = getAxisSuffix(index);
    layout[`yaxis${suffix}`] = createAxis("", {
      domain: [bottom, top],
      range: [0, maxCount * 1.05],
      tickvals: [0, maxCount],
    });
    if (label) layout.annotations.push(createRowLabel(label, { yref: "paper", y: top }));
    return {
      type: "bar",
      x: binCenters,
      y: countsBySample[index],
      yaxis: `y${suffix}`,
      marker: { color },
      hoverinfo: "x+y",
    };
  });
  return { traces, layout };
}

function buildBoxFigure(samples, measure) {
  const traces = samples.map(({ trials, values, color }, index) => ({
    type: "box",
    x: values,
    y0: index,
    customdata: trials.map((trial) => trial.name),
    orientation: "h",
    width: 0.45,
    boxmean: true,
    boxpoints: values.length > MAX_POINTS_PER_BOX ? "outliers" : "all",
    pointpos: 0,
    jitter: 0.5,
    hoverinfo: "x",
    marker: { color, size: 5 },
    line: { width: 1.5 },
  }));
  const layout = {
    xaxis: createAxis(measure),
    yaxis: { visible: false, range: [samples.length - 0.5, -0.6] },
    annotations: samples.flatMap(({ label }, index) =>
      label ? [createRowLabel(label, { y: index - 0.25 })] : [],
    ),
  };
  return { traces, layout };
}

/** Returns an annotation above a row, where it takes no width from the plot. */
export function createRowLabel(label, position) {
  const text = formatLabel(label, narrowScreenQuery.matches ? 42 : 70);
  return {
    text,
    xref: "paper",
    x: 0,
    xanchor: "left",
    yanchor: "bottom",
    showarrow: false,
    borderpad: 0,
    ...position,
  };
}
