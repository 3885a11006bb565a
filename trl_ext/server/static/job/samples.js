// The completions of an online run, with what each earned.

import { h, section, select } from "../shared/dom.js";
import { asText, dotted, number } from "../shared/format.js";
import { pager } from "./pager.js";

const PAGE = 8;
const ORDERS = [
  ["newest", "Newest first"],
  ["oldest", "Oldest first"],
  ["best", "Highest reward"],
  ["worst", "Lowest reward"],
];

export function samples(job) {
  const filters = {
    search: h("input", {
      type: "search",
      class: "grow",
      maxlength: 200,
      placeholder: "Search samples",
      "aria-label": "Search samples",
    }),
    table: select(
      [
        ["completions", "Training"],
        ["eval_completions", "Held out"],
      ],
      "",
      { "aria-label": "Which samples" },
    ),
    order: select(ORDERS, "", { "aria-label": "Order" }),
    stop_reason: select(
      [
        ["", "Any ending"],
        ["stop", "Finished"],
        ["length", "Cut off"],
      ],
      "",
      { "aria-label": "Ending" },
    ),
    step: h("input", { type: "number", min: 0, class: "short", placeholder: "Step", "aria-label": "Step" }),
  };
  const pages = pager(job, filters, groups, PAGE);
  const node = section("Samples", pages.nodes);
  const refresh = async () => (await pages.refresh()) && (node.hidden = false);
  node.hidden = true;
  refresh();
  return { node, refresh };
}

const placeOf = ({ step, set = "eval" }) => `Step ${step}${set === "eval" ? "" : `, ${set}`}`;

/** Neighbours that answer one prompt stand beside it together. */
function groups(rows) {
  const runs = [];
  for (const sample of rows) {
    const last = runs.at(-1)?.[0];
    if (last && placeOf(last) === placeOf(sample) && asText(last.prompt) === asText(sample.prompt))
      runs.at(-1).push(sample);
    else runs.push([sample]);
  }
  return runs.map(([first, ...others]) =>
    h(
      "article",
      { class: "pair" },
      h(
        "div",
        { class: "stack tight" },
        h("small", {}, placeOf(first)),
        h("p", { class: "text" }, asText(first.prompt)),
        first.answer != null &&
          h("p", { class: "text" }, h("small", {}, "Gold answer "), h("b", {}, asText(first.answer))),
      ),
      h("div", { class: "stack tight" }, [first, ...others].map(completion)),
    ),
  );
}

function completion(sample) {
  const score = (value) => (value == null ? "none" : typeof value === "number" ? number(value) : asText(value));
  const parts = Object.entries({ ...sample.rewards, ...sample.extra }).map(
    ([name, value]) => `${name} ${score(value)}`,
  );
  const ending = { stop: "finished", length: h("span", { class: "warning" }, "cut off") }[sample.stop_reason];
  const notes = dotted(
    sample.reward != null && h("b", {}, `reward ${number(sample.reward)}`),
    ...parts,
    sample.advantage != null && `advantage ${number(sample.advantage)}`,
    ending,
  );
  return h(
    "div",
    { class: "sample" },
    h("p", { class: "text" }, asText(sample.completion) || h("i", { class: "soft" }, "empty")),
    h("small", { class: "text" }, notes),
  );
}
