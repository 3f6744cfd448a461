// Building and updating elements. Strings only ever become text nodes, never markup.

export const byId = (id) => document.getElementById(id);

/** `h("a.link", {href, onclick}, ...children)`. Attributes and children that are false or null are left out. */
export const h = (...args) => build((tag) => document.createElement(tag), ...args);
export const svg = (...args) =>
  build((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag), ...args);

function build(create, selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = create(tag);
  for (const name of classes) element.classList.add(name);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (isShown(value)) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

const isShown = (value) => value !== false && value != null;

export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (isShown(child)) element.append(child);
  return element;
}

const drawn = new WeakMap();

/**
 * Make `parent` show `items`, each `{key, version, draw}`. An element is drawn again only when its version
 * changes, so what the user has opened, typed or selected in the others stays.
 */
export function reconcile(parent, items) {
  const before = drawn.get(parent) ?? new Map();
  const after = new Map();
  const focused = [...before].find(([, { element }]) => element.contains(document.activeElement));
  for (const { key, version, draw } of items.filter(Boolean)) {
    const old = before.get(key);
    after.set(key, old && old.version === version ? old : { version, element: draw() });
  }
  drawn.set(parent, after);
  const elements = new Set([...after.values()].map(({ element }) => element));
  for (const child of [...parent.children]) if (!elements.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const element of elements) {
    if (element === next) next = next.nextElementSibling;
    else parent.insertBefore(element, next);
  }
  if (focused && !focused[1].element.isConnected) focusIn(after.get(focused[0])?.element);
}

function focusIn(element) {
  const control = "a, button, summary";
  (element?.matches(control) ? element : element?.querySelector(control))?.focus({ preventScroll: true });
}

/** Keep a pane at its end as it grows, unless the user has scrolled up. Returns a wrapper for its updates. */
export function followEnd(pane) {
  const gap = () => pane.scrollHeight - pane.scrollTop - pane.clientHeight;
  return (update, jump = false) => {
    const follows = jump || gap() < 48;
    update();
    if (follows) pane.scrollTop = pane.scrollHeight;
  };
}

/** A disclosure whose content is built when it is first opened. */
export function disclosure(selector, summary, content, isOpen = false) {
  const details = h(selector, { open: isOpen }, h("summary", {}, summary), isOpen && content());
  if (!isOpen) details.addEventListener("toggle", () => details.append(content()), { once: true });
  return details;
}
