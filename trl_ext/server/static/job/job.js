// A job's screen: what went wrong comes first, then what it made, then how it ran.

import { addressesOf, get, post, request } from "../shared/api.js";
import { linkTo } from "../shared/catalog.js";
import { curves } from "../shared/curves.js";
import { alertLine, button, every, fill, h, link, row } from "../shared/dom.js";
import { follow } from "../shared/events.js";
import { dotted, when } from "../shared/format.js";
import { badge, formFor, hasOutput, isUnfinished, kindOf } from "../shared/jobs.js";
import { attempt, complain } from "../shared/messages.js";
import { fileList, pushForm, settings } from "./details.js";
import { logView } from "./log.js";
import { modelPanel } from "./model.js";
import { progressView } from "./progress.js";
import { result } from "./result.js";
import { synthesisedRows } from "./rows.js";
import { samples } from "./samples.js";
import { budgetForm, failure, warningsView } from "./trouble.js";

const REPORTED = ["run.json", "evaluation.json", "benchmarks.json", "comparison.json"];

export async function jobScreen({ subject: id, query, signal, remember, reload }) {
  const job = await get(`/jobs/${id}`);
  const isLive = isUnfinished(job.status);
  const [address, files] = await Promise.all([addressesOf(job.id, signal), isLive ? {} : get(`/jobs/${id}/files`)]);
  const [alert, status, charts, log] = [
    alertLine(),
    h("span", { role: "status" }, badge(job)),
    curves(signal),
    logView(address, signal),
  ];
  const [warnings, progress, drawn] = [warningsView(job), progressView(job), job.kind === "train" && samples(job)];

  follow(id, signal, {
    lost: (error) => {
      fill(status, h("span", { class: "unknown" }, "unknown"));
      complain(alert, error);
    },
    log: log.add,
    metrics: (line) => charts.add(line.run ?? "", line),
    progress: progress.show,
    status: (now) => (isUnfinished(now.status) === isLive ? fill(status, badge({ ...job, ...now })) : reload()),
  });
  if (isLive)
    every(3000, signal, () => Promise.allSettled([drawn && drawn.refresh(), get(`/jobs/${id}`).then(warnings.show)]));

  const inputs = [job.model, ...job.data].filter(Boolean).map(linkTo);
  return [
    h(
      "div",
      { class: "stack tight" },
      row(h("h1", {}, job.title), status),
      h("small", { class: "text" }, dotted(kindOf(job), ...inputs, when(job.created))),
    ),
    row(actions(job, files, address, alert, reload)),
    alert,
    job.error && failure(job),
    warnings.node,
    job.status === "stopped" && budgetForm(job, reload),
    progress.node,
    hasOutput(job) && job.result && result(job, files, address),
    job.models.length > 0 && modelPanel(job, address, query, remember, signal),
    charts.node,
    drawn && drawn.node,
    job.kind === "synth" && ("rows.jsonl" in files || "dropped.jsonl" in files) && synthesisedRows(job, address),
    log.node,
    h("section", { class: "folds" }, settings(job), fileList(files, address), pushForm(job)),
  ];
}

function actions(job, files, address, alert, reload) {
  const act = (label, action, attributes) => button(label, attempt(alert, action), attributes);
  const remove = async () => {
    if (!confirm(`Delete ${job.title} and all its files?`)) return;
    await request("DELETE", `/jobs/${job.id}`);
    location.hash = "/jobs";
  };
  const isAllInThePanel = job.models.length > 0 && job.kind !== "compare";
  return [
    ["held", "failed", "cancelled"].includes(job.status) &&
      act("Resume", () => post(`/jobs/${job.id}/resume`).then(reload)),
    link("Run again", formFor(job.kind, { from: job.id })),
    job.kind === "train" && link("Overlay", `#/compare/${job.id}`, { title: "Lay other runs over this one" }),
    REPORTED.some((name) => name in files) && link("Report", address("report"), { target: "_blank" }),
    Object.keys(files).length > 0 && !isAllInThePanel && link("Download files", address("download")),
    isUnfinished(job.status)
      ? act("Cancel", () => post(`/jobs/${job.id}/cancel`), { class: "danger end" })
      : act("Delete", remove, { class: "danger end" }),
  ];
}
