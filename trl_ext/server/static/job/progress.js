// How far a job has come.

import { fill, h, table } from "../shared/dom.js";
import { count, dotted, duration, number } from "../shared/format.js";
import { isUnfinished } from "../shared/jobs.js";
import { message } from "../shared/messages.js";

export function progressView(job) {
  const node = h("section", { class: "stack", hidden: true, "aria-label": "Progress" });

  function show({ done, total, unit, tokens, seconds_left: left, stages }) {
    node.hidden = done == null || (job.status === "completed" && !stages);
    if (node.hidden) return;
    const notes = [`${number(done)}${total ? ` of ${number(total)}` : ""} ${unit}`, tokens && count(tokens, "token")];
    notes.push(left && isUnfinished(job.status) && `about ${duration(left)} left`);
    const reasons = (stage) =>
      Object.entries(stage.dropped).map(([reason, rows]) => h("div", {}, `${number(rows)}: `, message(reason)));
    fill(
      node,
      h("div", {}, dotted(...notes), total && h("progress", { value: done, max: total, "aria-label": "Done" })),
      stages &&
        table(
          ["Stage", "Kept", "Dropped"],
          stages.map((stage) => [stage.name, stage.kept, reasons(stage)]),
        ),
    );
  }
  return { node, show };
}
