// The uploads, and the screen of each.

import { get, request } from "../shared/api.js";
import { entriesFor } from "../shared/catalog.js";
import { alertLine, button, fill, h, link, row, section, table } from "../shared/dom.js";
import { dotted, size, when } from "../shared/format.js";
import { formFor } from "../shared/jobs.js";
import { attempt } from "../shared/messages.js";
import { dataCheck } from "./check.js";
import { upload } from "./uploading.js";

const servesAs = (file, use) => entriesFor(use).some((entry) => entry.path === file.path);
const sourceOf = (file) => ["documents", "images"].find((use) => servesAs(file, use));

export async function dataScreen(screen) {
  const uploads = await get("/uploads");
  const file = uploads.find((it) => it.id === screen.subject);
  return file ? fileScreen(file, screen) : uploadsScreen(uploads, screen);
}

function fileScreen(file, screen) {
  const source = sourceOf(file);
  const make =
    source && link("Make data from it", formFor("synth", { [source]: file.path }), { class: "button primary end" });
  const use = source
    ? "A teacher model can write questions and answers from this file."
    : "A training job can take this file as its chat_template_path.";
  return [
    h(
      "div",
      {},
      row(h("h1", {}, file.name), make),
      h("small", {}, dotted(h("a", { href: "#/data" }, "All uploads"), size(file.size), when(file.created))),
    ),
    servesAs(file, "data") ? dataCheck(file, screen) : h("section", {}, h("p", {}, use)),
  ];
}

function uploadsScreen(uploads, { signal }) {
  const [list, chosen] = [h("div", { class: "stack" }), new Map()];
  const actions = row();

  async function send(files) {
    const stored = await Promise.all(upload(files));
    if (stored.length === 1 && stored[0] && !signal.aborted) location.hash = `/data/${stored[0].id}`;
  }

  const refresh = async () => draw(await get("/uploads"));

  function drawActions() {
    const files = [...chosen.values()];
    const [paths, all] = [
      files.map((it) => it.path),
      (use) => files.length > 0 && files.every((it) => servesAs(it, use)),
    ];
    const source = ["documents", "images"].find(all);
    fill(
      actions,
      all("data") && link("Train on these", formFor("train", { dataset_name: paths })),
      source && link("Make data from these", formFor("synth", { [source]: paths })),
      !all("data") && !source && h("small", {}, "Tick several files of one kind to use them in one job."),
    );
  }

  function cells(file) {
    const alert = alertLine();
    const remove = attempt(alert, async () => {
      if (!confirm(`Delete ${file.name}?`)) return;
      await request("DELETE", `/uploads/${file.id}`);
      chosen.delete(file.id);
      await refresh();
    });
    const onchange = ({ target }) => {
      target.checked ? chosen.set(file.id, file) : chosen.delete(file.id);
      drawActions();
    };
    return [
      h("input", { type: "checkbox", "aria-label": `Choose ${file.name}`, checked: chosen.has(file.id), onchange }),
      [h("a", { class: "clip", href: `#/data/${file.id}`, title: file.name }, file.name), alert],
      size(file.size),
      h("small", {}, when(file.created)),
      button("Delete", remove, { class: "quiet", "aria-label": `Delete ${file.name}` }),
    ];
  }

  function draw(files) {
    drawActions();
    fill(
      list,
      files.length
        ? [table(["", "Name", "Size", "Uploaded", ""], files.map(cells), "uploads"), actions]
        : h("p", { class: "empty" }, "Nothing has been uploaded yet."),
    );
  }

  const onchange = ({ target }) => {
    send(target.files);
    target.value = ""; // so that the same file can be chosen again
  };
  const ondrop = (event) => {
    event.preventDefault();
    send(event.dataTransfer.files);
  };
  addEventListener("uploaded", refresh, { signal });
  draw(uploads);
  return [
    h("h1", {}, "Data"),
    h(
      "label",
      { class: "drop", ondragover: (event) => event.preventDefault(), ondrop },
      h("input", { type: "file", class: "unseen", multiple: true, "aria-label": "Upload files", onchange }),
      h("b", {}, "Choose files, or drop them here"),
      h("small", {}, "Rows as JSON, CSV, Excel or parquet; or documents and pictures to make rows from."),
    ),
    section("Uploads", list),
  ];
}
