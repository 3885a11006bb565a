// Text only ever becomes text nodes here. No module writes HTML.

const SVG_TAGS = new Set(["svg", "path", "polyline", "text"]);

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);

export function h(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...present(children));
  return node;
}

export const fill = (node, ...children) => node.replaceChildren(...present(children));
export const section = (title, ...children) => h("section", {}, h("h2", {}, title), children);
export const badge = ({ status, warnings = [] }) =>
  status === "completed" && warnings.length
    ? h("span", { class: "status warning" }, "completed with warnings")
    : h("span", { class: `status ${status}` }, status);
export const alertLine = () => h("p", { class: "error", role: "alert" });
export const facts = (values) =>
  h("dl", {}, Object.entries(values).map(([name, value]) => value != null && h("div", {}, h("dt", {}, name), h("dd", {}, value))));

export function table(headings, rows) {
  const line = (tag, cells) => h("tr", {}, cells.map((cell) => h(tag, {}, cell)));
  return h("div", { class: "scroll" }, h("table", {}, line("th", headings), rows.map((cells) => line("td", cells))));
}

let fields = 0;

export function field(label, input, help) {
  input.id = `field-${fields++}`;
  if (help) input.setAttribute("aria-describedby", `${input.id}-help`);
  return h("div", { class: "field" }, h("label", { for: input.id }, label), input, help && h("small", { id: `${input.id}-help` }, help));
}

/** An event handler that shows its failure in `alert`, and cannot be started twice at once. */
export function attempt(alert, action) {
  let isBusy = false;
  return async (event) => {
    event?.preventDefault();
    if (isBusy) return;
    isBusy = true;
    alert.textContent = "";
    try {
      await action(event);
    } catch (error) {
      alert.textContent = error.message;
    }
    isBusy = false;
  };
}

export function every(milliseconds, signal, action) {
  const timer = setInterval(action, milliseconds);
  signal.addEventListener("abort", () => clearInterval(timer));
  if (signal.aborted) clearInterval(timer);
}

export function number(value) {
  if (Number.isInteger(value)) return value.toLocaleString();
  const rounded = Number(value.toPrecision(4));
  return Math.abs(rounded) < 1e-3 ? rounded.toExponential() : String(rounded);
}

export const size = (bytes) => (bytes < 1e6 ? `${Math.ceil(bytes / 1e3)} kB` : `${(bytes / 1e6).toFixed(1)} MB`);
export const when = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
export const transcript = (text) =>
  typeof text === "string" ? text : text.map((turn) => (text.length > 1 ? `${turn.role}: ` : "") + turn.content).join("\n\n");
