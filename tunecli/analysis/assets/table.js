// A table that sorts and paginates.

import { compareCells, getCellNumber, getCellText, isMissingCell } from "report/cells.js";
import {
  createElement,
  createSwatch,
  createTrialLink,
  replaceChildrenIfChanged,
} from "report/dom.js";

const PAGE_SIZE = 20;
const CLASS_NAMES = new Map([
  ["ERROR", "failed"],
  ["larger than noise", "significant"],
]);

/**
 * A card component. Its content is `{ headers, rows }`, with these optional properties:
 *
 * - `trials`: each row's trial, which a click opens, and `colors`, a Map from a trial to its swatch.
 * - `sort` and `onSort(sort)`: if given, the caller sorts the rows. A sort is `{ name, direction }`.
 * - `pageKey`: the table returns to its first page when this changes.
 */
export class Table {
  #headerRow = createElement("tr");
  #body = createElement("tbody");
  #previousButton = createElement(
    "button",
    { onclick: () => this.#showPage(this.#pageIndex - 1) },
    "Previous",
  );
  #nextButton = createElement(
    "button",
    { onclick: () => this.#showPage(this.#pageIndex + 1) },
    "Next",
  );
  #position = createElement("span");
  #pager = createElement(
    "div",
    { className: "pager" },
    this.#previousButton,
    this.#nextButton,
    this.#position,
  );
  #content;
  #sort = null;
  #pageIndex = 0;
  element = createElement(
    "div",
    {},
    createElement(
      "div",
      { className: "table-scroller" },
      createElement("table", {}, createElement("thead", {}, this.#headerRow), this.#body),
    ),
    this.#pager,
  );

  update(content) {
    if (content.pageKey !== this.#content?.pageKey) this.#pageIndex = 0;
    if (content.onSort) this.#sort = content.sort;
    this.#content = content;
    this.#showPage(this.#pageIndex);
  }

  #sortBy(name) {
    const isAscending = this.#sort?.name === name && this.#sort.direction === 1;
    this.#sort = { name, direction: isAscending ? -1 : 1 };
    this.#pageIndex = 0;
    if (this.#content.onSort) this.#content.onSort(this.#sort);
    else this.#showPage(0);
  }

  #showPage(pageIndex) {
    const { headers, rows, onSort } = this.#content;
    const rowIndices = [...rows.keys()];
    const sortColumn = headers.indexOf(this.#sort?.name);
    if (sortColumn >= 0 && !onSort) {
      rowIndices.sort((a, b) =>
        compareCells(rows[a][sortColumn], rows[b][sortColumn], this.#sort.direction),
      );
    }
    const lastPageIndex = Math.max(0, Math.ceil(rows.length / PAGE_SIZE) - 1);
    this.#pageIndex = Math.min(pageIndex, lastPageIndex);
    const start = this.#pageIndex * PAGE_SIZE;
    const page = rowIndices.slice(start, start + PAGE_SIZE);
    const classNames = headers.map((_, column) => (isNumericColumn(rows, column) ? "number" : ""));

    this.#renderHeaders(classNames);
    replaceChildrenIfChanged(
      this.#body,
      page.map((index) => this.#createRow(index, classNames)),
    );
    this.#position.textContent = page.length
      ? `${start + 1}–${start + page.length} of ${rows.length}`
      : "No rows";
    this.#previousButton.disabled = this.#pageIndex === 0;
    this.#nextButton.disabled = this.#pageIndex === lastPageIndex;
    this.#pager.hidden = rows.length > 0 && lastPageIndex === 0;
  }

  #renderHeaders(classNames) {
    const { headers } = this.#content;
    // The elements are reused, so that the button that was pressed keeps the focus.
    const cells = headers.map((name, column) => {
      const cell =
        this.#headerRow.children[column] ?? createElement("th", {}, createElement("button"));
      cell.className = classNames[column];
      cell.firstChild.textContent = name;
      cell.onclick = () => this.#sortBy(name);
      cell.ariaSort = null;
      if (this.#sort?.name === name)
        cell.ariaSort = this.#sort.direction === 1 ? "ascending" : "descending";
      return cell;
    });
    replaceChildrenIfChanged(this.#headerRow, cells);
  }

  #createRow(index, classNames) {
    const { headers, rows, trials, colors } = this.#content;
    const cells = rows[index].map((cell, column) => {
      const element = createElement(
        "td",
        { className: CLASS_NAMES.get(cell) ?? classNames[column] },
        getCellText(cell),
      );
      element.dataset.header = headers[column];
      return element;
    });
    const row = createElement("tr", {}, ...cells);
    const trial = trials?.[index];
    if (trial) {
      row.dataset.trial = trial.name;
      const swatch = colors && createSwatch(colors.get(trial) ?? "transparent");
      cells[0].replaceChildren(createTrialLink(trial.name, swatch, cells[0].textContent));
      if (trial.stoppedEarly) cells[headers.indexOf("status")]?.classList.add("stopped-early");
    }
    return row;
  }
}

function isNumericColumn(rows, column) {
  return rows.every(
    (row) => isMissingCell(row[column]) || !Number.isNaN(getCellNumber(row[column])),
  );
}
