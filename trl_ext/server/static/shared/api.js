// Requests to the server, and whether it answers.

import { every } from "./dom.js";

const [RETRY_AFTER, RENEW_EVERY] = [2000, 60_000];
const UNREACHABLE = "The server cannot be reached.";
let retry;

/** The server answered, and said no. */
export class Refusal extends Error {}

export const authorisation = (token = localStorage.token) => `Bearer ${token}`;
export const reasonIn = ({ detail }) => detail.error?.message ?? detail;

async function reach(address, options = {}) {
  const showOffline = (isOffline) => {
    document.querySelector("#offline").hidden = !isOffline;
    document.body.classList.toggle("offline", isOffline);
    clearTimeout(retry);
    if (isOffline) retry = setTimeout(() => reach("/health").catch(() => {}), RETRY_AFTER);
  };
  try {
    const response = await fetch(address, options);
    showOffline(false);
    return response;
  } catch (error) {
    if (options.signal?.aborted) throw error;
    showOffline(true);
    throw new Error(UNREACHABLE);
  }
}

export async function request(method, path, body, signal) {
  const headers = { Authorization: authorisation(), ...(body && { "Content-Type": "application/json" }) };
  const response = await reach(`/api${path}`, { method, headers, signal, body: JSON.stringify(body) });
  if (response.status === 401) throw new Refusal("Open the link that `trl-ext serve` printed when it last started.");
  if (!response.ok) throw new Refusal(reasonIn(await response.json().catch(() => ({ detail: response.statusText }))));
  return response;
}

export const get = async (path) => (await request("GET", path)).json();
export const post = async (path, body) => (await request("POST", path, body)).json();

/** Keep a link's token only if it works, so that an old bookmark signs no one out. */
export async function adoptToken(token) {
  const { ok } = await reach("/api/session", { method: "POST", headers: { Authorization: authorisation(token) } });
  if (ok) localStorage.token = token;
  return ok;
}

/** Makes the addresses of a job's results. They hold a key that expires, so it is renewed while the page is open. */
export async function addressesOf(job, signal) {
  const [start, newKey] = [`/api/jobs/${job}/`, async () => (await post(`/session?job=${job}`)).key];
  let key = await newKey();

  async function renew() {
    key = await newKey().catch(() => key);
    for (const link of document.querySelectorAll(`a[href^="${start}"]`)) {
      const query = new URLSearchParams(link.search);
      query.set("key", key);
      link.setAttribute("href", `${link.pathname}?${query}`);
    }
  }
  every(RENEW_EVERY, signal, renew);
  document.addEventListener("visibilitychange", renew, { signal });
  return (path, query = {}) =>
    `${start}${path.split("/").map(encodeURIComponent).join("/")}?${new URLSearchParams({ ...query, key })}`;
}
