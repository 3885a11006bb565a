import { KINDS, addressesOf, follow, get, hasOutput, isUnfinished, post, request, titleOf } from "./api.js";
import { chat } from "./chat.js";
import { curves } from "./curves.js";
import { alertLine, attempt, badge, every, facts, field, fill, h, number, section, size, table, when } from "./dom.js";
import { samples, synthesisedRows } from "./rows.js";

const LOG_LINES = 2000;

export async function jobView({ subject: id, signal, reload }) {
  const job = await get(`/jobs/${id}`);
  const address = await addressesOf(job.id, signal);
  const [alert, charts, drawn] = [alertLine(), curves(signal), samples(job)];
  const [status, progress] = [h("span", { role: "status" }, badge(job)), h("section", { class: "stack", hidden: true })];
  const log = h("pre", { tabindex: 0, "aria-label": "Log" });
  const [lines, warnings] = [[], h("section", { class: "warnings stack", "aria-label": "Warnings" })];
  const showWarnings = (now) => fill(warnings, now.warnings.map((text) => h("p", { class: "text" }, text)));
  showWarnings(job);

  follow(id, signal, {
    lost: () => (alert.textContent = "The server no longer sends this job's events. Reload the page."),
    log: (line) => lines.push(line),
    metrics: (line) => charts.add(line.run ?? "", line),
    progress: (now) => showProgress(progress, now, job),
    status: (now) => {
      fill(status, badge({ ...job, status: now.status }));
      if (isUnfinished(now.status) !== isUnfinished(job.status)) reload();
    },
  });
  every(300, signal, () => {
    if (!lines.length) return;
    const isAtEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 8;
    log.append(...lines.splice(0).slice(-LOG_LINES).map((line) => `${line}\n`));
    while (log.childNodes.length > LOG_LINES) log.firstChild.remove();
    if (isAtEnd) log.scrollTop = log.scrollHeight;
  });
  if (job.kind === "train") await drawn.refresh();
  const refresh = () => Promise.allSettled([drawn.refresh(), get(`/jobs/${id}`).then(showWarnings)]);
  if (job.kind === "train" && isUnfinished(job.status)) every(3000, signal, refresh);

  const [isDone, hasModel] = [hasOutput(job), ["train", "export"].includes(job.kind)];
  const files = isUnfinished(job.status) ? {} : await get(`/jobs/${id}/files`);
  return [
    h("div", { class: "row" }, h("h1", {}, titleOf(job)), status, h("div", { class: "row end" }, actions(job, files, address, alert, reload))),
    h("small", {}, [KINDS[job.kind], job.method, when(job.created)].filter(Boolean).join(" · "), job.needs.map(dependency)),
    alert,
    job.error && h("section", {}, h("p", { class: "error" }, job.error)),
    warnings,
    job.status === "stopped" && budgetForm(job, reload),
    progress,
    isDone && outcome(job.result ?? {}),
    charts.node,
    drawn.node,
    job.kind === "synth" && "rows.jsonl" in files && (await synthesisedRows(job, address)),
    isDone && hasModel && job.method !== "reward" && chat(job),
    section("Command", h("pre", { tabindex: 0 }, job.command.split(/(?<= )(?=--)/).map((flag) => h("span", { class: "flag" }, flag)))),
    section("Log", log),
    Object.keys(files).length > 0 && fileList(files, address),
    isDone && (hasModel || job.kind === "synth") && pushForm(job),
  ];
}

const dependency = (id) => [" · uses ", h("a", { href: `#/job/${id}` }, id.slice(0, 6))];

function actions(job, files, address, alert, reload) {
  const button = (label, action) => h("button", { onclick: attempt(alert, action) }, label);
  const link = (label, href, attributes) => h("a", { class: "button", href, ...attributes }, label);
  const remove = async () => {
    if (!confirm(`Delete ${titleOf(job)} and all its files?`)) return;
    await request("DELETE", `/jobs/${job.id}`);
    location.hash = "/jobs";
  };
  const next = {
    train: [link("Evaluate", `#/new/eval?model=${job.output}`), link("Export", `#/new/export?model=${job.output}`)],
    synth: link("Train on it", `#/new/train?method=sft&dataset_name=${job.output}/sft`),
  };
  return [
    ["held", "failed", "cancelled"].includes(job.status) && button("Resume", () => post(`/jobs/${job.id}/resume`).then(reload)),
    hasOutput(job) && next[job.kind],
    ["run.json", "evaluation.json", "comparison.json"].some((name) => name in files) &&
      link("Report", address("report"), { target: "_blank" }),
    Object.keys(files).length > 0 && link("Download", address("download"), { class: "button primary" }),
    isUnfinished(job.status) ? button("Cancel", () => post(`/jobs/${job.id}/cancel`)) : button("Delete", remove),
  ];
}

