// Runs laid over one another.

import { get } from "../shared/api.js";
import { nameOf } from "../shared/catalog.js";
import { curves } from "../shared/curves.js";
import { field, h, section, table } from "../shared/dom.js";
import { follow } from "../shared/events.js";
import { asText, number, when } from "../shared/format.js";
import { picker } from "../shared/picker.js";

export async function overlayScreen({ subject = "", signal, remember, reload }) {
  const ids = subject.split(",").filter(Boolean);
  const [{ jobs: runs }, ...jobs] = await Promise.all([
    get("/jobs?kind=train&limit=1000"),
    ...ids.map((id) => get(`/jobs/${id}`)),
  ]);
  const labels = jobs.map(({ title }, place) =>
    jobs.findIndex((it) => it.title === title) === place ? title : `${title} (${place + 1})`,
  );
  const charts = curves(signal, labels);
  for (const [place, job] of jobs.entries()) {
    follow(job.id, signal, { metrics: (line) => charts.add(labels[place], line) }, { wait: false });
  }

  const choice = picker({
    items: () => runs.map((run) => ({ path: run.id, name: run.title, detail: `${run.method}, ${when(run.created)}` })),
    chosen: ids,
    isMultiple: true,
    onchange: (chosen) => {
      remember(`/compare/${chosen}`);
      reload();
    },
  });
  const help = [
    "Each method has its own loss. To rank methods, ",
    h("a", { href: "#/new/compare" }, "compare them on held-out rows"),
    ".",
  ];
  const headings = () => jobs.map((job, place) => h("a", { href: `#/job/${job.id}` }, labels[place]));
  const settings = differences(
    jobs.map((job) => ({ method: job.method, ...job.config })),
    "default",
  );
  const results = differences(
    jobs.map((job) => ({ status: job.status, ...job.result, warnings: job.warnings.join(" "), output_dir: "" })),
    "",
  );
  return [
    h("h1", {}, "Runs side by side"),
    h("section", {}, field("Runs", choice, help)),
    charts.node,
    settings.length > 0 && section("Settings that differ", table(["Setting", ...headings()], settings, "even")),
    results.length > 0 && section("Results that differ", table(["Result", ...headings()], results, "even")),
  ];
}

function differences(records, absent) {
  const text = (value) => (typeof value === "number" ? number(value) : nameOf(asText(value)));
  const cell = (value) => (value === undefined ? absent : [value].flat().map(text).join(", "));
  const rows = [...new Set(records.flatMap(Object.keys))].map((name) => [name, ...records.map((it) => cell(it[name]))]);
  return rows.filter(([, ...cells]) => new Set(cells).size > 1);
}
