// A table cell is its display text or, for a number, the pair [text, number].

const INFINITIES = new Map([
  ["inf", Infinity],
  ["-inf", -Infinity],
]);
const collator = new Intl.Collator("en", { numeric: true });

export function getCellText(cell) {
  return Array.isArray(cell) ? cell[0] : cell;
}

/** Returns the number in `cell`, or NaN. */
export function getCellNumber(cell) {
  return Array.isArray(cell) ? cell[1] : (INFINITIES.get(cell) ?? NaN);
}

export function isMissingCell(cell) {
  return cell === "" || cell === "nan";
}

/** Orders cells for `direction` 1 (ascending) or -1. Missing cells are last in both. */
export function compareCells(first, second, direction) {
  if (isMissingCell(first) || isMissingCell(second))
    return isMissingCell(first) - isMissingCell(second);
  const difference = getCellNumber(first) - getCellNumber(second);
  if (Number.isNaN(difference))
    return direction * collator.compare(getCellText(first), getCellText(second));
  return direction * difference;
}