function budgetForm(job, reload) {
  const [alert, spent] = [alertLine(), job.config.token_budget];
  const budget = h("input", { type: "number", min: spent + 1, value: 2 * spent, placeholder: "No limit" });
  const resume = attempt(alert, () => post(`/jobs/${job.id}/resume`, { token_budget: budget.value ? Number(budget.value) : null }).then(reload));
  const help = `In all, with the ${number(spent)} that are spent. No saved call is paid for twice.`;
  const parts = [h("div", { class: "grid" }, field("Token budget", budget, help)), alert, h("div", {}, h("button", {}, "Resume"))];
  return section("Go on", h("form", { class: "stack", onsubmit: resume }, parts));
}

function showProgress(node, { done, total, unit, tokens, seconds_left: left, stages }, job) {
  const notes = [`${done} of ${total} ${unit}`, tokens && `${number(tokens)} tokens`];
  notes.push(left && isUnfinished(job.status) && `about ${Math.ceil(left / 60)} min left`);
  const reasons = (stage) => Object.entries(stage.dropped).map(([reason, count]) => h("div", {}, `${count}: ${reason}`));
  node.hidden = false;
  fill(
    node,
    h("div", {}, notes.filter(Boolean).join(" · "), h("progress", { value: done, max: total, "aria-label": "Progress" })),
    stages && table(["Stage", "Kept", "Dropped"], stages.map((stage) => [stage.name, stage.kept, reasons(stage)])),
  );
}

function outcome({ measures, ranking, rank_by: measure, notes = [], ...rest }) {
  const figure = (it) => (it?.mean == null ? "" : number(it.mean) + (it.low == null ? "" : ` (${number(it.low)} to ${number(it.high)})`));
  const gap = (it) => figure(it && { mean: it.mean }) + (it?.within_noise ? ", within noise" : "");
  const headline = Object.entries(rest).filter(([name]) => /^(train_loss|eval_(loss|reward)|train_runtime|logit_error|calls|kept)$/.test(name));
  return section(
    "Result",
    measures && table(["Measure", "Model", "Base", "Change"], Object.entries(measures).map(([name, it]) => [name, figure(it), figure(it.base), gap(it.change)])),
    ranking && table(["Method", measure, "Against the best"], ranking.map((it) => [it.label, figure(it.measures[measure]), gap(it.against_best)])),
    facts(Object.fromEntries(headline.map(([name, value]) => [name, value == null ? null : number(value)]))),
    notes.map((text) => h("p", {}, text)),
  );
}

function fileList(files, address) {
  const rows = Object.entries(files).map(([name, bytes]) => [h("a", { href: address(`files/${name}`) }, name), size(bytes)]);
  return h("section", {}, h("details", {}, h("summary", {}, `Files (${rows.length})`), table(["Name", "Size"], rows)));
}

function pushForm(job) {
  const [alert, note] = [alertLine(), h("span", { role: "status" })];
  const [repository, token] = [h("input", { required: true, placeholder: "owner/name" }), h("input", { type: "password", autocomplete: "off" })];
  const push = attempt(alert, async () => {
    note.textContent = "Pushing…";
    const body = { repo_id: repository.value.trim(), hf_token: token.value || null };
    const { repo_url: url } = await post(`/jobs/${job.id}/push`, body).finally(() => fill(note));
    note.textContent = `It is at ${url}`;
  });
  const fields = [field("Repository", repository, "A new one is private."), field("Token", token, "It is not kept. Without it, the server's login is used.")];
  const form = h("form", { class: "stack", onsubmit: push }, h("div", { class: "grid" }, fields), alert, h("div", { class: "row" }, h("button", {}, "Push"), note));
  return h("section", {}, h("details", {}, h("summary", {}, "Push to the Hub"), form));
}
