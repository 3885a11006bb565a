// The controls that say how to read a file. Each change checks it again.

import { post } from "../shared/api.js";
import { entriesFor, isInWorkspace } from "../shared/catalog.js";
import { alertLine, button, field, fill, folded, h, latest, section, select, table, waiting } from "../shared/dom.js";
import { complain, message, settingsIn } from "../shared/messages.js";
import { picker } from "../shared/picker.js";
import { LAYOUTS, findings } from "./findings.js";

const FIELDS = ["prompt", "completion", "chosen", "rejected", "messages", "label", "answer", "text", "system", "score"];
const READING = ["encoding", "split", "sample_by"];

const mappingOf = (text) =>
  new Map(
    (text ?? "")
      .split(/,(?=\s*\w+\s*=)/)
      .filter(Boolean)
      .map((pair) => pair.split(/=(.*)/s, 2)),
  );

export function dataCheck(file, { query, remember }) {
  const [alert, result, mapper] = [alertLine(), h("div", { class: "stack" }), h("div", { class: "stack" })];
  const columnsBox = folded("Which column is which", mapper);
  const asChat = h("input", { type: "checkbox", onchange: () => set("as_chat", asChat.checked && "true") });
  const given = (names) =>
    Object.fromEntries(names.filter((name) => query.get(name)).map((name) => [name, query.get(name)]));
  let columns = [];

  function set(name, value) {
    value ? query.set(name, value) : query.delete(name);
    if (name === "model") localStorage.model = value ?? "";
    remember();
    check();
  }

  function drawMapper(rows) {
    const mapping = mappingOf(query.get("columns"));
    const choice = (name) => {
      const onchange = ({ target }) => {
        target.value ? mapping.set(name, target.value) : mapping.delete(name);
        set("columns", [...mapping].map((pair) => pair.join("=")).join(","));
      };
      return field(name, select([["", "automatic"], ...columns.map((it) => [it])], mapping.get(name), { onchange }));
    };
    const written = table(
      columns,
      rows.map((row) => columns.map((name) => h("span", { class: "clamp" }, row[name]))),
      "written",
    );
    if (mapper.dataset.columns === JSON.stringify([columns, rows]) && mapper.contains(document.activeElement)) return;
    mapper.dataset.columns = JSON.stringify([columns, rows]);
    fill(mapper, written, h("div", { class: "grid narrow" }, [...new Set([...FIELDS, ...mapping.keys()])].map(choice)));
  }

  /** Buttons for the mends that a message proposes. */
  function offers(text) {
    return settingsIn(text, ["columns", "task", "as_chat"]).map(([name, value]) => {
      if (name === "as_chat") return !asChat.checked && button("Read as chat", () => set(name, "true"));
      if (name === "task")
        return value in LAYOUTS && button(`Read as ${LAYOUTS[value].name.toLowerCase()}`, () => set(name, value));
      columnsBox.open = true;
      const exists = value && [...mappingOf(value).values()].every((column) => columns.includes(column));
      return exists && button(`Use ${value}`, () => set(name, value));
    });
  }

  /** A model that cannot be loaded must not hide what is wrong with the rows. */
  const load = latest(async () => {
    const reading = { data: file.path, ...given(READING) };
    const preview = await post("/previews", reading);
    const plain = { ...reading, ...given(["task", "columns", "as_chat"]) };
    const ask = (options) =>
      post("/checks", options).then(
        (report) => ({ report }),
        (error) => ({ error }),
      );
    if (!query.get("model")) return { preview, ...(await ask(plain)) };
    const { report, error: modelError } = await ask({ ...plain, ...given(["model", "max_length"]) });
    return { preview, ...(report ? { report } : { modelError, ...(await ask(plain)) }) };
  });

  async function check() {
    [asChat.checked, layout.value] = [query.has("as_chat"), query.get("task") ?? ""];
    fill(alert);
    fill(result, waiting("Checking…"));
    const { preview, report, error, modelError } = await load().catch((error) => ({ error }));
    columns = preview?.columns ?? [];
    drawMapper(preview?.rows ?? []);
    fill(
      result,
      report &&
        findings(
          report,
          file,
          { ...given(["columns", "as_chat", ...READING]), ...(!modelError && given(["model", "max_length"])) },
          offers,
        ),
    );
    if (error) complain(alert, error, offers(error.message));
    else if (modelError) fill(alert, h("p", {}, "This was checked without the model. ", message(modelError.message)));
  }

  const last = localStorage.model;
  const stillExists = last && (!isInWorkspace(last) || entriesFor("model").some((entry) => entry.path === last));
  if (!query.has("model") && stillExists) query.set("model", last);
  const model = picker({
    items: () => entriesFor("model"),
    chosen: query.getAll("model"),
    other: "owner/name on the Hub",
    onchange: ([path]) => set("model", path),
  });
  const changing = (name) => ({ onchange: ({ target }) => set(name, target.value.trim()) });
  const text = (name, attributes) => h("input", { value: query.get(name), ...changing(name), ...attributes });
  const layout = select(
    [["", "Detect"], ...Object.entries(LAYOUTS).map(([task, { name }]) => [task, name])],
    "",
    changing("task"),
  );
  const controls = [
    field("Model", model, "Counts tokens, and shows which carry loss."),
    field("Layout", layout, "What a row is read as."),
    field(
      "Length limit",
      text("max_length", { type: "number", min: 2, placeholder: 1024 }),
      "In tokens, with a model.",
    ),
    !/\.(xlsx|parquet|arrow)$/.test(file.path) &&
      field("Encoding", text("encoding", { placeholder: "Detect" }), "Such as cp1252."),
    file.path.endsWith(".xlsx") && field("Sheet", text("split", { placeholder: "Detect" }), "The name on its tab."),
    /\.(txt|md)$/.test(file.path) &&
      field(
        "A row is a",
        select([["", "default"], ["line"], ["paragraph"], ["document"]], query.get("sample_by"), changing("sample_by")),
      ),
  ];
  check();
  return [
    section(
      "How to read it",
      h("div", { class: "grid narrow" }, controls),
      field("Read as chat", asChat, "Plain prompts and answers become turns, and get the model's chat template."),
      columnsBox,
    ),
    alert,
    result,
  ];
}
