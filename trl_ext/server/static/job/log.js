// A job's log. Of a long one, the start and the end are shown, and the download has all.

import { every, h, keepingAtEnd, link, row } from "../shared/dom.js";
import { count } from "../shared/format.js";
import { named } from "../shared/messages.js";

const [FIRST_LINES, LAST_LINES] = [500, 1500];

const lineOf = (text) => h("span", {}, named(text), "\n");

export function logView(address, signal) {
  const [start, gap, end] = [h("span"), h("b", { class: "warning" }), h("span")];
  const box = h("pre", { tabindex: 0, "aria-label": "Log" }, start, gap, end);
  const node = h(
    "section",
    { class: "stack", hidden: true },
    row(h("h2", {}, "Log"), link("Download log", address("log"), { class: "button quiet end" })),
    box,
  );
  let [waiting, total] = [[], 0];

  function draw() {
    const lines = waiting.splice(0);
    total += lines.length;
    start.append(...lines.splice(0, FIRST_LINES - start.childNodes.length).map(lineOf));
    end.append(...lines.slice(-LAST_LINES).map(lineOf));
    while (end.childNodes.length > LAST_LINES) end.firstChild.remove();
    const hidden = total - FIRST_LINES - LAST_LINES;
    gap.textContent = hidden > 0 ? `… ${count(hidden, "line")} only in the download …\n` : "";
    node.hidden = false;
  }

  every(300, signal, () => waiting.length && keepingAtEnd(box, draw));
  return { node, add: (line) => waiting.push(line) };
}
