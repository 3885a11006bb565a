import { every, fill, h, number } from "./dom.js";

const FIRST = [
  ...["loss", "eval_loss", "reward", "eval_reward", "rewards/accuracies", "accuracy", "rewards/margins"],
  ...["mean_token_accuracy", "logps/chosen", "completions/mean_length", "kl", "grad_norm", "learning_rate"],
];
const [LEFT, RIGHT, TOP, BOTTOM, MOST_POINTS, MOST_CHARTS] = [52, 350, 8, 150, 200, 6];

/** A chart for each metric, with a line for each run. */
export function curves(signal) {
  const [runs, legend, charts] = [new Map(), h("div", { class: "row" }), h("div", { class: "grid" })];
  const node = h("section", { hidden: true }, h("h2", {}, "Curves"), h("div", { class: "stack" }, legend, charts));
  let isStale = false;

  function add(run, line) {
    if (!runs.has(run)) runs.set(run, new Map());
    runs.get(run).set(line.step, { ...runs.get(run).get(line.step), ...line }); // a resumed run repeats steps
    isStale = true;
  }

  every(300, signal, () => {
    if (!isStale) return;
    isStale = node.hidden = false;
    const pointsOf = (key) => [...runs.values()].map((lines) => thinned([...lines.values()], key));
    const drawn = FIRST.map((key) => [key, pointsOf(key)]).filter(([, lines]) => lines.flat().length);
    fill(charts, drawn.slice(0, MOST_CHARTS).map(([key, lines]) => chart(key, lines)));
    fill(legend, [...runs.keys()].map((run, place) => h("span", {}, h("b", { class: `c${place % 8}` }, "━ "), run)));
    legend.hidden = runs.size < 2;
  });
  return { node, add };
}

function thinned(lines, key) {
  const points = lines.filter((line) => typeof line[key] === "number").sort((a, b) => a.step - b.step);
  const width = Math.ceil(points.length / MOST_POINTS) || 1;
  return Array.from({ length: Math.ceil(points.length / width) }, (_, place) => {
    const part = points.slice(place * width, (place + 1) * width);
    return [part.at(-1).step, part.reduce((sum, line) => sum + line[key], 0) / part.length];
  });
}

function axis(values, start, end, leastStep) {
  let [low, high] = [Math.min(...values), Math.max(...values)];
  if (high - low <= 1e-6 * Math.abs(high)) [low, high] = [low - (Math.abs(low) / 10 || 1), high + (Math.abs(high) / 10 || 1)];
  const rough = Math.max(leastStep, (high - low) / 5);
  const step = [1, 2, 5, 10].map((factor) => factor * 10 ** Math.floor(Math.log10(rough))).find((it) => it >= rough);
  const ticks = [];
  for (let count = Math.ceil(low / step); count * step <= high; count++) ticks.push(count * step + 0);
  return { ticks, place: (value) => start + ((value - low) / (high - low)) * (end - start) };
}

function chart(key, lines) {
  const x = axis(lines.flat().map(([step]) => step), LEFT, RIGHT, 1);
  const y = axis(lines.flat().map(([, value]) => value), BOTTOM, TOP, 0);
  const path = (points) => [points[0], ...points].map(([step, value]) => `${x.place(step)},${y.place(value)}`).join(" ");
  const picture = h(
    "svg",
    { viewBox: "0 0 360 172", role: "img", "aria-label": `${key} by step` },
    y.ticks.map((tick) => [
      h("path", { class: "rule", d: `M${LEFT} ${y.place(tick)}H${RIGHT}` }),
      h("text", { x: LEFT - 6, y: y.place(tick) + 4, "text-anchor": "end" }, number(tick)),
    ]),
    x.ticks.map((tick) => h("text", { x: x.place(tick), y: 168, "text-anchor": "middle" }, number(tick))),
    lines.map((points, place) => points.length > 0 && h("polyline", { class: `c${place % 8}`, points: path(points) })),
  );
  return h("figure", {}, h("figcaption", {}, key, " ", lines.length === 1 && h("b", {}, number(lines[0].at(-1)[1]))), picture);
}
