export async function request(method, path, body) {
  const headers = { Authorization: `Bearer ${localStorage.token}` };
  const isJson = body !== undefined && !(body instanceof FormData);
  if (isJson) headers["Content-Type"] = "application/json";
  const response = await fetch(`/api${path}`, { method, headers, body: isJson ? JSON.stringify(body) : body });
  if (response.status === 401) throw new Error("Open the link that `trl-ext serve` printed when it started.");
  if (!response.ok) {
    const { detail } = await response.json().catch(() => ({ detail: response.statusText }));
    throw new Error(detail.error?.message ?? detail);
  }
  return response;
}

export const get = async (path) => (await request("GET", path)).json();
export const post = async (path, body) => (await request("POST", path, body)).json();

export const KINDS = { train: "Train", synth: "Make data", compare: "Compare methods", eval: "Evaluate", export: "Export" };
export const isUnfinished = (status) => ["held", "queued", "running", "cancelling"].includes(status);
export const titleOf = (job) => job.name || `${job.method ?? job.kind} ${job.id.slice(0, 6)}`;

/** All of a job's events so far, and then the new ones. A hidden tab lets go, as a browser has six connections. */
export function follow(id, signal, handlers) {
  let [source, after, isOver] = [null, 0, false];

  function connect() {
    source?.close();
    if (isOver || signal.aborted || document.hidden) return;
    source = new EventSource(`/api/jobs/${id}/events?after=${after}`);
    source.onerror = () => source.readyState === EventSource.CLOSED && handlers.lost?.();
    for (const name of ["log", "metrics", "progress", "status"]) {
      source.addEventListener(name, (event) => {
        const data = JSON.parse(event.data);
        after = event.lastEventId || after;
        if ((isOver = name === "status" && !isUnfinished(data.status))) source.close();
        handlers[name]?.(data);
      });
    }
  }
  signal.addEventListener("abort", connect);
  document.addEventListener("visibilitychange", connect, { signal });
  connect();
}
