// Indexes the data that report_data.py builds, and applies the reader's view to it.

import { compareCells, getCellNumber } from "report/cells.js";
import { FilterError, parseFilter } from "report/filter.js";

/** Returns `data` with its trials, metrics, x axes and filter columns indexed. */
export function createReport(data) {
  const trials = data.trials.map((trial, index) => ({
    ...trial,
    index,
    latest: new Map(trial.latest),
  }));
  const metricNames = new Set([
    ...data.metrics,
    ...trials.flatMap((trial) => [...trial.latest.keys()]),
  ]);
  const axisKeys = new Set([
    data.progressKey,
    ...trials.flatMap((trial) => trial.history.axes.map(([key]) => key)),
  ]);
  const tableColumns = data.headers.map((name, index) => ({
    name,
    getCell: (trial) => trial.cells[index],
  }));
  const metricColumns = new Map();
  for (const metric of metricNames.difference(new Set(data.metrics))) {
    metricColumns.set(metric, {
      name: data.headers.includes(metric) ? `last/${metric}` : metric,
      getCell: (trial) => trial.latest.get(metric) ?? "",
      isLatestMetric: true,
    });
  }
  return {
    ...data,
    trials,
    trialsByName: new Map(trials.map((trial) => [trial.name, trial])),
    metricNames: [...metricNames],
    axisKeys: [...axisKeys],
    tableColumns,
    metricColumns,
    filterColumns: [
      ...tableColumns,
      ...metricColumns.values(),
      { name: "reason", getCell: (trial) => trial.reason },
    ],
  };
}

/**
 * Returns what every section renders from: `report`, `view`, and the trials that `view` selects.
 *
 * If the filter is invalid, it is not applied and `filterError` has the message.
 */
export function createContext(report, view) {
  let predicate = () => true;
  let filterError = "";
  try {
    predicate = parseFilter(view.filter, report.filterColumns);
  } catch (error) {
    if (!(error instanceof FilterError)) throw error;
    filterError = error.message;
  }
  const trials = report.trials.filter(
    (trial) =>
      predicate(trial) &&
      (!view.task || trial.task === view.task) &&
      (!view.selection || view.selection.has(trial.name)),
  );

  const columns = [...report.tableColumns];
  if (report.metricColumns.has(view.metric)) columns.push(report.metricColumns.get(view.metric));
  const sortColumn = report.filterColumns.find((column) => column.name === view.sort?.name);
  if (sortColumn) {
    trials.sort((a, b) =>
      compareCells(sortColumn.getCell(a), sortColumn.getCell(b), view.sort.direction),
    );
  }

  const metricIndex = report.metrics.indexOf(view.metric);
  const getValue = (trial) =>
    metricIndex >= 0 ? trial.values[metricIndex] : getLatestValue(trial, view.metric);
  return {
    report,
    view,
    filterError,
    columns,
    trials,
    getValue,
    valuedTrials: trials.filter((trial) => getValue(trial) !== null),
    mode: report.modes[metricIndex],
    measure: report.measures[metricIndex] ?? `last ${view.metric}`,
  };
}

/** Returns `context` for a chart that pools trials: on normalised scores if they span tasks. */
export function normaliseAcrossTasks(context) {
  const { report, view, trials } = context;
  if (
    !report.normalisedScores ||
    view.metric !== report.metrics[0] ||
    splitByTask(trials).length < 2
  )
    return context;
  const getValue = (trial) => report.normalisedScores[trial.index];
  const valuedTrials = trials.filter((trial) => getValue(trial) !== null);
  return { ...context, getValue, valuedTrials, mode: "max", measure: "normalised score" };
}

/** As for the ranked metric, a failed trial has no value. */
function getLatestValue(trial, metric) {
  const value = getCellNumber(trial.latest.get(metric) ?? "");
  return trial.status !== "ERROR" && Number.isFinite(value) ? value : null;
}

/** Returns `{ label, trials }` for each group that has any of `trials`, in the groups' order. */
export function splitByGroup(report, trials) {
  return [...Map.groupBy(trials, (trial) => trial.groupIndex)]
    .sort(([first], [second]) => first - second)
    .map(([index, members]) => ({ label: report.groups.labels[index], trials: members }));
}

/** Returns `{ task, trials }` for each task of `trials`. Without tasks, the one `task` is "". */
export function splitByTask(trials) {
  return [...Map.groupBy(trials, (trial) => trial.task)]
    .map(([task, members]) => ({ task, trials: members }))
    .sort((first, second) => first.task.localeCompare(second.task, "en", { numeric: true }));
}
