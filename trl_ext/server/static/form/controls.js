// The field of one option.

import { entriesFor } from "../shared/catalog.js";
import { field, h, select } from "../shared/dom.js";
import { message } from "../shared/messages.js";
import { picker } from "../shared/picker.js";
import { textsOf, usesPicker } from "./values.js";

const LABELS = {
  model: "Model",
  model_name_or_path: "Model",
  dataset_name: "Data",
  methods: "Methods",
  reward_funcs: "Rewards",
  teacher_model_name_or_path: "Teacher",
  learning_rate: "Learning rate",
  num_train_epochs: "Epochs",
  per_device_train_batch_size: "Batch size",
  use_peft: "LoRA",
  eval_split: "Held-out share",
  task: "Task",
  documents: "Documents",
  rows: "Rows",
  teacher: "Teacher",
  teacher_url: "Teacher's API",
  student: "Student",
  base: "Base",
  judge: "Judge",
  judge_url: "Judge's API",
  tasks: "Benchmarks",
  num_fewshot: "Examples",
  task_limit: "Documents of each",
  format: "Format",
  dtype: "Precision",
  quantize: "Quantisation",
};
const ON_THE_HUB = "owner/name on the Hub";
const OTHER = {
  model: ON_THE_HUB,
  data: ON_THE_HUB,
  template: ON_THE_HUB,
  reward: ON_THE_HUB,
  benchmark: "a task of lm-eval",
};
const AT_AN_API = ["teacher", "student", "judge"];

/** `texts` are its values now, and `onchange` gets the new ones. */
export function optionField(option, texts, onchange, server) {
  const label = (option.first && LABELS[option.name]) || option.name;
  const help = [option.help && message(option.help), ownDefaults(option)].filter(Boolean);
  const aside = [
    label.toLowerCase() !== option.name && h("code", {}, option.name),
    option.required && h("small", { class: "needed" }, "required"),
  ];
  const node = field(label, controlFor(option, texts, onchange, server), help.length > 0 && help, aside);
  node.querySelector("input, select, textarea").ariaRequired = String(option.required);
  return node;
}

/** In a comparison, an option may belong to only some methods, and each may have its own default. */
function ownDefaults({ defaults, ...option }) {
  const each = Object.entries(defaults ?? {}).map(
    ([method, value]) => `${method}: ${textsOf(option, value)[0] ?? "none"}`,
  );
  return each.length > 0 && h("span", { class: "defaults" }, `Default for ${each.join("; ")}`);
}

function controlFor(option, texts, onchange, server) {
  const usual = option.defaults
    ? "each method's own"
    : option.default == null
      ? ""
      : textsOf(option, option.default).join(", ").replace("[]", "");
  const oninput = ({ target }) => onchange([target.value.trim()].filter(Boolean));
  if (usesPicker(option)) {
    const other = AT_AN_API.includes(option.name) ? `a model at the API, or ${ON_THE_HUB}` : OTHER[option.takes];
    const items = () => itemsFor(option, server);
    return picker({
      items,
      chosen: texts,
      onchange,
      other,
      isMultiple: option.type === "list",
      placeholder: usual || "Choose",
    });
  }
  if (option.type === "bool" && typeof option.default === "boolean") {
    const toggle = ({ target }) => onchange(target.checked === option.default ? [] : [String(target.checked)]);
    return h("input", { type: "checkbox", checked: String(texts[0] ?? option.default) === "true", onchange: toggle });
  }
  const choices = option.type === "bool" ? ["true", "false"] : option.choices;
  if (choices.length) {
    const all = [...new Set([...choices, ...texts])].map((it) => [it]);
    return select([["", usual ? `${usual} (default)` : "default"], ...all], texts[0], { oninput });
  }
  const attributes = {
    placeholder: usual || (option.type === "list" && "Several, with commas"),
    autocomplete: "off",
    oninput,
  };
  const isLong = option.type === "json" || ["task", "system_prompt"].includes(option.name);
  return isLong ? h("textarea", { ...attributes, rows: 2 }, texts[0]) : h("input", { ...attributes, value: texts[0] });
}

function itemsFor({ name, takes, choices }, server) {
  if (takes === "endpoint") return server.endpoints.map((url) => ({ path: url, name: url }));
  const detail = (choice) =>
    name === "methods" ? `${server.methods[choice]} rows` : takes === "reward" ? "built in" : "";
  const uses = { reward: ["model"], template: ["template", "model"] }[takes] ?? [takes];
  return [
    ...choices.map((choice) => ({ path: choice, name: choice, detail: detail(choice) })),
    ...uses.flatMap(entriesFor),
  ];
}
