// The entry point. The page is a function of the report, which a server may replace, and of the
// view, which only the reader changes.

import { renderCards } from "report/cards.js";
import { drawPendingCharts } from "report/chart.js";
import { bindControls, readControls, renderControls, renderHeader } from "report/controls.js";
import { buildCurveCards } from "report/curve_charts.js";
import { buildDistributionCards } from "report/distribution_charts.js";
import { createElement, replaceChildrenIfChanged } from "report/dom.js";
import { buildFailureCards } from "report/failures.js";
import { pollForUpdates } from "report/live_updates.js";
import { createContext, createReport } from "report/model.js";
import { buildParameterCards } from "report/parameter_charts.js";
import { buildParetoCards, buildSearchCards } from "report/search_charts.js";
import { buildGroupCards, buildSummaryCards, buildTrialsCards } from "report/summary_cards.js";
import { buildTaskCards } from "report/task_cards.js";
import { darkModeQuery, narrowScreenQuery } from "report/theme.js";
import { renderTrialDialog, trialDialog } from "report/trial_dialog.js";

/** By section id, the function of `(context, updateView)` that returns the section's cards. */
const CARD_BUILDERS = {
  summary: buildSummaryCards,
  "learning-curves": buildCurveCards,
  trials: buildTrialsCards,
  tasks: buildTaskCards,
  "pareto-front": buildParetoCards,
  groups: buildGroupCards,
  distribution: buildDistributionCards,
  parameters: buildParameterCards,
  search: buildSearchCards,
  failures: buildFailureCards,
};

// `readControls` supplies the other properties.
const view = {
  sort: null,
  selection: null,
  openTrialName: null,
  hoveredTrialName: null,
  showsAllFailures: false,
  showsAllMetrics: false,
};
let context;

function loadData(data) {
  const report = createReport(data);
  renderHeader(report);
  Object.assign(view, readControls());
  renderPage(report);
}

function updateView(changes) {
  Object.assign(view, changes);
  renderPage(context.report);
}

function renderPage(report) {
  context = createContext(report, view);
  renderControls(context);
  renderTrialDialog(context, updateView);
  Object.keys(CARD_BUILDERS).forEach(renderSection);
  const sections = [...document.querySelectorAll("section:not([hidden])")];
  const links = sections.map((section) =>
    createElement("a", { href: `#${section.id}` }, section.querySelector("h2").textContent),
  );
  replaceChildrenIfChanged(document.querySelector("nav"), links);
  drawPendingCharts();
}

function renderSection(id) {
  const section = document.getElementById(id);
  const cards = CARD_BUILDERS[id](context, updateView);
  section.hidden = !cards.some(Boolean);
  renderCards(section.querySelector(".cards"), cards);
}

function setOpenTrial(name) {
  view.openTrialName = name;
  renderTrialDialog(context, updateView);
  drawPendingCharts();
}

function setHoveredTrial(name) {
  if (name === view.hoveredTrialName) return;
  view.hoveredTrialName = name;
  renderSection("learning-curves");
  drawPendingCharts();
}

function getTrialName(event) {
  return event.target.closest?.("[data-trial]")?.dataset.trial ?? null;
}

document.addEventListener("click", (event) => {
  const name = getTrialName(event);
  // A drag that selects a row's text also ends with a click.
  if (name !== null && (event.target.closest("button") || getSelection().isCollapsed))
    setOpenTrial(name);
});
document.addEventListener("pointerover", (event) => {
  if (event.pointerType === "mouse") setHoveredTrial(getTrialName(event));
});
document.addEventListener("trial-open", (event) => setOpenTrial(event.detail));
document.addEventListener("trial-select", (event) =>
  updateView({ selection: new Set(event.detail) }),
);
trialDialog.addEventListener("close", () => {
  // The event is asynchronous, so another trial may have been opened in the meantime.
  if (!trialDialog.open) setOpenTrial(null);
});
for (const query of [darkModeQuery, narrowScreenQuery])
  query.addEventListener("change", () => updateView({}));

const initialData = JSON.parse(document.getElementById("data").textContent);
bindControls(initialData.smoothing, updateView);
loadData(initialData);
if (document.body.dataset.version) pollForUpdates(document.body.dataset.version, loadData);
