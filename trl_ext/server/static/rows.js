import { get } from "./api.js";
import { alertLine, attempt, fill, h, number, section, transcript } from "./dom.js";

const PAGE = 10;

/** An online run's latest completions. */
export function samples(job) {
  const list = h("div", { class: "stack" });
  const node = section("Samples", list);
  node.hidden = true;
  const card = (sample) =>
    h(
      "div",
      { class: "pair" },
      h("p", { class: "text soft" }, transcript(sample.prompt)),
      h(
        "div",
        {},
        h("small", {}, `Step ${sample.step}`, sample.reward != null && ` · reward ${number(sample.reward)}`),
        h("p", { class: "text" }, transcript(sample.completion)),
      ),
    );

  async function refresh() {
    const { rows } = await get(`/jobs/${job.id}/rows/completions?limit=4`);
    node.hidden = !rows.length;
    fill(list, rows.map(card));
  }
  return { node, refresh };
}

export async function synthesisedRows(job, address) {
  const names = Object.fromEntries((await get("/uploads")).map((upload) => [upload.path, upload.name]));
  const [alert, list, place] = [alertLine(), h("div", { class: "stack" }), h("small", { role: "status" })];
  const choices = [h("option", { value: "rows" }, "Kept"), h("option", { value: "dropped" }, "Dropped")];
  const which = h("select", { "aria-label": "Which rows", onchange: attempt(alert, () => turnTo(0)) }, choices);
  const [back, on] = [["Previous", -PAGE], ["Next", PAGE]].map(([label, by]) => h("button", { onclick: attempt(alert, () => turnTo(offset + by)) }, label));
  const notes = (...parts) => h("small", {}, parts.filter(Boolean).join(" · "));
  const card = (row) =>
    h(
      "div",
      { class: "pair" },
      h(
        "div",
        {},
        h("p", { class: "text" }, h("b", {}, row.question)),
        h("p", { class: "text" }, row.answer),
        notes(row.reason && `${row.stage}: ${row.reason}`, row.agreement && `${Math.round(100 * row.agreement)}% agreement`, row.difficulty),
      ),
      h(
        "div",
        {},
        notes(names[row.file] ?? row.file, row.page && `page ${row.page}`, row.dataset, row.licence),
        row.image && h("div", {}, h("img", { src: address(`files/${row.image}`), alt: "The row's image", height: 160 })),
        h("p", { class: "text soft" }, row.passage),
      ),
    );
  let offset;

  async function turnTo(start) {
    const { rows, total } = await get(`/jobs/${job.id}/rows/${which.value}?limit=${PAGE}&offset=${(offset = start)}`);
    fill(list, rows.map(card));
    place.textContent = total ? `${start + 1} to ${start + rows.length} of ${total}` : "None";
    [back.disabled, on.disabled] = [start === 0, start + PAGE >= total];
  }
  if (job.result?.kept === 0) which.value = "dropped";
  await turnTo(0);
  return section("Rows", h("div", { class: "stack" }, h("div", { class: "row" }, which, back, on, place), alert, list));
}
