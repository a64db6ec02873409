// Each task's best, and the statistics of the configs over all tasks.

import { Chart, createAxis, formatLabel } from "report/chart.js";
import { createIntervalTrace } from "report/curve_charts.js";
import { Table } from "report/table.js";
import { getSeriesColor } from "report/theme.js";

export function buildTaskCards({ report }) {
  const { tasks, trials } = report;
  if (!tasks) return [];
  const profiles = tasks.profiles.map((profile, index) => ({
    ...profile,
    color: getSeriesColor(index),
  }));
  return [
    {
      key: "best",
      size: "wide",
      title: "Best of each task",
      component: Table,
      content: { ...tasks.table, trials: tasks.bestIndices.map((index) => trials[index]) },
    },
    tasks.configs.rows.length > 0 && {
      key: "configs",
      size: "wide",
      title: "Configs over all tasks",
      note: "Scores are normalised within each task, and higher is better. Intervals are from a stratified bootstrap.",
      component: Table,
      content: tasks.configs,
    },
    profiles.length > 0 && {
      key: "profiles",
      title: "Performance profiles",
      component: Chart,
      content: {
        height: 300,
        legend: profiles.map(({ label, color }) => ({ text: label, color })),
        buildFigure: () => buildProfileFigure(profiles.toReversed()),
      },
    },
    tasks.improvements.rows.length > 0 && {
      key: "improvements",
      title: "Probability of improvement",
      note: "How often a run of the config beats a run of the other, on a random task.",
      component: Table,
      content: tasks.improvements,
    },
  ];
}

function buildProfileFigure(profiles) {
  const lines = profiles.map(({ x, y, label, color }) => ({
    x,
    y,
    mode: "lines",
    text: formatLabel(label),
    hoverinfo: "x+y+text",
    line: { color, width: 2 },
  }));
  return {
    traces: [...profiles.map(createIntervalTrace), ...lines],
    layout: {
      xaxis: createAxis("normalised score"),
      yaxis: createAxis("fraction of runs above it"),
    },
  };
}
