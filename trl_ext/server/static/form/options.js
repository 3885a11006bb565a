// A form's options: the main ones, and all others under a search.

import { fill, folded, h } from "../shared/dom.js";
import { capitalised, count } from "../shared/format.js";

/** `fieldOf(option)` draws one. Those that `isInView` stand with the main ones. */
export function optionList(options, fieldOf, isInView) {
  const fields = new Map(options.map((option) => [option.name, fieldOf(option)]));
  const grid = (some) =>
    h(
      "div",
      { class: "grid" },
      some.map((option) => fields.get(option.name)),
    );
  const [main, others] = [options.filter(isInView), options.filter((option) => !isInView(option))];
  const groups = [...Map.groupBy(others, (option) => option.section)].map(([title, some]) =>
    h("div", { class: "stack" }, h("h3", {}, capitalised(title)), grid(some)),
  );
  const [more, found] = [folded(`${count(others.length, "more option")}`, groups), h("small", { role: "status" })];
  const search = h("input", {
    type: "search",
    class: "grow",
    placeholder: "Find an option",
    "aria-label": "Find an option",
    oninput: filter,
    onkeydown: (event) => event.key === "Enter" && event.preventDefault(), // it would start the job
  });

  /** The main options stay where they are, and are marked if they match. */
  function filter() {
    const words = search.value
      .toLowerCase()
      .split(/[\s_]+/)
      .filter(Boolean);
    const matches = (option) => words.every((word) => fields.get(option.name).textContent.toLowerCase().includes(word));
    for (const option of others) fields.get(option.name).hidden = !matches(option);
    for (const option of main) fields.get(option.name).classList.toggle("found", words.length > 0 && matches(option));
    for (const group of groups) group.hidden = !group.querySelector(".field:not([hidden])");
    const above = main.filter(matches).map((option) => option.name);
    fill(
      found,
      words.length > 0 && [
        `${options.filter(matches).length} found`,
        above.length > 0 && `, with ${above.join(", ")} above`,
      ],
    );
    more.open = words.length > 0;
  }

  const focus = (name) => fields.get(name)?.querySelector("input, select, textarea").focus();

  function reveal(name) {
    const node = fields.get(name);
    search.value = "";
    filter();
    more.open = more.contains(node);
    node.classList.add("found");
    focus(name);
  }

  const rest = others.length > 0 && h("div", { class: "stack rest" }, h("div", { class: "row" }, search, found), more);
  return { nodes: [grid(main), rest], focus, reveal };
}
