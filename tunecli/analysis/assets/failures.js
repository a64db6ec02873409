// The failed trials, grouped by their message and stack frames.

import { createElement, createTrialLink, replaceChildrenIfChanged, setText } from "report/dom.js";

const INITIALLY_OPEN_COUNT = 3;
const MAX_FAILURE_COUNT = 20;
const MAX_LINK_COUNT = 100;

/** `updateView(changes)` is called when the reader asks for the failures past the first few. */
export function buildFailureCards({ trials, view }, updateView) {
  const failedTrials = trials
    .filter((trial) => trial.failureKey !== null)
    .sort((a, b) => a.creationNumber - b.creationNumber);
  const failures = [...Map.groupBy(failedTrials, (trial) => trial.failureKey)];
  const listedFailures = view.showsAllFailures ? failures : failures.slice(0, MAX_FAILURE_COUNT);
  const cards = listedFailures.map(([key, members], index) => ({
    key,
    size: "wide",
    component: Failure,
    content: { trials: members, isInitiallyOpen: index < INITIALLY_OPEN_COUNT },
  }));
  if (listedFailures.length < failures.length) {
    const onclick = () => updateView({ showsAllFailures: true });
    cards.push({
      key: "more",
      size: "wide",
      content: [createElement("button", { onclick }, `Show all ${failures.length} errors`)],
    });
  }
  return cards;
}

/** A card component that shows the first trial's traceback, and links to each trial's own. */
class Failure {
  #summary = createElement("summary", { className: "failed" });
  #links = createElement("div", { className: "links" });
  #traceback = createElement("pre");
  #isNew = true;
  element = createElement("details", {}, this.#summary, this.#links, this.#traceback);

  update({ trials, isInitiallyOpen }) {
    if (this.#isNew) this.element.open = isInitiallyOpen;
    this.#isNew = false;
    const count = trials.length > 1 ? ` (${trials.length} trials)` : "";
    setText(this.#summary, (trials[0].reason || "Failed") + count);
    setText(this.#traceback, trials[0].error);
    const links = trials
      .slice(0, MAX_LINK_COUNT)
      .map((trial) => createTrialLink(trial.name, trial.name));
    if (trials.length > MAX_LINK_COUNT)
      links.push(
        createElement("span", {}, `and ${trials.length - MAX_LINK_COUNT} more in the table`),
      );
    replaceChildrenIfChanged(this.#links, links);
  }
}
