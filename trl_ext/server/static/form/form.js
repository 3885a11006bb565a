// The form of a new job. All that is typed goes into the address, which is the form's only state.

import { get, post } from "../shared/api.js";
import { nameOf, titles } from "../shared/catalog.js";
import { alertLine, button, field, fill, h, latest, link, row, waiting } from "../shared/dom.js";
import { KINDS } from "../shared/jobs.js";
import { attempt, complain, settingsIn } from "../shared/messages.js";
import { optionField } from "./controls.js";
import { optionList } from "./options.js";
import { proposal, textsOf, valueOf } from "./values.js";

const PURPOSES = {
  train: "Train a model on your rows, with one method.",
  synth: "Have a teacher model write training rows, from a task or from your documents.",
  compare: "Train with several methods on one split, and rank them on the held-out rows.",
  eval: "Measure a model against its base, on held-out rows or standard benchmarks.",
  export: "Write a model as one folder that transformers loads, or as GGUF for llama.cpp and Ollama.",
};
const METHOD_GROUPS = {
  sft: "Prompts with answers",
  text: "Plain text",
  scored: "Scored answers",
  preference: "Preference pairs",
  unpaired: "Good and bad answers",
  prompt: "Prompts only",
};
const NO_OPTIONS = ["method", "name"];
const DECIDING = { train: "method", compare: "methods", export: "format" }; // which other options there are
const FOR_FORMAT = { dtype: "safetensors", quantize: "gguf" };

export const optionsOf = (kind, method) =>
  get(`/forms/${kind}${method == null ? "" : `?${new URLSearchParams({ method })}`}`);

export async function formScreen({ subject, query, remember }) {
  const kind = Object.hasOwn(KINDS, subject) ? subject : "train";
  const [server, change] = [await get("/server"), query.get("change")];
  const earlier = query.has("from") && (await copyJob(query));
  query.delete("change");
  remember();

  const method = () => ({ train: query.get("method") ?? "sft", compare: query.getAll("methods").join() })[kind];
  const [alert, area, unused] = [
    alertLine(),
    h("div", { class: "stack" }, waiting("Loading the options…")),
    h("p", { class: "note", hidden: true }),
  ];
  const name = h("input", {
    maxlength: 200,
    value: query.get("name"),
    oninput: () => set("name", [name.value].filter(Boolean)),
  });
  const methods = kind === "train" && methodChoice(server, method(), (chosen) => set("method", [chosen]));
  const submit = h("button", { class: "primary", disabled: true }, "Start");
  const applies = ({ name }) =>
    kind !== "export" || [undefined, query.get("format") ?? "safetensors"].includes(FOR_FORMAT[name]);
  const load = latest(async () => (await optionsOf(kind, method())).filter(applies));
  let [options, list] = [[], null];

  function set(key, texts) {
    query.delete(key);
    for (const text of texts) query.append(key, text);
    remember();
    name.placeholder = proposedName(kind, query);
    if (key === DECIDING[kind]) redraw(key);
  }

  async function redraw(toFocus) {
    submit.disabled = true;
    if (toFocus === "method") fill(area, waiting("Loading the options…")); // no one is to type into the old ones
    try {
      options = await load();
    } catch (error) {
      return complain(
        alert,
        error,
        button("Try again", () => redraw(toFocus)),
      );
    }
    const hadFocus = area.contains(document.activeElement);
    const fieldOf = (option) =>
      optionField(option, query.getAll(option.name), (texts) => set(option.name, texts), server);
    list = optionList(options, fieldOf, (option) => option.first || query.has(option.name) || option.name === toFocus);
    fill(area, list.nodes);
    const idle = [...new Set(query.keys())].filter(
      (key) => ![...NO_OPTIONS, ...options.map((it) => it.name)].includes(key),
    );
    fill(unused, `Left out, as they do not apply here: ${idle.join(", ")}.`);
    [unused.hidden, submit.disabled] = [!idle.length, false];
    if (methods) methods.value = method();
    if (toFocus === DECIDING[kind]) hadFocus && list.focus(toFocus);
    else if (options.some((it) => it.name === toFocus)) list.reveal(toFocus);
  }

  /** A button for each setting that a refusal names. */
  function offers(text) {
    const mend = (key, value) => () => {
      fill(alert);
      if (value) set(key, [value]);
      if (!value) list.reveal(key);
      else if (key !== DECIDING[kind]) redraw(key);
    };
    const names = [...options.map((it) => it.name), ...(methods && text.includes("`--method ") ? ["method"] : [])];
    const buttons = settingsIn(text, names).map(([key, proposed]) => {
      const value =
        key === "method"
          ? proposed
          : proposal(
              options.find((it) => it.name === key),
              proposed,
              query.get(key),
            );
      return button(value ? `Set ${key} to ${value}` : `Go to ${key}`, mend(key, value));
    });
    const [, upload] = text.match(/uploads\/([0-9a-f]{12})/) ?? [];
    return [buttons, upload && link("Check the data", `#/data/${upload}`)].flat();
  }

  async function start() {
    const missing = options.filter((option) => option.required && !query.has(option.name));
    if (missing.length) throw new Error(`Fill in ${missing.map((option) => `\`${option.name}\``).join(" and ")}.`);
    const given = options.filter((option) => query.has(option.name));
    const config = Object.fromEntries(given.map((option) => [option.name, valueOf(option, query.getAll(option.name))]));
    submit.textContent = "Checking…";
    const body = { kind, name: name.value.trim() || name.placeholder, config, ...(methods && { method: method() }) };
    const job = await post("/jobs", body).finally(() => (submit.textContent = "Start"));
    if (submit.isConnected) location.hash = `/job/${job.id}`;
  }

  name.placeholder = proposedName(kind, query);
  redraw(change);
  const tabs = Object.entries(KINDS).map(([it, label]) =>
    h("a", { href: `#/new/${it}`, "aria-current": it === kind && "page" }, label),
  );
  const top = h(
    "div",
    { class: "grid filled" },
    methods && field("Method", methods, "Listed by the rows that they train on."),
    field("Name", name, "For the list of jobs, reports and the model's card."),
  );
  const origin = earlier && [
    " These are the settings of ",
    h("a", { href: `#/job/${earlier.id}` }, earlier.title),
    ".",
  ];
  return [
    h("h1", {}, "New job"),
    h("nav", { class: "tabs", "aria-label": "Kinds of job" }, tabs),
    h(
      "section",
      {},
      h(
        "form",
        { class: "stack", onsubmit: attempt(alert, start, offers) },
        h("p", { class: "soft" }, PURPOSES[kind], origin),
        top,
        area,
        unused,
        alert,
        row(submit),
      ),
    ),
  ];
}

