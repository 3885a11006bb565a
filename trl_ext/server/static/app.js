import { request } from "./api.js";
import { dataView } from "./data.js";
import { fill, h } from "./dom.js";
import { formView } from "./form.js";
import { jobView } from "./job.js";
import { comparisonView, jobsView } from "./jobs.js";

const VIEWS = { data: dataView, jobs: jobsView, job: jobView, new: formView, compare: comparisonView };
const main = document.querySelector("main");
let leaving = new AbortController();

async function show() {
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  fill(main, h("p", { class: "soft", role: "status" }, "Loading…"));
  try {
    if (location.hash.startsWith("#token=")) {
      localStorage.token = location.hash.slice("#token=".length);
      history.replaceState(null, "", "#/jobs");
    }
    await request("POST", "/session");
    const { pathname, searchParams: query } = new URL(location.hash.slice(1) || "/jobs", location.origin);
    const [, name, subject] = pathname.split("/");
    for (const link of document.querySelectorAll("header nav a")) {
      link.ariaCurrent = link.hash.split("/")[1] === name ? "page" : null;
    }
    const content = await (Object.hasOwn(VIEWS, name) ? VIEWS[name] : jobsView)({ subject, query, signal, reload: show });
    if (signal.aborted) return;
    fill(main, content);
    document.title = `${main.querySelector("h1").textContent} · trl-ext`;
    main.focus({ preventScroll: true });
  } catch (error) {
    if (!signal.aborted) fill(main, h("section", {}, h("p", { class: "error", role: "alert" }, error.message)));
  }
}

const { style } = document.documentElement;
style.colorScheme = localStorage.theme ?? "";
document.querySelector("#theme").addEventListener("click", () => {
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.theme = style.colorScheme = isDark ? "light" : "dark";
});
addEventListener("hashchange", show);
show();
