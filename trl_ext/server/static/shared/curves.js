// A chart for each metric, with a line for each run.

import { every, fill, h, row, select } from "./dom.js";
import { number } from "./format.js";

const FIRST = [
  ...["loss", "eval_loss", "reward", "eval_reward", "rewards/accuracies", "accuracy", "rewards/margins"],
  ...["mean_token_accuracy", "logps/chosen", "completions/mean_length", "kl", "grad_norm", "learning_rate"],
];
const NO_METRICS = ["step", "epoch"];
const [RIGHT, TOP, BOTTOM, LETTER, MOST_POINTS, MOST_CHARTS, FEW_POINTS] = [350, 10, 150, 7, 200, 6, 12];

export const swatch = (place) => h("b", { class: `swatch c${place % 8}`, "aria-hidden": "true" });

/** The runs that are named in `order` get their colours in that order. */
export function curves(signal, order = []) {
  const runs = new Map(order.map((run) => [run, new Map()]));
  const [legend, charts] = [row(), h("div", { class: "grid" })];
  const which = select(
    [
      ["", "Main metrics"],
      ["all", "All metrics"],
    ],
    "",
    { class: "end", "aria-label": "Which curves", onchange: draw },
  );
  const node = h("section", { class: "stack" }, row(h("h2", {}, "Curves"), which), legend, charts);
  let isStale = false;
  node.hidden = true;

  function add(run, line) {
    if (!runs.has(run)) runs.set(run, new Map());
    runs.get(run).set(line.step, { ...runs.get(run).get(line.step), ...line }); // a resumed run repeats steps
    isStale = true;
  }

  function draw() {
    isStale = node.hidden = false;
    const lines = [...runs.values()].map((steps) => [...steps.values()].sort((a, b) => a.step - b.step));
    const keys = new Set([...FIRST, ...(which.value ? lines.flat().flatMap(Object.keys) : [])]);
    const pointsOf = (key) =>
      lines.map((own) => own.filter((line) => typeof line[key] === "number").map((line) => [line.step, line[key]]));
    const drawn = [...keys]
      .filter((key) => !NO_METRICS.includes(key))
      .map((key) => [key, pointsOf(key)])
      .filter(([, series]) => series.flat().length);
    fill(
      charts,
      drawn.slice(0, which.value ? Infinity : MOST_CHARTS).map(([key, series]) => chart(key, series)),
    );
    fill(
      legend,
      runs.size > 1 && [...runs.keys()].map((run, place) => h("span", { class: "clip" }, swatch(place), run)),
    );
  }

  every(300, signal, () => isStale && draw());
  return { node, add };
}

function averaged(points, width) {
  return Array.from({ length: Math.ceil(points.length / width) }, (_, place) => {
    const part = points.slice(place * width, (place + 1) * width);
    return [part.at(-1)[0], part.reduce((sum, [, value]) => sum + value, 0) / part.length];
  });
}

/** Round values within the range, labelled with as many digits as tell them apart. */
function scale(values, leastStep) {
  let [low, high] = [Math.min(...values), Math.max(...values)];
  if (high - low <= 1e-7 * Math.abs(high))
    [low, high] = [low - (Math.abs(low) / 10 || 1), high + (Math.abs(high) / 10 || 1)];
  const rough = Math.max(leastStep, (high - low) / 5);
  const step = [1, 2, 5, 10].map((factor) => factor * 10 ** Math.floor(Math.log10(rough))).find((it) => it >= rough);
  const [fine, coarse] = [step, Math.max(-low, high)].map((it) => Math.floor(Math.log10(it) + 1e-9));
  const label = (value) => {
    if (value && (coarse < -3 || coarse > 5)) return value.toExponential(Math.max(0, coarse - fine));
    return value.toFixed(coarse < -3 ? 0 : Math.max(0, -fine));
  };
  const ticks = [];
  for (let count = Math.ceil(low / step); count * step <= high; count++)
    ticks.push([count * step, label(count * step + 0)]);
  return { ticks, share: (value) => (value - low) / (high - low) };
}

function chart(key, series) {
  const width = Math.ceil(Math.max(...series.map((points) => points.length)) / MOST_POINTS);
  const lines = series.map((points) => averaged(points, width));
  const [steps, values] = [
    scale(
      lines.flat().map(([step]) => step),
      1,
    ),
    scale(
      lines.flat().map(([, value]) => value),
      0,
    ),
  ];
  const left = 10 + LETTER * Math.max(3, ...values.ticks.map(([, label]) => label.length));
  const [x, y] = [
    (step) => left + steps.share(step) * (RIGHT - left),
    (value) => BOTTOM + values.share(value) * (TOP - BOTTOM),
  ];
  const line = (points, place) => [
    points.length > 1 &&
      h("polyline", {
        class: `c${place % 8}`,
        points: points.map(([step, value]) => `${x(step)},${y(value)}`).join(" "),
      }),
    points.length <= FEW_POINTS &&
      points.map(([step, value]) =>
        h("circle", { class: `c${place % 8}`, cx: x(step), cy: y(value), r: points.length > 1 ? 3 : 5 }),
      ),
  ];
  const picture = h(
    "svg",
    { viewBox: "0 0 366 172", role: "img", "aria-label": `${key} by step` },
    values.ticks.map(([tick, label]) => [
      h("path", { class: "rule", d: `M${left} ${y(tick)}H${RIGHT}` }),
      h("text", { class: "value", x: left - 8, y: y(tick) + 4, "text-anchor": "end" }, label),
    ]),
    steps.ticks.map(([tick, label]) => h("text", { x: x(tick), y: 168, "text-anchor": "middle" }, label)),
    lines.map(line),
  );
  const last = series.map(
    (points, place) =>
      points.length > 0 && h("span", {}, series.length > 1 && swatch(place), h("b", {}, number(points.at(-1)[1]))),
  );
  const caption = h("figcaption", {}, h("span", {}, key), h("span", { class: "last" }, h("small", {}, "last"), last));
  return h(
    "figure",
    {},
    caption,
    picture,
    width > 1 && h("small", {}, `Each point is the mean of ${width} logged steps.`),
  );
}
