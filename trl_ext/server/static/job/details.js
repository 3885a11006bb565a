// What is seldom needed, and stays folded at the foot of a job.

import { post } from "../shared/api.js";
import { linkTo } from "../shared/catalog.js";
import { alertLine, field, fill, folded, h, row, table } from "../shared/dom.js";
import { asText, size } from "../shared/format.js";
import { hasOutput } from "../shared/jobs.js";
import { attempt } from "../shared/messages.js";

export function settings(job) {
  const values = (value) => [value].flat().map((item) => h("div", { class: "text" }, linkTo(asText(item))));
  return folded(
    "Settings and command",
    table(
      ["Setting", "Value"],
      Object.entries(job.config).map(([name, value]) => [name, values(value)]),
    ),
    h(
      "pre",
      { tabindex: 0, "aria-label": "Command" },
      job.command.split(/(?<= )(?=--)/).map((flag) => h("span", { class: "flag" }, flag)),
    ),
  );
}

export function fileList(files, address) {
  const rows = Object.entries(files).map(([name, bytes]) => [
    h("a", { href: address(`files/${name}`) }, name),
    size(bytes),
  ]);
  return rows.length > 0 && folded(`Files (${rows.length})`, table(["Name", "Size"], rows));
}

export function pushForm(job) {
  if (!hasOutput(job) || !["train", "export", "synth"].includes(job.kind)) return null;
  const [alert, note] = [alertLine(), h("span", { role: "status" })];
  const [repository, token] = [
    h("input", { required: true, placeholder: "owner/name" }),
    h("input", { type: "password", autocomplete: "off" }),
  ];
  const push = attempt(alert, async () => {
    note.textContent = "Pushing…";
    const body = { repo_id: repository.value.trim(), hf_token: token.value || null };
    const { repo_url: url } = await post(`/jobs/${job.id}/push`, body).finally(() => fill(note));
    note.textContent = `It is at ${url}`;
  });
  const fields = [
    field("Repository", repository, "A new one is private."),
    field("Token", token, "It is not kept. Without it, the server's login is used."),
  ];
  return folded(
    "Push to the Hub",
    h(
      "form",
      { class: "stack", onsubmit: push },
      h("div", { class: "grid" }, fields),
      alert,
      row(h("button", {}, "Push"), note),
    ),
  );
}
