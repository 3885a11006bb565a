// What all screens say about a job in the same way.

import { h } from "./dom.js";

export const KINDS = {
  train: "Train",
  synth: "Make data",
  compare: "Compare methods",
  eval: "Evaluate",
  export: "Export",
};
export const isUnfinished = (status) => ["held", "queued", "running", "cancelling"].includes(status);
export const hasOutput = (job) => job.status === "completed" || (job.status === "stopped" && job.result?.kept > 0);
export const kindOf = (job) => KINDS[job.kind] + (job.method ? `, ${job.method}` : "");

/** The address of a form with these settings. Those without a value are left out. */
export function formFor(kind, settings) {
  const pairs = Object.entries(settings).flatMap(([name, value]) =>
    [value]
      .flat()
      .filter(Boolean)
      .map((item) => [name, item]),
  );
  return `#/new/${kind}?${new URLSearchParams(pairs)}`;
}

export function badge({ status, warnings = [] }) {
  if (status === "completed" && warnings.length)
    return h("span", { class: "status warning" }, "completed with warnings");
  const known = h("span", { class: `status ${status}` }, status);
  return isUnfinished(status)
    ? [h("span", { class: "if-online" }, known), h("span", { class: "if-offline unknown" }, "unknown")]
    : known;
}
