// What a finished job found, by its kind.

import { facts, h, link, row, section, table } from "../shared/dom.js";
import { count, duration, number, percent, size } from "../shared/format.js";
import { formFor } from "../shared/jobs.js";
import { message } from "../shared/messages.js";

const LAYOUTS = {
  sft: ["Questions with answers", "sft"],
  prompts: ["Prompts for rewards", "grpo"],
  preference: ["Pairs", "dpo"],
};
const FEW_TEST_ROWS = 30;

const known = (value, format = number) => (value == null ? null : format(value));

/** The command's own tables, whose digits tell the figures apart. The interval in a cell is set smaller. */
function figures([headings, ...rows]) {
  const cell = (text) =>
    String(text)
      .split(/(?= \([^()]* to [^()]*\)|, within noise)/)
      .map((part, place) => (place ? h("small", {}, part) : part));
  return table(
    headings,
    rows.map((cells) => cells.map(cell)),
    "figures",
  );
}

function training({ result }) {
  return facts({
    Steps: known(result.steps),
    "Kept step": known(result.kept_step),
    "Mean loss": known(result.train_loss),
    "Held-out loss": known(result.eval_loss),
    "Held-out reward": known(result.eval_reward),
    Time: known(result.train_runtime, duration),
  });
}

function evaluation({ result }) {
  const outcomes = Object.entries(result.outcomes ?? {}).map(([name, rows]) => `${rows} ${name}`);
  return [
    (result.tables ?? [plainMeasures(result)]).map(figures),
    outcomes.length > 0 && h("p", {}, `The judge: ${outcomes.join(", ")}.`),
    h("small", {}, "With 95% intervals."),
  ];
}

function comparison({ result }) {
  return [h("p", { class: "lead" }, message(result.verdict)), (result.tables ?? [plainRanking(result)]).map(figures)];
}

// The first release stored figures without tables.
const mean = (figure) => known(figure?.mean) ?? "";
const gap = (figure) => mean(figure) + (figure?.within_noise ? ", within noise" : "");
const plainMeasures = ({ measures }) => [
  ["Measure", "Model", "Base", "Change"],
  ...Object.entries(measures).map(([name, it]) => [name, mean(it), mean(it.base), gap(it.change)]),
];
const plainRanking = ({ ranking, rank_by: by }) => [
  ["Method", by, "Against the best", "Against the base"],
  ...ranking.map((it) => [it.label, mean(it.measures[by]), gap(it.against_best), gap(it.against_base)]),
];

function synthesis({ result, output }) {
  const rowsIn = (layout, split) =>
    Object.entries(result.files).find(([name]) => name.startsWith(`${layout}/${split}.`))?.[1] ?? 0;
  const made = Object.entries(LAYOUTS).filter(([layout]) => rowsIn(layout, "train"));
  const cells = ([layout, [name, method]]) => [
    name,
    number(rowsIn(layout, "train")),
    number(rowsIn(layout, "test")),
    link(`Train with ${method}`, formFor("train", { method, dataset_name: `${output}/${layout}` })),
  ];
  const tested = rowsIn("sft", "test");
  return [
    facts({
      "Rows kept": known(result.kept),
      Calls: known(result.calls),
      "Unreadable replies": result.unreadable_replies || null,
    }),
    made.length > 0 && table(["Layout", "To train on", "To test on", ""], made.map(cells)),
    tested > 0 &&
      tested < FEW_TEST_ROWS &&
      h(
        "small",
        {},
        message(
          `With ${count(tested, "test row")}, only a large change can be measured. Raise \`rows\` or \`test_share\` for more.`,
        ),
      ),
    result.notes.map((text) => h("p", { class: "text" }, message(text))),
  ];
}

function exported({ result }, files, address) {
  const gguf = Object.keys(files).find((name) => name.endsWith(".gguf"));
  const nats = (value) => `${number(value)} nats a token`;
  const margin = result.survived_margin >= 0.005 ? ` ± ${percent(result.survived_margin)}` : "";
  return [
    facts({
      "Training that survived": known(result.survived, (share) => percent(share) + margin),
      "Training moved it by": known(result.training_change, nats),
      "Rounding moved it by": known(result.rounding_error, nats),
      "Error of its logits": result.rounding_error == null && known(result.logit_error),
    }),
    result.survived == null && result.summary && h("p", {}, message(result.summary)),
    gguf && [
      row(
        link(`Download GGUF (${size(files[gguf])})`, address(`files/${gguf}`), { class: "button primary" }),
        link("Download Modelfile", address("files/Modelfile")),
      ),
      h("small", {}, "With both files in one folder, run either of these:"),
      h("pre", { tabindex: 0 }, `llama-server -m ${gguf}\nollama create NAME -f Modelfile`),
      result.reply && [
        h("small", {}, "In the check, llama.cpp gave this reply:"),
        h("p", { class: "text sample" }, result.reply),
      ],
    ],
  ];
}

const BY_KIND = { train: training, eval: evaluation, compare: comparison, synth: synthesis, export: exported };

export const result = (job, files, address) => section("Result", BY_KIND[job.kind](job, files, address));
