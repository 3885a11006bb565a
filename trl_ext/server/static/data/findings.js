// All that a data check found.

import { facts, folded, h, link, row, section } from "../shared/dom.js";
import { asText, capitalised, count, dotted, number, percent } from "../shared/format.js";
import { formFor } from "../shared/jobs.js";
import { message } from "../shared/messages.js";

export const LAYOUTS = {
  sft: { name: "Prompts with answers", method: "sft" },
  preference: { name: "Preference pairs", method: "dpo" },
  unpaired: { name: "Good and bad answers", method: "kto" },
  prompt: { name: "Prompts only", method: "grpo" },
  text: { name: "Plain text", method: "cpt" },
};
const [BAD_ROWS_IN_VIEW, LENGTH_BIAS] = [5, 0.7];
const NO_TEMPLATE =
  "These rows are plain text, so they would train without the model's chat template. A chat model needs `as_chat`.";

/** `settings` are those that the report was made with. `offers(text)` gives buttons for the mends that a text proposes. */
export function findings(report, file, settings, offers) {
  const { lengths, unit } = report;
  const notes = [...(report.lacks_template ? [NO_TEMPLATE] : []), ...report.warnings, ...doubts(report)];
  return [
    section(
      "Findings",
      facts({
        Layout: LAYOUTS[report.task].name,
        "Good rows": number(report.good_rows),
        "Bad rows": h("span", { class: report.bad_row_count > 0 && "bad" }, number(report.bad_row_count)),
        Duplicates: report.duplicates?.count,
        Contradictions: report.contradictions?.count,
        "Rows cut": report.rows_cut,
        "Longer answer wins": report.longer_answer_wins != null && percent(report.longer_answer_wins),
        "Tokens with loss": report.scored_tokens != null && number(report.scored_tokens),
        Episodes: report.episodes && `${number(report.episodes.count)}, with ${count(report.episodes.calls, "call")}`,
        "Saved by sharing": report.saved_by_sharing > 0 && percent(report.saved_by_sharing),
      }),
      lengths &&
        h(
          "small",
          {},
          `Length in ${unit}: `,
          dotted(
            `least ${number(lengths.least)}`,
            `median ${number(lengths.median)}`,
            `95% within ${number(lengths.p95)}`,
            `most ${number(lengths.most)}`,
          ),
        ),
      notes.map((text) => h("div", { class: "note row" }, h("p", { class: "text grow" }, message(text)), offers(text))),
      training(report, file, settings),
    ),
    report.bad_row_count > 0 && badRows(report, offers),
    alike("Duplicates", "These rows are the same.", report.duplicates, report),
    alike("Contradictions", "These rows prefer opposite answers.", report.contradictions, report),
    report.good_rows > 0 && firstRows(report),
  ];
}

function doubts(report) {
  const notes = Object.entries(report.notes ?? {}).map(
    ([note, rows]) =>
      `In ${count(rows, "row")}, ${note}. The first is ${placeOf(report.first_noted[note], report).toLowerCase()}.`,
  );
  return [
    report.rows_cut > 0 &&
      `The length limit cuts ${count(report.tokens_cut, "token")} from ${count(report.rows_cut, "row")}.`,
    report.longer_answer_wins >= LENGTH_BIAS &&
      `The longer answer wins ${percent(report.longer_answer_wins)} of the pairs, so a model may learn only to write more.`,
    ...notes,
  ].filter(Boolean);
}

function training(report, file, { model, split, ...settings }) {
  if (!report.good_rows)
    return h("p", { class: "bad" }, "No row can train yet. Mend the file, or say above how to read it.");
  const method = report.is_scored ? "rft" : LAYOUTS[report.task].method; // dpo does not pair scored answers
  const hasBadRows = report.bad_row_count > 0;
  const all = {
    method,
    dataset_name: file.path,
    model_name_or_path: model,
    dataset_train_split: split,
    ...settings,
    skip_bad_rows: hasBadRows,
  };
  const label = hasBadRows ? `Train on the ${count(report.good_rows, "good row")}` : "Train on it";
  return row(
    link(label, formFor("train", all), { class: "button primary" }),
    h("small", {}, `With ${method}. You can choose another method next.`),
  );
}

/** A spreadsheet counts its header and blank rows, and a job's messages do not. */
function placeOf(where, report) {
  const [place, counted] = [report.quoted[where]?.place, where.split(", row ").at(-1)];
  return place ? `Row ${place} of the sheet (data row ${counted})` : `Row ${counted}`;
}

function cells(values) {
  const entries = Object.entries(values ?? {});
  const cell = ([name, value]) =>
    h("div", {}, h("dt", {}, name), h("dd", {}, asText(value) || h("i", { class: "soft" }, "empty")));
  return entries.length > 0 && h("dl", { class: "cells" }, entries.map(cell));
}

function badRows(report, offers) {
  const card = (line) => {
    const [, where, fault] = line.match(/^(.*?, row \d+): (.*)$/s);
    return h(
      "article",
      { class: "pair" },
      h("div", {}, h("b", {}, placeOf(where, report)), h("p", { class: "text bad" }, message(capitalised(fault)), ".")),
      cells(report.quoted[where]?.cells),
    );
  };
  const [first, others] = [report.bad_rows.slice(0, BAD_ROWS_IN_VIEW), report.bad_rows.slice(BAD_ROWS_IN_VIEW)];
  const [mends, isListed] = [
    offers(report.faults.join("\n")).filter(Boolean),
    report.bad_rows.length === report.bad_row_count,
  ];
  return section(
    "Bad rows",
    mends.length > 0 && row(mends),
    first.map(card),
    others.length > 0 &&
      folded(`${isListed ? "The other" : "The next"} ${count(others.length, "row")}`, others.map(card)),
    !isListed &&
      folded(
        `All ${number(report.bad_row_count)}, by fault`,
        h("pre", { tabindex: 0 }, message(report.faults.join("\n"))),
      ),
  );
}

function alike(title, meaning, found, report) {
  const card = (example) => {
    const places = example.split(/(?<=\d) and /).reverse();
    return h(
      "article",
      { class: "pair" },
      places.map((where) => h("div", {}, h("b", {}, placeOf(where, report)), cells(report.quoted[where]?.cells))),
    );
  };
  if (!found?.count) return null;
  const more =
    found.count > found.examples.length && ` Here are the first ${found.examples.length} of ${number(found.count)}.`;
  return section(title, h("small", {}, meaning, more), found.examples.map(card));
}

function firstRows({ tokens, first_rows: rows, unit }) {
  const marked = ({ row, title, parts }) =>
    h(
      "div",
      {},
      h("small", {}, dotted(`Data row ${row}`, title)),
      h(
        "pre",
        { tabindex: 0 },
        parts.map(([text, hasLoss]) => (hasLoss ? h("mark", {}, text) : text)),
      ),
    );
  return section(
    "The first rows, as training sees them",
    unit === "tokens" && h("small", {}, "Tokens that carry loss are ", h("mark", {}, "marked like this"), "."),
    h("div", { class: "grid" }, unit === "tokens" ? tokens.map(marked) : rows.map(cells)),
  );
}
