// DOM helpers. Users' text enters the page only as text nodes, never as markup.

/** Returns a new element. Children that are null, undefined, false or "" are omitted. */
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

/** Sets the text of `element`, and hides it if `text` is empty. Equal text keeps its selection. */
export function setText(element, text) {
  element.hidden = !text;
  if (element.textContent !== (text || "")) element.textContent = text || "";
}

/** Replaces the children of `parent` only if their markup differs, which keeps the focus. */
export function replaceChildrenIfChanged(parent, children) {
  const isUnchanged =
    children.length === parent.children.length &&
    children.every((child, index) => child.isEqualNode(parent.children[index]));
  if (!isUnchanged) parent.replaceChildren(...children);
}

export function createSwatch(color) {
  const swatch = createElement("span", { className: "swatch" });
  swatch.style.background = color;
  return swatch;
}

/** Returns a button that opens the trial `name`. main.js handles the click. */
export function createTrialLink(name, ...children) {
  const button = createElement("button", { type: "button", className: "link" }, ...children);
  button.dataset.trial = name;
  return button;
}

/** Returns the number as the terminal shows it, with at most `digitCount` significant digits. */
export function formatNumber(number, digitCount = 5) {
  const rounded = Number(number.toPrecision(digitCount));
  const magnitude = Math.abs(rounded);
  return magnitude && (magnitude < 1e-4 || magnitude >= 1e6)
    ? rounded.toExponential()
    : String(rounded);
}
