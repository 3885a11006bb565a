import { KINDS, get, post, titleOf } from "./api.js";
import { alertLine, attempt, field, fill, h } from "./dom.js";

const REWARDS = ["gsm8k", "math", "soft_math", "mcqa", "code", "reasoning", "format"];

export async function formView({ subject: kind, query }) {
  const method = query.get("method") ?? "sft";
  const paths = [`/forms/${kind}${kind === "train" ? `?method=${encodeURIComponent(method)}` : ""}`, "/server", "/uploads", "/jobs?limit=200"];
  const [options, server, uploads, { jobs }] = await Promise.all(paths.map(get));
  const inputs = new Map(options.map((option) => [option, inputFor(option, query.get(option.name))]));
  const [alert, name, submit] = [alertLine(), h("input", { maxlength: 200 }), h("button", { class: "primary" }, "Start")];
  const filled = () => [...inputs].filter(([, input]) => input.value.trim());

  const start = attempt(alert, async () => {
    const config = Object.fromEntries(filled().map(([option, input]) => [option.name, valueOf(option, input.value.trim())]));
    submit.textContent = "Checking…";
    const body = { kind, name: name.value, config, ...(kind === "train" && { method }) };
    const job = await post("/jobs", body).finally(() => (submit.textContent = "Start"));
    location.hash = `/job/${job.id}`;
  });

  const methods = Object.entries(server.methods).map(([it, data]) => h("option", { value: it, selected: it === method }, `${it} (${data} rows)`));
  const changeMethod = ({ target }) => {
    const kept = filled().map(([option, input]) => [option.name, input.value]);
    location.hash = `/new/train?${new URLSearchParams([["method", target.value], ...kept])}`;
  };
  const fields = (wanted) => options.filter(wanted).map((option) => field(option.name, inputs.get(option), option.help));
  const isFirst = (option) => option.first || query.get(option.name);
  const others = fields((option) => !isFirst(option));
  const search = ({ target }) => others.forEach((it) => (it.hidden = !it.textContent.toLowerCase().includes(target.value.toLowerCase())));
  const form = h("form", { class: "stack", onsubmit: start });
  fill(
    form,
    h(
      "div",
      { class: "grid" },
      kind === "train" && field("method", h("select", { onchange: changeMethod }, methods)),
      fields(isFirst),
      field("name", name, "For the list of jobs."),
    ),
    others.length > 0 &&
      h(
        "details",
        {},
        h("summary", {}, `${others.length} more options`),
        h("div", { class: "stack" }, field("Find an option", h("input", { type: "search", oninput: search })), h("div", { class: "grid" }, others)),
      ),
    alert,
    h("div", {}, submit),
    suggestions(server, uploads, jobs),
  );
  const tabs = Object.entries(KINDS).map(([it, label]) => h("a", { href: `#/new/${it}`, "aria-current": it === kind && "page" }, label));
  return [h("h1", {}, "New job"), h("nav", { "aria-label": "Kinds of job" }, tabs), h("section", {}, form)];
}

function inputFor(option, given) {
  const usual = option.type === "json" && option.default ? JSON.stringify(option.default) : String(option.default ?? "");
  const attributes = { name: option.name, required: option.required, placeholder: usual, autocomplete: "off" };
  const choices = [h("option", { value: "" }, usual ? `${usual} (default)` : "default"), h("option", {}, "true"), h("option", {}, "false")];
  const input =
    option.type === "bool"
      ? h("select", { name: option.name }, choices)
      : option.type === "json" || (option.name === "task" && option.required)
        ? h("textarea", { ...attributes, rows: 2 })
        : h("input", { ...attributes, list: option.takes, title: option.type === "list" && "Several are separated by commas." });
  input.value = given ?? "";
  return input;
}

/** The server reads numbers and booleans from text, and names the field if it cannot. */
function valueOf(option, text) {
  if (option.type === "list") return text.split(",").map((item) => item.trim());
  if (option.type !== "json") return text.toLowerCase() === "none" && option.type !== "str" ? null : text;
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new Error(`\`${option.name}\` is not valid JSON: ${error.message}`);
  }
}

function suggestions(server, uploads, jobs) {
  const outputs = (kinds, parts) =>
    jobs
      .filter((job) => kinds.includes(job.kind) && !["failed", "cancelled"].includes(job.status))
      .flatMap((job) => parts.map((part) => [job.output + part, titleOf(job)]));
  const lists = {
    data: [...uploads.map((upload) => [upload.path, upload.name]), ...outputs(["synth"], ["/sft", "/prompts", "/preference"])],
    model: outputs(["train", "export"], [""]),
    reward: REWARDS.map((it) => [it]),
    endpoint: server.endpoints.map((it) => [it]),
  };
  return Object.entries(lists).map(([id, items]) => h("datalist", { id }, items.map(([value, label]) => h("option", { value, label }))));
}
