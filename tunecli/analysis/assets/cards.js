// Renders lists of cards. A card keeps its elements between renders, and with them its state:
// a chart's zoom, a table's order and page, and whether a traceback is expanded.

import { createElement, replaceChildrenIfChanged, setText } from "report/dom.js";

const cardsByContainer = new WeakMap();

/**
 * Makes `container` show a card for each truthy item of `specs`.
 *
 * A spec has a `key` that is unique in `container`, and optionally a `size` ("wide" or "small"), a
 * `title` and a `note`. Its `content` is passed to the `update` method of an instance of its
 * `component` class, which has an `element` and may have a `dispose` method.
 */
export function renderCards(container, specs) {
  const previousCards = cardsByContainer.get(container) ?? new Map();
  const specsByKey = new Map(specs.filter(Boolean).map((spec) => [spec.key, spec]));
  for (const [key, card] of previousCards) {
    if (specsByKey.has(key)) continue;
    card.component.dispose?.();
    card.element.remove();
  }
  const cards = new Map();
  for (const [key, spec] of specsByKey) {
    const card = previousCards.get(key) ?? createCard(spec);
    const nextElement = container.children[cards.size] ?? null;
    if (nextElement !== card.element) container.insertBefore(card.element, nextElement);
    card.element.className = `card ${spec.size ?? ""}`;
    setText(card.title, spec.title);
    setText(card.note, spec.note);
    card.component.update(spec.content);
    cards.set(key, card);
  }
  cardsByContainer.set(container, cards);
}

function createCard({ key, component: Component = ElementList }) {
  const title = createElement("h3");
  const note = createElement("p", { className: "note" });
  const component = new Component();
  const element = createElement("div", {}, title, note, component.element);
  element.dataset.key = key;
  return { element, title, note, component };
}

/** The default component, whose content is a list of elements. */
class ElementList {
  element = createElement("div");

  update(children = []) {
    replaceChildrenIfChanged(this.element, children.filter(Boolean));
  }
}
