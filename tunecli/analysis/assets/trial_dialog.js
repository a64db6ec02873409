// The dialog that shows one trial.

import { renderCards } from "report/cards.js";
import { getCellText } from "report/cells.js";
import { Chart } from "report/chart.js";
import { buildTrialChart } from "report/curve_charts.js";
import { createElement, setText } from "report/dom.js";
import { buildScheduleCard, createSettingList } from "report/summary_cards.js";
import { Table } from "report/table.js";

const MAX_INITIAL_CHARTS = 30;

export const trialDialog = document.getElementById("trial");

/** Shows the trial `view.openTrialName`, or closes the dialog if the report has no such trial. */
export function renderTrialDialog(context, updateView) {
  const trial = context.report.trialsByName.get(context.view.openTrialName);
  if (trial) {
    setText(trialDialog.querySelector("h2"), `Trial ${trial.name}`);
    if (!trialDialog.open) trialDialog.showModal();
  } else {
    trialDialog.close();
  }
  renderCards(
    trialDialog.querySelector(".cards"),
    trial ? buildCards(context, trial, updateView) : [],
  );
}

function buildCards(context, trial, updateView) {
  const createTextCard = (key, title, text) => ({
    key,
    size: "wide",
    title,
    content: [createElement("pre", {}, text)],
  });
  const facts = [
    trial.stoppedEarly && "stopped early",
    trial.reason,
    trial.seed && `seed ${getCellText(trial.seed)}`,
  ];
  return [
    {
      key: "status",
      size: "wide",
      title: trial.status,
      content: [
        createElement("p", {}, facts.filter(Boolean).join(" · ")),
        createElement("p", { className: "note" }, trial.path),
      ],
    },
    trial.error &&
      createTextCard(
        "error",
        trial.status === "ERROR" ? "Error" : "Errors of earlier attempts",
        trial.error,
      ),
    { key: "config", size: "wide", title: "Config", content: [createSettingList(trial.config)] },
    trial.schedule && buildScheduleCard(trial, "Schedule"),
    trial.lineage && {
      key: "lineage",
      size: "wide",
      note: "The curves follow this trial's model through the trials that trained it. The trial's own results are dotted.",
    },
    ...buildMetricCards(context, trial, updateView),
    buildCheckpointCard(context.report, trial),
    ...trial.logs.map(([name, text]) => createTextCard(`log ${name}`, `End of ${name}`, text)),
  ];
}

function buildMetricCards(context, trial, updateView) {
  const metrics = [...trial.latest];
  const drawnMetrics = context.view.showsAllMetrics
    ? metrics
    : metrics.slice(0, MAX_INITIAL_CHARTS);
  const cards = drawnMetrics.map(([metric, cell]) => ({
    key: `metric ${metric}`,
    size: "small",
    title: metric,
    note: `last ${getCellText(cell)}`,
    component: Chart,
    content: buildTrialChart(context, trial, metric),
  }));
  if (drawnMetrics.length < metrics.length) {
    const onclick = () => updateView({ showsAllMetrics: true });
    cards.push({
      key: "more",
      size: "wide",
      content: [createElement("button", { onclick }, `Show all ${metrics.length} metrics`)],
    });
  }
  return cards;
}

function buildCheckpointCard(report, { checkpoints }) {
  const title = "Checkpoints";
  if (!checkpoints.length) return { key: "no checkpoints", size: "wide", title, note: "None." };
  const rows = checkpoints.map(({ cells: [name, ...cells], isBest }) => [
    isBest ? `${name} (best)` : name,
    ...cells,
  ]);
  const content = { headers: ["name", "iteration", report.metrics[0]], rows };
  return { key: "checkpoints", size: "wide", title, component: Table, content };
}
