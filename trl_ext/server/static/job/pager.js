// Pages of one of a job's tables, under its filters.

import { get } from "../shared/api.js";
import { afterTyping, alertLine, button, fill, h, latest, row } from "../shared/dom.js";
import { number } from "../shared/format.js";
import { complain } from "../shared/messages.js";

/** `filters` are inputs by the name of their parameter, and the one called `table` says which to read. */
export function pager(job, filters, draw, size) {
  const [alert, list, place] = [
    alertLine(),
    h("div", { class: "stack" }),
    h("small", { role: "status", class: "grow" }),
  ];
  const [back, on] = [
    button("Previous", () => turnTo(shown.offset - size)),
    button("Next", () => turnTo(shown.offset + size)),
  ];
  const values = () => Object.fromEntries(Object.entries(filters).map(([name, input]) => [name, input.value]));
  const load = latest(({ table, ...query }) => {
    const given = Object.entries({ ...query, limit: size }).filter(([, value]) => value !== "");
    return get(`/jobs/${job.id}/rows/${table}?${new URLSearchParams(given)}`);
  });
  let [shown, wantedOffset, drawn] = [{ ...values(), offset: 0 }, 0, null];

  /** Returns how many rows match. If that fails, the choices go back to those of the rows in view. */
  async function turnTo(offset, isQuiet = false) {
    const wanted = { ...values(), offset };
    wantedOffset = offset;
    try {
      const { rows, total } = await load(wanted);
      shown = wanted;
      if (drawn !== (drawn = JSON.stringify(rows)))
        fill(list, rows.length ? draw(rows) : h("p", { class: "empty" }, "None."));
      place.textContent = total ? `${number(offset + 1)} to ${number(offset + rows.length)} of ${number(total)}` : "";
      [back.disabled, on.disabled] = [offset === 0, offset + size >= total];
      fill(alert);
      return total;
    } catch (error) {
      wantedOffset = shown.offset;
      if (isQuiet) return 0;
      for (const [name, input] of Object.entries(filters)) if (input.tagName === "SELECT") input.value = shown[name];
      complain(alert, error);
    }
  }

  for (const input of Object.values(filters))
    input.addEventListener(
      "input",
      afterTyping(() => turnTo(0)),
    );
  const nodes = [h("div", { class: "row filters" }, Object.values(filters)), alert, list, row(place, back, on)];
  // Later pages hold still while a run adds rows.
  return { nodes, open: () => turnTo(0), refresh: () => (wantedOffset ? null : turnTo(0, true)) };
}
