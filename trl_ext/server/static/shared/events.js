// Server-sent events. `EventSource` can send neither the token nor a POST.

import { Refusal, request } from "./api.js";
import { isUnfinished } from "./jobs.js";

const RETRY_AFTER = 2000;

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done;) {
    const frames = (rest + part.value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames.filter((it) => !it.startsWith(":"))) {
      const [, id, event, data] = frame.match(/^(?:id: (\d+)\n)?event: (\w+)\ndata: (.*)$/);
      yield { id, event, data: JSON.parse(data) };
    }
  }
}

/**
 * All of a job's events so far, and then the new ones. A browser has six connections, so a hidden tab lets go, and a
 * screen that follows many jobs does not `wait` for events, but asks again.
 */
export function follow(job, signal, handlers, { wait = true } = {}) {
  let [connection, after, isOver] = [null, 0, false];

  async function connect() {
    connection?.abort();
    if (isOver || signal.aborted || document.hidden) return;
    const { signal: own } = (connection = new AbortController());
    try {
      for await (const { id, event, data } of events(
        await request("GET", `/jobs/${job}/events?after=${after}&wait=${wait}`, undefined, own),
      )) {
        if (own.aborted) return;
        after = id ?? after;
        isOver = event === "status" && !isUnfinished(data.status);
        handlers[event]?.(data);
      }
    } catch (error) {
      if (error instanceof Refusal) return handlers.lost?.(error);
    }
    setTimeout(() => own.aborted || connect(), RETRY_AFTER);
  }
  signal.addEventListener("abort", connect);
  document.addEventListener("visibilitychange", connect, { signal });
  connect();
}
