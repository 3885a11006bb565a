// Between a job's config and the texts of its form.

const isPicked = (option) => Boolean(option.takes) || (option.type === "list" && option.choices.length > 0);
export const usesPicker = (option) => isPicked(option) && option.type !== "json";
const EMPTY = '""';

/** The server reads numbers and booleans from text, and names the field if it cannot. */
export function valueOf(option, texts) {
  const [text] = texts;
  if (usesPicker(option)) return option.type === "list" ? texts : text;
  if (option.type === "str") return text === EMPTY ? "" : text;
  if (text.toLowerCase() === "none") return null;
  if (option.type !== "json" && !text.startsWith("["))
    return option.type === "list" ? text.split(",").map((item) => item.trim()) : text;
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new Error(`\`${option.name}\` is not valid JSON: ${error.message}`);
  }
}

export function textsOf(option, value) {
  if (value === null) return option.type === "str" || usesPicker(option) ? [] : ["none"];
  if (option.name === "methods") return [value].flat().flatMap((item) => item.split(","));
  if (usesPicker(option)) return [value].flat();
  const needsQuotes = (item) => /^(none)?$|[,[\s]/i.test(item); // `valueOf` would not read it back
  if (option.type === "json" || (Array.isArray(value) && (!value.length || value.some(needsQuotes))))
    return [JSON.stringify(value)];
  if (Array.isArray(value)) return [value.join(", ")];
  if (typeof value === "object")
    return [
      Object.entries(value)
        .map((pair) => pair.join("="))
        .join(","),
    ];
  if (typeof value === "number" && value && Math.abs(value) < 1e-3) return [value.toExponential()];
  return [value === "" ? EMPTY : String(value)];
}

/** What to set when an error names an option: the value that it proposes, or for a switch the other one. */
export function proposal(option, proposed, current) {
  if (proposed && !/[A-Z]{4}/.test(proposed)) return proposed; // capitals stand for what the user must fill in
  return option.type === "bool" ? String(String(current ?? option.default) !== "true") : null;
}
