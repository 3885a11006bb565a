// The server's messages are written for a terminal. Here they get names for paths, and settings for flags.

import { nameOf, titleOf } from "./catalog.js";
import { fill, h } from "./dom.js";

const PATH =
  /((?:\/[^\s`]*\/)?(?:uploads\/[0-9a-f]{12}(?:\.[a-z]+)+|jobs\/[0-9a-f]{12}\/output(?:\/[\w.=+-]*\w)*)|(?<![\w/])[0-9a-f]{12}\b)/;
const SETTING = /`(?:--)?(\w+)(?:(?:: |[ =])([^`]+))?`/g;

export function named(text) {
  return text.split(PATH).map((part, place) => {
    if (place % 2 === 0) return part;
    if (part.includes("/")) return nameOf(part.replace(/^\/.*\/(?=(uploads|jobs)\/[0-9a-f]{12})/, ""));
    return titleOf(part) ? h("a", { href: `#/job/${part}` }, titleOf(part)) : part;
  });
}

export function message(text) {
  const parts = text.replaceAll("`trl-ext data check`", "The data check").split(/`([^`\n]+)`/);
  return parts.map((part, place) => (place % 2 ? h("code", {}, named(part.replace(/^--/, ""))) : named(part)));
}

/** Those of `names` that a message mentions, each with the value that it proposes, if any. */
export function settingsIn(text, names) {
  const found = new Map();
  for (const [, name, value] of text.matchAll(SETTING))
    if (names.includes(name) && !found.get(name)) found.set(name, value);
  return [...found];
}

export function complain(alert, error, ...offers) {
  fill(alert, h("p", {}, message(error.message)), offers.flat().some(Boolean) && h("div", { class: "row" }, offers));
  alert.scrollIntoView({ block: "nearest" });
}

/** An event handler that shows its failure in `alert`, and cannot be started twice at once. */
export function attempt(alert, action, offersFor = () => []) {
  let isBusy = false;
  return async (event) => {
    event?.preventDefault();
    if (isBusy) return;
    isBusy = true;
    fill(alert);
    try {
      await action(event);
    } catch (error) {
      complain(alert, error, offersFor(error.message));
    }
    isBusy = false;
  };
}
