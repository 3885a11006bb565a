// What can be done with a job's model: its result, a checkpoint, or a run of a comparison.

import { linkTo } from "../shared/catalog.js";
import { field, fill, h, link, row, section, select } from "../shared/dom.js";
import { formFor } from "../shared/jobs.js";
import { chat } from "./chat.js";

export function modelPanel(job, address, query, remember, signal) {
  const body = h("div", { class: "stack" });
  const chosen = () => job.models.find((model) => model.path === query.get("model")) ?? job.models[0];
  let talk;

  function draw() {
    const { path, adapter_of: base } = chosen();
    const isWhole = job.kind !== "compare" && path === job.models[0].path;
    const isLanguageModel = job.method !== "reward";
    talk?.abort();
    talk = new AbortController();
    fill(
      body,
      row(
        link(base ? "Download adapter" : "Download", address("download", isWhole ? {} : { model: path }), {
          class: "button primary",
        }),
        isLanguageModel && link("Evaluate", formFor("eval", { model: path })),
        job.kind !== "export" && link("Export", formFor("export", { model: path })),
        isLanguageModel && link("Export as GGUF", formFor("export", { model: path, format: "gguf" })),
        isLanguageModel && link("Train further", formFor("train", { model_name_or_path: path })),
      ),
      base &&
        h(
          "p",
          { class: "note text" },
          "This is a LoRA adapter, which loads only on top of ",
          linkTo(base),
          ". Export it for one folder that loads by itself.",
        ),
      isLanguageModel && chat(job, path, AbortSignal.any([signal, talk.signal])),
    );
  }

  const onchange = ({ target }) => {
    query.set("model", target.value);
    remember();
    draw();
  };
  const [label, help] =
    job.kind === "compare"
      ? ["Run", "In the order of the ranking."]
      : ["Checkpoint", "The job did not finish, but this much is saved."];
  const choice = select(
    job.models.map((model) => [model.path, model.label]),
    chosen().path,
    { onchange },
  );
  draw();
  return section("Model", job.models[0].label && h("div", { class: "grid" }, field(label, choice, help)), body);
}