/** Put the settings of the job that `from` names into `query`, where that has none of its own. */
async function copyJob(query) {
  const job = await get(`/jobs/${query.get("from")}`);
  const options = await optionsOf(job.kind, job.method ?? job.config.methods?.join());
  query.delete("from");
  if (job.method && !query.has("method")) query.set("method", job.method);
  if (job.name) query.set("name", unique(job.name.replace(/ \(\d+\)$/, "")));
  for (const option of options.filter(({ name }) => name in job.config && !query.has(name))) {
    for (const text of textsOf(option, job.config[option.name])) query.append(option.name, text);
  }
  return job;
}

function methodChoice(server, chosen, onchange) {
  const group = ([data, label]) => {
    const names = Object.keys(server.methods).filter((name) => server.methods[name] === data);
    return h(
      "optgroup",
      { label },
      names.map((name) => h("option", { selected: name === chosen }, name)),
    );
  };
  return h("select", { onchange: ({ target }) => onchange(target.value) }, Object.entries(METHOD_GROUPS).map(group));
}

function proposedName(kind, query) {
  const first = (key, before = "") => (query.get(key) ? before + nameOf(query.get(key)) : "");
  const names = {
    train: `${query.get("method") ?? "sft"}${first("dataset_name", " on ")}`,
    synth: `Rows${first("documents", " from ") || first("task", ": ").slice(0, 50)}`,
    compare: `${query.getAll("methods").join(" vs ") || "Comparison"}${first("dataset_name", " on ")}`,
    eval: `Evaluation${first("model", " of ")}`,
    export: `${query.get("format") === "gguf" ? "GGUF" : "Export"}${first("model", " of ")}`,
  };
  return unique(names[kind]);
}

function unique(name) {
  const [taken, stem] = [new Set(titles()), name.slice(0, 190)];
  let candidate = stem;
  for (let count = 2; taken.has(candidate); count++) candidate = `${stem} (${count})`;
  return candidate;
}
