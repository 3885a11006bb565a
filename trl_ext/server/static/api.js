import { every } from "./dom.js";

const [RETRY_AFTER, RENEW_EVERY] = [2000, 60_000];

class Refusal extends Error {}

export async function request(method, path, body, signal) {
  const headers = { Authorization: `Bearer ${localStorage.token}` };
  const isJson = body !== undefined && !(body instanceof FormData);
  if (isJson) headers["Content-Type"] = "application/json";
  const response = await fetch(`/api${path}`, { method, headers, signal, body: isJson ? JSON.stringify(body) : body });
  if (response.status === 401) throw new Refusal("Open the link that `trl-ext serve` printed when it started.");
  if (!response.ok) {
    const { detail } = await response.json().catch(() => ({ detail: response.statusText }));
    throw new Refusal(detail.error?.message ?? detail);
  }
  return response;
}

export const get = async (path) => (await request("GET", path)).json();
export const post = async (path, body) => (await request("POST", path, body)).json();

export const KINDS = { train: "Train", synth: "Make data", compare: "Compare methods", eval: "Evaluate", export: "Export" };
export const isUnfinished = (status) => ["held", "queued", "running", "cancelling"].includes(status);
export const hasOutput = (job) => job.status === "completed" || (job.status === "stopped" && job.result?.kept > 0);
export const titleOf = (job) => job.name || `${job.method ?? job.kind} ${job.id.slice(0, 6)}`;

/** Server-sent events. `EventSource` can send neither the token nor a POST. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done; ) {
    const frames = (rest + part.value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames.filter((it) => !it.startsWith(":"))) {
      const [, id, event, data] = frame.match(/^(?:id: (\d+)\n)?event: (\w+)\ndata: (.*)$/);
      yield { id, event, data: JSON.parse(data) };
    }
  }
}

/** All of a job's events so far, and then the new ones. A hidden tab lets go, as a browser has six connections. */
export function follow(job, signal, handlers) {
  let [connection, after, isOver] = [null, 0, false];

  async function connect() {
    connection?.abort();
    if (isOver || signal.aborted || document.hidden) return;
    const { signal: own } = (connection = new AbortController());
    try {
      for await (const { id, event, data } of events(await request("GET", `/jobs/${job}/events?after=${after}`, undefined, own))) {
        if (own.aborted) return;
        after = id ?? after;
        isOver = event === "status" && !isUnfinished(data.status);
        handlers[event]?.(data);
      }
    } catch (error) {
      if (error instanceof Refusal) return handlers.lost?.();
    }
    setTimeout(() => own.aborted || connect(), RETRY_AFTER); // the server may be restarting
  }
  signal.addEventListener("abort", connect);
  document.addEventListener("visibilitychange", connect, { signal });
  connect();
}

/** Makes the addresses of a job's results. They hold a key that expires, so it is renewed while the page is open. */
export async function addressesOf(job, signal) {
  const [start, newKey] = [`/api/jobs/${job}/`, async () => (await post(`/session?job=${job}`)).key];
  let key = await newKey();

  async function renew() {
    key = await newKey().catch(() => key);
    for (const link of document.querySelectorAll(`a[href^="${start}"]`)) link.setAttribute("href", `${link.pathname}?key=${key}`);
  }
  every(RENEW_EVERY, signal, renew);
  document.addEventListener("visibilitychange", renew, { signal });
  return (path) => `${start}${path.split("/").map(encodeURIComponent).join("/")}?key=${key}`;
}
