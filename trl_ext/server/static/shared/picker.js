// Choose one thing or several by name, from a list that typing narrows.

import { nameOf } from "./catalog.js";
import { button, fill, h, newId } from "./dom.js";

const MOST_LISTED = 100;

/**
 * `items()` gives the list, each as `{path, name, detail}`. If `other` is set, text that is not listed may be chosen
 * too, and `other` says what that is taken for. `onchange` gets the chosen paths.
 */
export function picker({ items, chosen, onchange, isMultiple = false, other, placeholder = "Choose" }) {
  const list = h("ul", {
    role: "listbox",
    id: newId(),
    hidden: true,
    tabindex: -1,
    onmousedown: (event) => event.preventDefault(),
  });
  const chips = h("span", { class: "chips" });
  const input = h("input", {
    role: "combobox",
    autocomplete: "off",
    autocapitalize: "off",
    spellcheck: "false",
    "aria-controls": list.id,
    "aria-expanded": "false",
    "aria-autocomplete": "list",
    oninput: () => open(0),
    onkeydown: onKey,
    onblur: onLeave,
  });
  let [shown, active] = [[], 0];

  function drawChips() {
    const chip = (path) => {
      const name = items().find((item) => item.path === path)?.name ?? nameOf(path);
      const remove = () => change(chosen.filter((it) => it !== path));
      return h(
        "span",
        { class: "chip" },
        h("span", { title: name }, name),
        button("×", remove, { "aria-label": `Remove ${name}` }),
      );
    };
    fill(chips, chosen.map(chip));
    input.placeholder = chosen.length ? (isMultiple ? "Add…" : "") : placeholder;
  }

  function change(paths) {
    [chosen, input.value] = [paths, ""];
    drawChips();
    close();
    onchange(chosen);
  }

  function choose({ path }) {
    if (!isMultiple) change([path]);
    else change(chosen.includes(path) ? chosen.filter((it) => it !== path) : [...chosen, path]);
  }

  const isExactly = (item, typed) => [item.name, item.path].includes(typed);

  function open(place) {
    const typed = input.value.trim();
    const matches = items().filter((item) =>
      `${item.name} ${item.detail ?? ""}`.toLowerCase().includes(typed.toLowerCase()),
    );
    const exact = items().filter((item) => isExactly(item, typed));
    shown = [...new Set([...exact, ...matches])].slice(0, MOST_LISTED);
    if (typed && other && !exact.length) shown.push({ path: typed, name: typed, detail: other });
    active = (place + shown.length) % shown.length;
    const option = (item, at) =>
      h(
        "li",
        {
          role: "option",
          id: `${list.id}-${at}`,
          class: at === active && "active",
          "aria-selected": String(chosen.includes(item.path)),
          onclick: () => choose(item),
        },
        h("span", {}, item.name),
        h("small", {}, item.detail),
      );
    fill(
      list,
      shown.length
        ? shown.map(option)
        : h("li", { class: "soft", role: "presentation" }, other ? `Type ${other}.` : "Nothing to choose."),
    );
    [list.hidden, input.ariaExpanded] = [false, "true"];
    input.setAttribute("aria-activedescendant", shown.length ? `${list.id}-${active}` : "");
    list.children[active]?.scrollIntoView({ block: "nearest" });
  }

  function close() {
    [list.hidden, input.ariaExpanded] = [true, "false"];
    input.removeAttribute("aria-activedescendant");
  }

  function onKey(event) {
    const actions = {
      ArrowDown: () => open(list.hidden ? 0 : active + 1),
      ArrowUp: () => open(list.hidden ? -1 : active - 1),
      Enter: () => (list.hidden ? open(0) : shown[active] && choose(shown[active])),
      Escape: close,
      ...(!input.value && chosen.length && { Backspace: () => change(chosen.slice(0, -1)) }),
    };
    if (!Object.hasOwn(actions, event.key) || event.isComposing) return;
    event.preventDefault();
    actions[event.key]();
  }

  /** What was typed is kept where it can be, as in any other field. */
  function onLeave() {
    const typed = input.value.trim();
    const path = items().find((item) => isExactly(item, typed))?.path ?? (other && typed);
    if (typed && path && !chosen.includes(path)) choose({ path });
    input.value = "";
    close();
  }

  function onClick({ target }) {
    input.focus();
    if (target.tagName !== "BUTTON") open(0);
  }

  drawChips();
  return h("div", { class: "picker" }, h("div", { class: "control", onclick: onClick }, chips, input), list);
}
