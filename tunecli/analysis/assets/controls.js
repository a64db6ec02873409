// The header, and the form with which the reader sets the view.

import { setText } from "report/dom.js";
import { splitByTask } from "report/model.js";
import { getRange } from "report/series.js";

const DIRECTIONS = { max: ", higher is better", min: ", lower is better" };
const AXIS_LABELS = new Map([
  ["training_iteration", "iterations"],
  ["timesteps_total", "timesteps"],
  ["time_total_s", "time (s)"],
]);
const form = document.getElementById("controls");
const clearSelectionButton = document.getElementById("clear-selection");

/** Calls `updateView(changes)` whenever the reader changes a control. */
export function bindControls(initialSmoothing, updateView) {
  form.elements.smoothing.max = Math.max(form.elements.smoothing.max, initialSmoothing);
  form.elements.smoothing.value = initialSmoothing;
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", () => updateView(readControls()));
  clearSelectionButton.addEventListener("click", () => updateView({ selection: null }));
}

/** Returns the part of the view that the form holds. */
export function readControls() {
  const { filter, task, metric, axisKey, smoothing, showsMeans, isLogX, isLogY } = form.elements;
  return {
    filter: filter.value,
    task: task.value,
    metric: metric.value,
    axisKey: axisKey.value,
    smoothing: smoothing.valueAsNumber,
    showsMeans: showsMeans.checked,
    isLogX: isLogX.checked,
    isLogY: isLogY.checked,
  };
}

/** Fills the header and the form's options from `report`, and keeps the reader's choices. */
export function renderHeader(report) {
  const measures = report.measures.map(
    (measure, index) => measure + (DIRECTIONS[report.modes[index]] ?? ""),
  );
  setText(document.getElementById("subtitle"), measures.join("; "));
  const filterText = `Filter: ${report.filters.join(" and ")} · ${report.trials.length} of ${report.unfilteredCount} trials`;
  setText(document.getElementById("report-filter"), report.filters.length > 0 && filterText);

  const [, maxResultCount] = getRange(
    report.trials.map((trial) => trial.history.metrics[0]?.[3] ?? 0),
  );
  form.elements.smoothing.max = Math.max(
    form.elements.smoothing.max,
    Math.ceil(maxResultCount / 10),
  );

  const tasks = splitByTask(report.trials)
    .map(({ task }) => task)
    .filter(Boolean);
  document.getElementById("means-field").hidden = !report.groups;
  document.getElementById("task-field").hidden = !tasks.length;
  setOptions(form.elements.task, [["", "all"], ...tasks.map((task) => [task, task])]);
  setOptions(
    form.elements.metric,
    report.metricNames.map((name) => [name, name]),
  );
  setOptions(
    form.elements.axisKey,
    report.axisKeys.map((key) => [key, AXIS_LABELS.get(key) ?? key]),
  );
}

/** Shows how many trials the view selects, or why its filter is invalid. */
export function renderControls({ report, view, trials, filterError }) {
  form.elements.smoothingText.value = view.smoothing;
  form.elements.filter.ariaInvalid = String(Boolean(filterError));
  clearSelectionButton.hidden = !view.selection;
  setText(document.getElementById("filter-error"), filterError);
  setText(
    document.getElementById("match-count"),
    `Showing ${trials.length} of ${report.trials.length} trials.`,
  );
}

/** Sets the [value, text] `options` of `select`. Replacing equal options would close its popup. */
function setOptions(select, options) {
  const currentValues = new Set([...select.options].map((option) => option.value));
  const values = new Set(options.map(([value]) => value));
  if (!values.symmetricDifference(currentValues).size) return;
  const selectedValue = select.value;
  select.replaceChildren(
    ...options.map(([value, text]) => new Option(text, value, false, value === selectedValue)),
  );
}
