// The rows of a synthesis, each beside where it comes from.

import { nameOf } from "../shared/catalog.js";
import { h, section, select } from "../shared/dom.js";
import { dotted, percent } from "../shared/format.js";
import { message } from "../shared/messages.js";
import { pager } from "./pager.js";

const PAGE = 10;

export function synthesisedRows(job, address) {
  const keptNone = (job.result?.kept ?? job.progress?.stages?.at(-1).kept) === 0;
  const filters = {
    search: h("input", {
      type: "search",
      class: "grow",
      maxlength: 200,
      placeholder: "Search rows",
      "aria-label": "Search rows",
    }),
    table: select(
      [
        ["rows", "Kept"],
        ["dropped", "Dropped"],
      ],
      keptNone ? "dropped" : "rows",
      { "aria-label": "Which rows" },
    ),
  };
  const pages = pager(job, filters, (rows) => rows.map((row) => card(row, address)), PAGE);
  pages.open();
  return section("Rows", pages.nodes);
}

function card(row, address) {
  return h(
    "article",
    { class: "pair" },
    h(
      "div",
      { class: "stack tight" },
      row.reason && h("small", { class: "warning" }, `Dropped at ${row.stage}: `, message(row.reason)),
      row.question && [h("p", { class: "text" }, h("b", {}, row.question)), h("p", { class: "text" }, row.answer)],
      row.reply != null && [h("small", {}, "The teacher wrote:"), h("pre", { tabindex: 0 }, row.reply || "(nothing)")],
      h("small", {}, dotted(row.agreement && `${percent(row.agreement)} agreement`, row.difficulty)),
    ),
    h(
      "div",
      { class: "stack tight" },
      h(
        "small",
        {},
        dotted(
          row.file && nameOf(row.file),
          row.page && `page ${row.page}`,
          row.dataset && nameOf(row.dataset),
          row.licence,
        ),
      ),
      row.image && h("div", {}, h("img", { src: address(`files/${row.image}`), alt: "The row's image", height: 160 })),
      h("p", { class: "text soft" }, row.passage),
    ),
  );
}
