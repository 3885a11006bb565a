// Numbers, times and conversations as text.

export function number(value) {
  if (Number.isInteger(value)) return value.toLocaleString();
  const rounded = Number(value.toPrecision(4));
  return Math.abs(rounded) < 1e-3 ? rounded.toExponential() : String(rounded);
}

export function size(bytes) {
  if (bytes < 1e6) return `${Math.ceil(bytes / 1e3)} kB`;
  return bytes < 1e9 ? `${(bytes / 1e6).toFixed(1)} MB` : `${(bytes / 1e9).toFixed(2)} GB`;
}

export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;
export const percent = (share) => `${Math.round(100 * share)}%`;
export const duration = (seconds) =>
  seconds < 90
    ? `${Math.ceil(seconds)} s`
    : seconds < 5400
      ? `${Math.round(seconds / 60)} min`
      : `${(seconds / 3600).toFixed(1)} h`;
export const when = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
export const dotted = (...parts) => parts.filter(Boolean).flatMap((part, place) => (place ? [" · ", part] : [part]));
export const capitalised = (text) => text[0].toUpperCase() + text.slice(1);

/** Text as it is, turns with their roles, and anything else as JSON. */
export function asText(value) {
  if (typeof value === "string") return value;
  if (!value?.[0]?.role) return JSON.stringify(value);
  const said = (turn) => [turn.content, turn.tool_calls].filter(Boolean).map(asText).join("\n");
  return value.map((turn) => (value.length > 1 ? `${turn.role}: ` : "") + said(turn)).join("\n\n");
}
