// What went wrong in a job, with the ways to go on.

import { optionsOf } from "../form/form.js";
import { proposal } from "../form/values.js";
import { post } from "../shared/api.js";
import { alertLine, field, fill, h, link, row, section } from "../shared/dom.js";
import { number } from "../shared/format.js";
import { formFor } from "../shared/jobs.js";
import { attempt, message, settingsIn } from "../shared/messages.js";

/** The error, and for each setting that it names, a form in which that is the one to change. */
export function failure(job) {
  const offers = row();
  const offer = (options) =>
    settingsIn(
      job.error,
      options.map((it) => it.name),
    ).map(([name, proposed]) => {
      const value = proposal(
        options.find((it) => it.name === name),
        proposed,
        job.config[name],
      );
      const label = value
        ? `Run again with ${name}${value === "true" ? "" : ` ${value}`}`
        : `Run again with another ${name}`;
      return link(label, formFor(job.kind, { from: job.id, change: name, [name]: value }));
    });
  optionsOf(job.kind, job.method ?? job.config.methods?.join()).then(
    (options) => fill(offers, offer(options)),
    () => {},
  );
  return h(
    "section",
    { class: "failure stack", "aria-label": "Error" },
    h("p", { class: "text" }, message(job.error)),
    offers,
  );
}

export function warningsView(job) {
  const node = h("section", { class: "warnings stack", "aria-label": "Warnings" });
  let shown;

  function show({ warnings, logged_warnings: logged }) {
    const all = [...warnings, ...logged];
    if (shown !== (shown = all.join()))
      fill(
        node,
        all.map((text) => h("p", { class: "text" }, message(text))),
      );
  }
  show(job);
  return { node, show };
}

export function budgetForm(job, reload) {
  const [alert, spent] = [alertLine(), job.config.token_budget];
  const budget = h("input", { type: "number", min: spent + 1, value: 2 * spent, placeholder: "No limit" });
  const resume = attempt(alert, () =>
    post(`/jobs/${job.id}/resume`, { token_budget: budget.value ? Number(budget.value) : null }).then(reload),
  );
  const help = `In all, with the ${number(spent)} that are spent. No saved call is paid for twice.`;
  const parts = [
    h("div", { class: "grid" }, field("Token budget", budget, help)),
    alert,
    row(h("button", { class: "primary" }, "Resume")),
  ];
  return section("Go on", h("form", { class: "stack", onsubmit: resume }, parts));
}
