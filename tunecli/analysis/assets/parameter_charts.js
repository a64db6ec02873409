// Parallel coordinates, and each parameter against the selected metric.

import { Chart, createAxis, formatLabel } from "report/chart.js";
import { formatNumber } from "report/dom.js";
import { normaliseAcrossTasks } from "report/model.js";
import { getRange } from "report/series.js";
import { getSeriesColor, getTheme, narrowScreenQuery } from "report/theme.js";

const MAX_PARAMETER_COUNT = 16;
const MAX_HIGHLIGHTED_LINES = 10;
const DENSE_TRIAL_COUNT = 300;
const GOLDEN_RATIO = (1 + Math.sqrt(5)) / 2;

export function buildParameterCards(rawContext) {
  const context = normaliseAcrossTasks(rawContext);
  const { report, valuedTrials, mode } = context;
  const parameters = selectParameters(report);
  if (!valuedTrials.length || !parameters.length) return [];
  const omissionNote =
    parameters.length < report.parameters.length
      ? ` ${parameters.length} of ${report.parameters.length} parameters are drawn.`
      : "";
  return [
    {
      key: "parallel coordinates",
      size: "wide",
      title: "Parallel coordinates",
      note: `A line for each trial; the ${mode ? "best" : "highest"} are orange. Drag over a scatter plot below to select trials.${omissionNote}`,
      component: Chart,
      content: {
        height: narrowScreenQuery.matches ? 80 * (parameters.length + 1) : 400,
        buildFigure: () => buildParallelFigure(context, parameters),
      },
    },
    ...parameters.map((parameter) => ({
      key: `parameter ${parameter.name}`,
      size: "small",
      component: Chart,
      content: { height: 260, buildFigure: () => buildScatterFigure(context, parameter) },
    })),
  ];
}

/** Returns the most important parameters, in their original order. */
function selectParameters({ parameters, importance }) {
  const fractions = new Map(importance.fractions);
  const getFraction = (parameter) => fractions.get(parameter.name) ?? 0;
  const selected = parameters
    .toSorted((a, b) => getFraction(b) - getFraction(a))
    .slice(0, MAX_PARAMETER_COUNT);
  return parameters.filter((parameter) => selected.includes(parameter));
}

/** Returns a trace with a marker for each of `trials`, which opens or selects that trial. */
export function createMarkerTrace(trials, x, y, color) {
  const isDense = trials.length > DENSE_TRIAL_COUNT;
  return {
    mode: "markers",
    x,
    y,
    customdata: trials.map((trial) => trial.name),
    text: trials.map((trial) => formatLabel(trial.name)),
    hoverinfo: "y+text",
    marker: { color, size: isDense ? 4 : 8, opacity: isDense ? 0.4 : 0.75 },
  };
}

function buildScatterFigure(
  { view, valuedTrials, getValue, measure },
  { name, values, levels, isLog },
) {
  // The offset separates trials that share a level, and is the same in every render.
  const getOffset = (trial) => (((trial.creationNumber * GOLDEN_RATIO) % 1) - 0.5) * 0.35;
  const x = valuedTrials.map((trial) =>
    levels ? values[trial.index] + getOffset(trial) : values[trial.index],
  );
  const axisOptions = levels
    ? {
        tickvals: [...levels.keys()],
        ticktext: levels.map((level) => formatLabel(level, 18)),
        range: [-0.5, levels.length - 0.5],
      }
    : { isLog, nticks: 5 };
  return {
    traces: [createMarkerTrace(valuedTrials, x, valuedTrials.map(getValue), getSeriesColor(0))],
    layout: {
      xaxis: createAxis(name, axisOptions),
      yaxis: createAxis(measure, { isLog: view.isLogY }),
      dragmode: "select",
      selections: [],
    },
  };
}

/** Returns `getPosition(trial)`, from 0 to 1, and `ticks` as [position, text], for one axis. */
function createScale({ values, levels, isLog }, maxTickCount) {
  const transform = isLog ? Math.log10 : (value) => value;
  const isDrawable = (value) => value !== null && (!isLog || value > 0);
  const [low, high] = getRange(values.filter(isDrawable).map(transform));
  const normalize = (value) => (high > low ? (transform(value) - low) / (high - low) : 0.5);
  const getPosition = (trial) =>
    isDrawable(values[trial.index]) ? normalize(values[trial.index]) : null;
  if (levels) {
    const stride = Math.ceil(levels.length / maxTickCount);
    const ticks = levels.map((level, index) => [normalize(index), formatLabel(level, 14)]);
    return { getPosition, ticks: ticks.filter((_, index) => index % stride === 0) };
  }
  const positions = high > low ? [0, 1 / 3, 2 / 3, 1] : [0.5];
  const ticks = positions.map((position) => {
    const transformed = low + position * (high - low);
    return [position, formatNumber(isLog ? 10 ** transformed : transformed, 3)];
  });
  return { getPosition, ticks: low <= high ? ticks : [] };
}

