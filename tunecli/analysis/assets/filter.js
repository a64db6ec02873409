// Parses the filter box: comparisons such as `lr<0.01`, and words to find in any column.

import { getCellNumber, getCellText } from "report/cells.js";

const OPERAND = String.raw`"[^"]*"|'[^']*'|[^\s<>=!]+`;
const TERM = new RegExp(String.raw`(${OPERAND})(?:\s*([<>=!]+)\s*(${OPERAND})?)?|[<>=!]+`, "g");
const MAX_LISTED_COLUMNS = 30;
// Each test takes the sign of the cell's value minus the operand, which is NaN if they are unordered.
const OPERATORS = new Map([
  ["<", (sign) => sign < 0],
  ["<=", (sign) => sign <= 0],
  [">", (sign) => sign > 0],
  [">=", (sign) => sign >= 0],
  ["=", (sign) => sign === 0],
  ["==", (sign) => sign === 0],
  ["!=", (sign) => sign !== 0],
]);

export class FilterError extends Error {}

/**
 * Returns a predicate on trials that is true if every term of `text` is.
 *
 * `columns` lists `{ name, getCell }`. Throws FilterError for an unknown column or a malformed term.
 */
export function parseFilter(text, columns) {
  const predicates = [];
  for (const [term, key, operator, operand] of text.matchAll(TERM)) {
    if (key === undefined) throw new FilterError(`Write a column before ${term}, as in lr<0.01.`);
    if (operator) {
      predicates.push(parseComparison(findColumn(unquote(key), columns), operator, operand));
    } else if (key.toLowerCase() !== "and") {
      const word = unquote(key).toLowerCase();
      const textColumns = columns.filter((column) => !column.isLatestMetric);
      predicates.push((trial) =>
        textColumns.some((column) =>
          getCellText(column.getCell(trial)).toLowerCase().includes(word),
        ),
      );
    }
  }
  return (trial) => predicates.every((predicate) => predicate(trial));
}

function unquote(text) {
  return text.replace(/^(["'])(.*)\1$/, "$2");
}

function normalizeName(name) {
  return name.toLowerCase().replaceAll(".", "/");
}

/** Returns the column named `key` or, failing that, the only one whose path ends with `key`. */
function findColumn(key, columns) {
  const name = normalizeName(key);
  const column =
    columns.find((column) => column.name === key) ??
    columns.find((column) => normalizeName(column.name) === name);
  if (column) return column;
  const nestedColumns = columns.filter((column) => normalizeName(column.name).endsWith(`/${name}`));
  if (nestedColumns.length === 1) return nestedColumns[0];
  const names = columns
    .slice(0, MAX_LISTED_COLUMNS)
    .map((column) => column.name)
    .join(", ");
  const ellipsis = columns.length > MAX_LISTED_COLUMNS ? ", …" : "";
  throw new FilterError(`Unknown column "${key}". The columns are: ${names}${ellipsis}`);
}

function parseComparison(column, operator, operand) {
  const test = OPERATORS.get(operator);
  if (!test) throw new FilterError(`Unknown operator ${operator}. Use <, <=, >, >=, == or !=.`);
  if (operand === undefined)
    throw new FilterError(`Write a value after ${column.name}${operator}.`);
  const text = unquote(operand).toLowerCase();
  const number = text.trim() ? Number(text) : NaN;
  if (/[<>]/.test(operator) && Number.isNaN(number)) {
    throw new FilterError(`${column.name}${operator} needs a number, not "${unquote(operand)}".`);
  }
  return (trial) => {
    const cell = column.getCell(trial);
    const cellText = getCellText(cell).toLowerCase();
    const displayedNumber = cellText.trim() ? Number(cellText) : NaN;
    // The table rounds numbers, and a value that is typed as displayed must equal its cell.
    if (cellText === text || displayedNumber === number) return test(0);
    // A trial's id is a text, such as 00003.
    const value = Number.isNaN(getCellNumber(cell)) ? displayedNumber : getCellNumber(cell);
    return test(Math.sign(value - number));
  };
}
