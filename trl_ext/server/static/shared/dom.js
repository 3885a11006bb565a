// Elements and their common arrangements. Text only ever becomes text nodes here: no module writes HTML.

const SVG_TAGS = new Set(["svg", "path", "polyline", "circle", "text"]);

const present = (children) =>
  children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");

export function h(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...present(children));
  return node;
}

export const fill = (node, ...children) => node.replaceChildren(...present(children));
export const section = (title, ...children) =>
  h("section", { class: "stack", "aria-label": title }, h("h2", {}, title), children);
export const folded = (title, ...children) =>
  h("details", {}, h("summary", {}, title), h("div", { class: "stack" }, children));
export const row = (...children) => h("div", { class: "row" }, children);
export const link = (label, href, attributes) => h("a", { class: "button", href, ...attributes }, label);
export const button = (label, onclick, attributes) => h("button", { type: "button", onclick, ...attributes }, label);
export const waiting = (text) => h("p", { class: "waiting", role: "status" }, text);
export const alertLine = () => h("div", { class: "error", role: "alert" });

export function facts(values) {
  const known = Object.entries(values).filter(([, value]) => value != null && value !== false);
  return (
    known.length > 0 &&
    h(
      "dl",
      { class: "facts" },
      known.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))),
    )
  );
}

/** On a phone each row becomes a block, in which the cells show their headings. */
export function table(headings, rows, className = "") {
  const labels = headings.map((heading) => heading?.textContent ?? heading);
  const body = rows.map((cells) =>
    h(
      "tr",
      {},
      cells.map((cell, place) => h("td", { "data-label": labels[place] }, cell)),
    ),
  );
  const head = h(
    "tr",
    {},
    headings.map((heading) => h("th", { scope: "col" }, heading)),
  );
  return h("div", { class: "scroll" }, h("table", { class: className }, h("thead", {}, head), h("tbody", {}, body)));
}

/** `choices` are pairs of a value and its label. */
export function select(choices, chosen, attributes = {}) {
  return h(
    "select",
    attributes,
    choices.map(([value, label]) => h("option", { value, selected: value === chosen }, label ?? value)),
  );
}

let ids = 0;
export const newId = () => `id-${ids++}`;

/** `control` is an input, or an element that holds one. `aside` stands beside the label. */
export function field(label, control, help, aside) {
  const input = control.querySelector("input") ?? control;
  input.id = newId();
  if (help) input.setAttribute("aria-describedby", `${input.id}-help`);
  const [title, isBox] = [h("label", { for: input.id }, label), input.type === "checkbox"];
  return h(
    "div",
    { class: isBox ? "field box" : "field" },
    h("div", { class: "caption" }, isBox && control, title, aside),
    !isBox && control,
    help && h("small", { id: `${input.id}-help` }, help),
  );
}

export function every(milliseconds, signal, action) {
  const timer = setInterval(action, milliseconds);
  signal.addEventListener("abort", () => clearInterval(timer));
  if (signal.aborted) clearInterval(timer);
}

/** Runs `action` once the typing has paused. */
export function afterTyping(action) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(action, 250);
  };
}

/** Wraps an async function so that only its latest call gives a result or an error. The others never end. */
export function latest(load) {
  let calls = 0;
  return async (...values) => {
    const call = ++calls;
    const result = load(...values);
    await result.catch(() => {});
    return call === calls ? result : new Promise(() => {});
  };
}

/** Makes `change` to a box that scrolls, and stays at its end if the reader was there. */
export function keepingAtEnd(box, change) {
  const isAtEnd = box.scrollTop + box.clientHeight >= box.scrollHeight - 8;
  change();
  if (isAtEnd) box.scrollTop = box.scrollHeight;
}
