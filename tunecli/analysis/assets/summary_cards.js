// The sections without charts: the summary and the tables.

import { assignTrialColors } from "report/curve_charts.js";
import { createElement, createTrialLink } from "report/dom.js";
import { Table } from "report/table.js";

const createStatistic = (text) => createElement("p", { className: "statistic" }, text);
const createNote = (...children) => createElement("p", { className: "note" }, ...children);

/** Returns an element that lists `config`, an array of [key, text]. */
export function createSettingList(config) {
  const settings = config.map(([key, text]) => createElement("span", {}, `${key} = ${text}`));
  return createElement("div", { className: "settings" }, ...settings);
}

export function buildSummaryCards({ report }) {
  const { trials, best, pareto, tasks, aggregate } = report;
  const bestTrial = best && trials[best.index];
  const checkpoint = bestTrial?.checkpoints.find((checkpoint) => checkpoint.isBest);
  const getState = (trial) => trial.status.toLowerCase();
  const counts = [...Map.groupBy(trials, getState)].map(
    ([state, members]) => `${members.length} ${state}`,
  );
  const createCard = (title, ...content) => ({ key: title, size: "small", title, content });
  return [
    createCard(
      "Trials",
      createStatistic(trials.length.toLocaleString("en")),
      createNote(counts.join(", ")),
    ),
    best?.group &&
      createCard(
        "Best group",
        createStatistic(best.group.value),
        createNote(`${aggregate} of ${best.group.label}`),
      ),
    tasks?.bestConfig &&
      createCard(
        "Best config over all tasks",
        createStatistic(tasks.bestConfig.score),
        createNote(`${aggregate} normalised score of ${tasks.bestConfig.label}`),
      ),
    best &&
      createCard(
        best.title,
        createStatistic(best.value),
        createNote(
          createTrialLink(bestTrial.name, bestTrial.name),
          bestTrial.task && ` on ${bestTrial.task}`,
          checkpoint && `, best at ${checkpoint.cells[0]}`,
        ),
      ),
    pareto &&
      createCard(
        "On the Pareto front",
        createStatistic(`${pareto.table.rows.length}`),
        createNote(report.metrics.join(", ")),
      ),
    bestTrial?.config.length > 0 &&
      createCard("Config of that trial", createSettingList(bestTrial.config)),
    bestTrial?.schedule && buildScheduleCard(bestTrial, "Schedule of the best trial"),
  ];
}

export function buildScheduleCard(trial, title) {
  const note = "The configs that trained its model, oldest first.";
  return { key: "schedule", size: "wide", title, note, component: Table, content: trial.schedule };
}

/** `updateView(changes)` is called when the reader sorts, since the order selects the curves. */
export function buildTrialsCards(context, updateView) {
  const { view, columns, trials } = context;
  const content = {
    headers: columns.map((column) => column.name),
    rows: trials.map((trial) => columns.map((column) => column.getCell(trial))),
    trials,
    colors: assignTrialColors(context),
    sort: view.sort,
    onSort: (sort) => updateView({ sort }),
    pageKey: JSON.stringify([view.filter, view.task, view.selection?.size]),
  };
  return [
    {
      key: "table",
      size: "wide",
      note: "Select a row to open its trial.",
      component: Table,
      content,
    },
  ];
}

export function buildGroupCards({ report }) {
  const { groups, measures, thresholds } = report;
  const thresholdCard = thresholds.rows.length > 0 && {
    key: "thresholds",
    size: "wide",
    title: "Time to reach the threshold",
    component: Table,
    content: thresholds,
  };
  if (!groups) return [thresholdCard];
  return [
    {
      key: "groups",
      size: "wide",
      title: measures[0],
      note: "Over all trials of the report. A trial that failed, gave NaN or did not get that far is missing.",
      component: Table,
      content: groups.table,
    },
    groups.differences.rows.length > 0 && {
      key: "differences",
      size: "wide",
      title: "Differences between means",
      note: "A t-test with Holm's correction, at the 5% level.",
      component: Table,
      content: groups.differences,
    },
    thresholdCard,
  ];
}
