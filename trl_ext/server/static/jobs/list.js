// The list of jobs, with its search and filters.

import { get } from "../shared/api.js";
import { loadCatalog, nameOf, titleOf } from "../shared/catalog.js";
import { afterTyping, alertLine, button, every, fill, h, latest, link, row, select, table } from "../shared/dom.js";
import { count, when } from "../shared/format.js";
import { KINDS, badge, kindOf } from "../shared/jobs.js";
import { message } from "../shared/messages.js";

const PAGE = 50;
const STATUSES = ["queued", "running", "completed", "stopped", "failed", "cancelled", "held"];

export async function listScreen({ query, signal, remember }) {
  const [chosen, alert, list] = [new Set(), alertLine(), h("div", { class: "stack" })];
  const overlay = button("Overlay runs", () => (location.hash = `/compare/${[...chosen]}`), {
    disabled: true,
    title: "Tick two runs or more",
  });
  const filters = {
    search: h("input", {
      type: "search",
      class: "grow",
      value: query.get("search"),
      maxlength: 200,
      placeholder: "Name, method, model or data",
      "aria-label": "Search jobs",
      oninput: afterTyping(() => turnTo(0)),
    }),
    kind: select([["", "Any kind"], ...Object.entries(KINDS)], query.get("kind"), {
      "aria-label": "Kind",
      onchange: () => turnTo(0),
    }),
    status: select([["", "Any status"], ...STATUSES.map((it) => [it])], query.get("status"), {
      "aria-label": "Status",
      onchange: () => turnTo(0),
    }),
  };
  const load = latest(async () => {
    const page = await get(`/jobs?limit=${PAGE}&${query}`);
    if (page.jobs.some((job) => !titleOf(job.id))) await loadCatalog();
    return page;
  });
  let shown;

  function turnTo(offset) {
    const values = [...Object.entries(filters).map(([name, input]) => [name, input.value]), ["offset", offset]];
    for (const [name, value] of values) value ? query.set(name, value) : query.delete(name);
    remember();
    refresh();
  }

  function tick(job) {
    const onchange = ({ target }) => {
      chosen[target.checked ? "add" : "delete"](job.id);
      overlay.disabled = chosen.size < 2;
    };
    return h("input", {
      type: "checkbox",
      id: `choose-${job.id}`,
      "aria-label": `Choose ${job.title}`,
      checked: chosen.has(job.id),
      onchange,
    });
  }

  const clipped = (text) => text && h("span", { class: "clip", title: text }, text);
  const cells = (job) => [
    job.kind === "train" && tick(job),
    [
      h("a", { class: "clip", href: `#/job/${job.id}`, id: `open-${job.id}`, title: job.title }, job.title),
      h("small", {}, kindOf(job)),
      job.error && h("small", { class: "clamp bad" }, message(job.error)),
      job.warnings.map((text) => h("small", { class: "clamp warning" }, message(text))),
    ],
    [
      badge(job),
      job.progress?.total > 0 &&
        h("progress", {
          value: job.progress.done,
          max: job.progress.total,
          "aria-label": `${job.progress.done} of ${job.progress.total}`,
        }),
    ],
    clipped(job.model && nameOf(job.model)),
    clipped(job.data.map(nameOf).join(", ")),
    h("small", {}, when(job.created)),
  ];

  function draw({ jobs, total }) {
    const [offset, focused] = [Number(query.get("offset")), document.activeElement.id];
    const pager = (to, label) => to >= 0 && to < total && button(label, () => turnTo(to), { id: label });
    const empty = query.size
      ? "No job matches."
      : ["No jobs yet. ", h("a", { href: "#/data" }, "Upload a file"), " to begin."];
    const footer = row(
      h("small", {}, count(total, "job")),
      pager(offset - PAGE, "Newer"),
      pager(offset + PAGE, "Older"),
    );
    fill(
      list,
      total
        ? [table(["", "Name", "Status", "Model", "Data", "Created"], jobs.map(cells), "jobs"), footer]
        : h("p", { class: "empty" }, empty),
    );
    document.getElementById(focused)?.focus();
  }

  async function refresh() {
    try {
      const page = await load();
      if (shown !== (shown = JSON.stringify([page, query.size]))) draw(page);
      fill(alert);
    } catch (error) {
      fill(alert, message(error.message));
    }
  }

  await refresh();
  every(2000, signal, refresh);
  return [
    row(
      h("h1", {}, "Jobs"),
      h("div", { class: "row end" }, overlay, link("Start a job", "#/new/train", { class: "button primary" })),
    ),
    alert,
    h("section", { class: "stack" }, h("div", { class: "row", role: "search" }, Object.values(filters)), list),
  ];
}
