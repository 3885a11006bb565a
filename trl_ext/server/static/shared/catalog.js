// The workspace's files, models and jobs by name. Only requests and the command line show their paths.

import { get } from "./api.js";
import { h } from "./dom.js";

let catalog = { entries: [], names: {} };

export const loadCatalog = async () => (catalog = await get("/catalog"));
export const entriesFor = (use) => catalog.entries.filter((entry) => entry.serves_as.includes(use));
export const isInWorkspace = (path) => /^(uploads|inputs|jobs)\//.test(path);
export const titleOf = (id) => catalog.names[`jobs/${id}/output`];
export const titles = () => Object.values(catalog.names);

export function nameOf(path) {
  const entry = catalog.entries.find((it) => it.path === path);
  if (entry) return entry.name;
  const [, id, part] = path.match(/^jobs\/(\w+)\/output\/?(.*)$/) ?? [];
  if (id) return [titleOf(id) ?? "a deleted job", part].filter(Boolean).join(": ");
  return path.startsWith("uploads/") ? (catalog.names[path] ?? "a deleted upload") : path.replace(/^inputs\//, "");
}

/** The name, as a link if it has a screen. */
export function linkTo(path) {
  const [, folder, id] = path.match(/^(uploads|jobs)\/(\w+)/) ?? [];
  const exists = folder === "jobs" ? titleOf(id) : folder && catalog.names[path];
  return exists ? h("a", { href: `#/${folder === "jobs" ? "job" : "data"}/${id}` }, nameOf(path)) : nameOf(path);
}