/** On a narrow screen the axes are horizontal and stacked, so that no label is clipped. */
function buildParallelFigure({ report, view, valuedTrials, getValue, mode, measure }, parameters) {
  const theme = getTheme();
  const isStacked = narrowScreenQuery.matches;
  const [across, along] = isStacked ? ["y", "x"] : ["x", "y"];
  const axes = [
    ...parameters,
    { name: measure, values: report.trials.map(getValue), isLog: view.isLogY },
  ];
  const scales = axes.map((axis) => createScale(axis, isStacked ? 4 : 12));

  const sign = mode === "min" ? -1 : 1;
  const worstFirst = valuedTrials.toSorted((a, b) => sign * (getValue(a) - getValue(b)));
  const plainCount =
    worstFirst.length - Math.min(MAX_HIGHLIGHTED_LINES, Math.ceil(worstFirst.length / 8));
  const lastShade = theme.ramp.length - 1;
  const plainWidth = plainCount > DENSE_TRIAL_COUNT ? 0.4 : 1.3;
  // One trace for each shade is much faster than one for each trial.
  const traces = theme.ramp.map((color, shade) => ({
    x: [],
    y: [],
    text: [],
    customdata: [],
    mode: "lines",
    hoverinfo: "text",
    line: { color, width: shade === lastShade ? 2 : plainWidth },
  }));
  for (const [rank, trial] of worstFirst.entries()) {
    const trace =
      traces[rank >= plainCount ? lastShade : Math.floor((rank / plainCount) * lastShade)];
    const points = scales
      .map((scale, index) => [index, scale.getPosition(trial)])
      .filter(([, position]) => position !== null);
    const text = `${formatLabel(trial.name)}: ${formatNumber(getValue(trial))}`;
    for (const [index, position] of [...points, [null, null]]) {
      trace[across].push(index);
      trace[along].push(position);
      trace.text.push(text);
      trace.customdata.push(trial.name);
    }
  }

  const createAnnotation = (index, position, text, options) => ({
    [across]: index,
    [along]: position,
    text,
    showarrow: false,
    bgcolor: `${theme.surface}d0`,
    ...options,
  });
  const annotations = scales.flatMap(({ ticks }, index) =>
    ticks.map(([position, text]) => {
      const anchor = isStacked
        ? { xanchor: getHorizontalAnchor(position), yanchor: "top" }
        : { xanchor: "right", xshift: -2 };
      return createAnnotation(index, position, text, { font: { size: 11 }, ...anchor });
    }),
  );
  const layout = {
    margin: { t: 10, r: 4, b: 10, l: 4 },
    dragmode: false,
    annotations,
    shapes: axes.map((_, index) => ({
      type: "line",
      [`${across}0`]: index,
      [`${across}1`]: index,
      [`${along}0`]: 0,
      [`${along}1`]: 1,
      line: { color: theme.text, width: 1 },
    })),
    [`${along}axis`]: { visible: false, range: [-0.03, 1.03] },
  };
  if (isStacked) {
    layout.yaxis = { visible: false, range: [axes.length - 0.7, -0.3] };
    annotations.push(
      ...axes.map(({ name }, index) =>
        createAnnotation(index, 0, `<b>${formatLabel(name, 40)}</b>`, {
          xanchor: "left",
          yanchor: "bottom",
        }),
      ),
    );
  } else {
    const ticktext = axes.map(({ name }) => formatLabel(name, 32));
    layout.xaxis = createAxis("", {
      tickvals: [...axes.keys()],
      ticktext,
      side: "top",
      showgrid: false,
      range: [-0.5, axes.length - 0.5],
    });
    layout.margin.l = 40;
  }
  return { traces, layout };
}

function getHorizontalAnchor(position) {
  if (position < 0.1) return "left";
  return position > 0.9 ? "right" : "center";
}
