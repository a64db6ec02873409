// Wraps Plotly. Charts are SVG, which needs no GPU, and are drawn one per task so that the page
// stays responsive. `body[data-ready]` is set whenever no chart is waiting to be drawn.

import {
  createElement,
  createSwatch,
  createTrialLink,
  replaceChildrenIfChanged,
} from "report/dom.js";
import { getTheme } from "report/theme.js";

const CONFIG = {
  displaylogo: false,
  showTips: false,
  modeBarButtons: [["toImage", "autoScale2d"]],
};
const pendingCharts = new Set();
let isDrawing = false;

/** Returns `text`, truncated to `maxLength` and escaped, since Plotly interprets HTML in labels. */
export function formatLabel(text, maxLength = 48) {
  const truncated = text.length > maxLength ? `${text.slice(0, maxLength - 1)}…` : text;
  return truncated.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

/** Returns the layout of an axis. The reader's zoom lasts until its `title` or scale changes. */
export function createAxis(title, { isLog = false, ...options } = {}) {
  return {
    title: { text: formatLabel(title, 40), standoff: 8 },
    type: isLog ? "log" : "linear",
    uirevision: `${title} ${isLog}`,
    automargin: true,
    zeroline: false,
    gridcolor: getTheme().grid,
    exponentformat: "e",
    minorloglabels: "complete",
    hoverformat: ".5~g",
    ...options,
  };
}

/** Draws the pending charts, those in the viewport first. */
export async function drawPendingCharts() {
  if (isDrawing) return;
  isDrawing = true;
  delete document.body.dataset.ready;
  try {
    while (pendingCharts.size) {
      await new Promise((resolve) => setTimeout(resolve));
      const chart =
        pendingCharts.values().find((chart) => chart.isInViewport()) ?? [...pendingCharts][0];
      pendingCharts.delete(chart);
      await chart?.draw().catch(reportError);
    }
  } finally {
    isDrawing = false;
  }
  document.body.dataset.ready = "true";
}

/**
 * A card component. Its content is `{ height, legend, buildFigure }`.
 *
 * `legend` lists `{ text, color, trialName }`, and is shown below the plot. `buildFigure(width)`
 * returns Plotly's `{ traces, layout }`. A point whose `customdata` is a trial's name opens that
 * trial, and can be selected if `layout.dragmode` is "select".
 */
export class Chart {
  #plot = createElement("div", { className: "chart" });
  #legend = createElement("div", { className: "legend" });
  #resizeObserver = new ResizeObserver(() => this.#redrawIfResized());
  #content;
  #drawnWidth = null;
  element = createElement("div", {}, this.#plot, this.#legend);

  constructor() {
    // Plotly would turn a swipe into a zoom, and the page would not scroll. A tap still clicks.
    for (const type of ["touchstart", "touchmove", "touchend"]) {
      this.element.addEventListener(type, (event) => event.stopPropagation(), {
        capture: true,
        passive: true,
      });
    }
    this.#resizeObserver.observe(this.#plot);
  }

  update(content) {
    this.#content = content;
    this.#plot.style.height = `${content.height}px`;
    replaceChildrenIfChanged(this.#legend, (content.legend ?? []).map(createLegendEntry));
    pendingCharts.add(this);
  }

  dispose() {
    pendingCharts.delete(this);
    this.#resizeObserver.disconnect();
    Plotly.purge(this.#plot);
  }

  isInViewport() {
    const { top, bottom } = this.#plot.getBoundingClientRect();
    return bottom > 0 && top < innerHeight;
  }

  async draw() {
    const theme = getTheme();
    const isFirstDraw = this.#drawnWidth === null;
    this.#drawnWidth = this.#plot.clientWidth;
    const { traces, layout } = this.#content.buildFigure(this.#drawnWidth);
    const drawing = Plotly.react(
      this.#plot,
      traces,
      {
        width: this.#drawnWidth,
        height: this.#content.height,
        margin: { t: 16, r: 16, b: 40, l: 44 },
        font: { family: "system-ui, sans-serif", size: 12, color: theme.text },
        paper_bgcolor: theme.surface,
        plot_bgcolor: theme.surface,
        showlegend: false,
        hovermode: "closest",
        ...layout,
      },
      CONFIG,
    );
    if (isFirstDraw) this.#forwardEvents();
    await drawing;
  }

  #redrawIfResized() {
    const width = this.#plot.clientWidth;
    if (this.#drawnWidth === null || !width || width === this.#drawnWidth) return;
    pendingCharts.add(this);
    drawPendingCharts();
  }

  #forwardEvents() {
    const dispatch = (type, detail) =>
      this.element.dispatchEvent(new CustomEvent(type, { bubbles: true, detail }));
    this.#plot.on("plotly_click", ({ points: [point] }) => {
      // The DOM's click event follows this one, and would dismiss a dialog that is already open.
      if (point?.customdata) setTimeout(() => dispatch("trial-open", point.customdata));
    });
    this.#plot.on("plotly_selected", (event) => {
      if (event?.range && event.points.length)
        dispatch(
          "trial-select",
          event.points.map((point) => point.customdata),
        );
    });
  }
}

function createLegendEntry({ text, color, trialName }) {
  const swatch = createSwatch(color);
  if (trialName === undefined) return createElement("span", {}, swatch, text);
  return Object.assign(createTrialLink(trialName, swatch, text), { className: "" });
}
