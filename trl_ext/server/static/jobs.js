import { KINDS, follow, get, titleOf } from "./api.js";
import { curves } from "./curves.js";
import { alertLine, attempt, badge, every, fill, h, number, section, table, when } from "./dom.js";

const PAGE = 50;

export async function jobsView({ query, signal }) {
  const [offset, chosen, alert, list] = [Number(query.get("offset")), new Set(), alertLine(), h("section", { class: "jobs" })];
  const compare = h("button", { disabled: true, onclick: () => (location.hash = `/compare/${[...chosen]}`) }, "Compare chosen runs");
  let shown;

  function choose(job, isChosen) {
    chosen[isChosen ? "add" : "delete"](job.id);
    compare.disabled = chosen.size < 2;
  }

  const cells = (job) => [
    job.kind === "train" &&
      h("input", {
        type: "checkbox",
        id: `choose-${job.id}`,
        "aria-label": `Choose ${titleOf(job)}`,
        checked: chosen.has(job.id),
        onchange: (event) => choose(job, event.target.checked),
      }),
    [h("a", { href: `#/job/${job.id}`, id: `open-${job.id}` }, titleOf(job)), job.warnings.map((text) => h("small", { class: "warning text" }, text))],
    [badge(job), job.progress && h("small", {}, ` ${job.progress.done} of ${job.progress.total}`)],
    KINDS[job.kind] + (job.method ? `, ${job.method}` : ""),
    h("small", {}, when(job.created)),
  ];

  async function refresh() {
    const { jobs, total } = await get(`/jobs?limit=${PAGE}&offset=${offset}`);
    if (shown === (shown = JSON.stringify(jobs))) return;
    const focused = document.activeElement.id;
    const pager = (to, label) => to >= 0 && to < total && h("a", { href: `#/jobs?offset=${to}`, id: label }, label);
    const empty = h("p", {}, "No jobs yet. ", h("a", { href: "#/data" }, "Upload a file"), " to begin.");
    const pages = h("div", { class: "row" }, pager(offset - PAGE, "Newer"), pager(offset + PAGE, "Older"));
    fill(list, total ? [table(["", "Name", "Status", "Kind", "Created"], jobs.map(cells)), pages] : empty);
    document.getElementById(focused)?.focus();
  }

  await refresh();
  every(2000, signal, attempt(alert, refresh));
  return [h("div", { class: "row" }, h("h1", {}, "Jobs"), h("span", { class: "end" }, compare)), alert, list];
}

export async function comparisonView({ subject, signal }) {
  const jobs = await Promise.all(subject.split(",").map((id) => get(`/jobs/${id}`)));
  const [charts, titles] = [curves(signal), jobs.map(titleOf)];
  const labels = titles.map((title, place) => (titles.indexOf(title) === place ? title : `${title} (${place + 1})`));
  jobs.forEach((job, place) => ["held", "queued"].includes(job.status) || follow(job.id, signal, { metrics: (line) => charts.add(labels[place], line) }));
  const values = jobs.map((job) => ({ method: job.method, status: job.status, ...job.config, ...job.result, warnings: job.warnings.join(" "), output_dir: null }));
  const text = (value) => (typeof value === "number" ? number(value) : String(value ?? ""));
  const rows = [...new Set(values.flatMap(Object.keys))].map((name) => [name, ...values.map((it) => text(it[name]))]);
  const headings = jobs.map((job, place) => h("a", { href: `#/job/${job.id}` }, labels[place]));
  return [
    h("h1", {}, "Runs side by side"),
    h("p", { class: "soft" }, "Each method has its own loss. To rank methods, ", h("a", { href: "#/new/compare" }, "compare them on held-out rows"), "."),
    charts.node,
    section("Where they differ", table(["", ...headings], rows.filter(([, ...cells]) => new Set(cells).size > 1))),
  ];
}
