// Everything from a server reaches the page through `h` or `textContent`, so it is only ever text.

const $ = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const SHOWN_ELSEWHERE = new Set(
  "id name path state reason tools sources consumers domains searchable listable syncing".split(" "),
);

let state = null;
let server = null;
let page = { offset: 0, size: 0 };

function h(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter(Boolean));
  return element;
}

// Leaves alone what has not changed, so that a refresh keeps the selection of someone copying an error.
function fill(id, children) {
  const old = $(id).childNodes;
  if (old.length !== children.length || children.some((child, n) => !child.isEqualNode(old[n]))) {
    $(id).replaceChildren(...children);
  }
}

function say(id, text) {
  $(id).textContent = text;
  $(id).hidden = !text;
}

const inFlight = new Map();

// Resolves to null if a newer request to the same path has taken its place.
async function ask(path, { query = {}, body, seconds = 120 } = {}) {
  inFlight.get(path)?.abort();
  const controller = new AbortController();
  inFlight.set(path, controller);
  const signal = AbortSignal.any([controller.signal, AbortSignal.timeout(seconds * 1000)]);
  const post = body && { method: "POST", body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  const url = new URL(`console/${path}?${new URLSearchParams(query)}`, location.origin + location.pathname);
  try {
    const response = await fetch(url, { signal, ...post });
    if (!response.ok) throw new Error(await response.text());
    return await response.json();
  } catch (error) {
    if (controller.signal.aborted) return null;
    throw error;
  }
}

function ago(seconds) {
  const age = Math.max(0, state.now - seconds);
  if (age < 60) return "under a minute ago";
  const [size, unit] = age < 7200 ? [60, "minute"] : age < 172800 ? [3600, "hour"] : [86400, "day"];
  return `${plural(Math.floor(age / size), unit)} ago`;
}

// State

function problems() {
  const found = [];
  for (const { name, state: tone, reason, sources } of state.servers) {
    if (reason && tone !== "skipped") {
      found.push({ tone: tone === "failed" ? tone : "degraded", subject: `${name} ${tone === "failed" ? "has" : "is"} ${tone}.`, text: reason });
    }
    for (const source of sources.filter(({ error }) => error && !reason.includes(error))) {
      if (state.warnings.some((warning) => warning.includes(source.error))) continue;
      found.push({ tone: "degraded", subject: `${name}, source ${source.name}:`, text: source.error });
    }
  }
  const warnings = state.warnings.filter((warning) => !found.some(({ text }) => text.includes(warning)));
  found.sort((a, b) => (b.tone === "failed") - (a.tone === "failed"));
  return [...found, ...warnings.map((text) => ({ tone: "degraded", text }))];
}

function verdict(problemCount) {
  const total = (wanted) => state.servers.filter((each) => each.state === wanted).length;
  const tone = ["failed", "degraded", "starting"].find(total);
  if (tone) return [tone, `${plural(total(tone), "server")} ${tone}`];
  if (!state.ready) return ["starting", "Not ready"];
  if (!total("serving")) return ["degraded", "Nothing is served"];
  return problemCount ? ["degraded", `Serving, with ${plural(problemCount, "warning")}`] : ["serving", "All serving"];
}

function showVerdict(tone, text) {
  $("verdict").className = `pill ${tone}`;
  fill("verdict", [new Text(text)]);
  document.title = `${text} · MCP sidecar`;
}

function serverCard(each) {
  return h("a", { class: "server card", href: `#${encodeURIComponent(each.id)}`, "aria-current": each === server },
    h("span", { class: "heading" }, h("b", {}, each.name || "(no name)"), h("span", { class: `pill ${each.state}` }, each.state)),
    h("code", { class: "muted" }, each.path));
}

function details() {
  const rows = [
    ["Searchable", count(server.tools)],
    ["Access", server.consumers ? plural(server.consumers.length, "consumer") : "open to anyone"],
    ["Domains", server.domains.join(", ")],
  ];
  for (const [key, value] of Object.entries(server)) {
    if (SHOWN_ELSEWHERE.has(key) || value === null || value === 0) continue;
    const words = key.replace(/At$/, "").replace(/[A-Z]/g, (letter) => ` ${letter.toLowerCase()}`);
    const plain = typeof value === "number" ? count(value) : typeof value === "string" ? value : JSON.stringify(value);
    const shown = key.endsWith("At") ? ago(value) : typeof value === "boolean" ? (value ? "yes" : "no") : plain;
    rows.push([words[0].toUpperCase() + words.slice(1), shown]);
  }
  return rows.flatMap(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]);
}

function sourceItem({ name, tools, last_success: synced, error }) {
  const progress = server.syncing?.[name];
  const [tone, word] = error ? ["failed", "failing"] : progress || !synced ? ["starting", "syncing"] : ["serving", "ok"];
  const when = synced ? `synced ${ago(Date.parse(synced) / 1000)}` : "not synced yet";
  return h("li", {},
    h("div", { class: "heading" }, h("span", { class: "name" }, name), h("span", { class: `pill ${tone}` }, word)),
    h("p", { class: "muted" }, progress ? `${count(progress.done)} of ${count(progress.total)} done` : `${plural(tools, "tool")}, ${when}`),
    error && h("p", { class: "error" }, error));
}

function showConsumers() {
  const names = server?.consumers ?? [];
  const chosen = $("consumer").value;
  fill("consumer", [h("option", { value: "" }, "operator (all tools)"), ...names.map((name) => h("option", { value: name }, name))]);
  $("consumer").value = names.includes(chosen) ? chosen : "";
  $("as").hidden = !names.length;
  return $("consumer").value !== chosen;
}

function render() {
  const before = server;
  server = state.servers.find((each) => `#${encodeURIComponent(each.id)}` === location.hash)
    ?? state.servers.find((each) => each.id === before?.id)
    ?? state.servers.find((each) => each.searchable) ?? state.servers[0];
  const found = problems();
  showVerdict(...verdict(found.length));
  fill("replica", [new Text(`${state.replica} · v${state.version} · Redis ${state.redis === "off" ? "not used" : state.redis}`)]);
  $("attention").hidden = !found.length;
  fill("problems", found.map(({ tone, subject, text }) => h("li", { class: `notice ${tone}` }, subject && h("b", {}, `${subject} `), text)));
  fill("servers", state.servers.map(serverCard));
  $("about").hidden = !server;
  fill("details", server ? details() : []);
  $("sources-card").hidden = !server?.sources.length;
  fill("sources", server?.sources.map(sourceItem) ?? []);
  $("search").hidden = !server?.searchable;
  $("catalog").hidden = !server?.listable;
  const idle = !server ? "No server is configured, or mcpServer.enable is false."
    : server.reason || (server.state === "starting" ? "It is starting." : "This type of server has no search or catalog.");
  say("nothing", server?.searchable || server?.listable ? "" : idle);

  if (showConsumers() || server?.id !== before?.id) {
    inFlight.get("search")?.abort();
    showHits(null);
    $("tools").replaceChildren();
    loadCatalog(0);
  } else if (["tools", "listable", "state"].some((key) => server?.[key] !== before?.[key])) {
    loadCatalog(page.offset);
  }
}

async function follow() {
  try {
    state = await ask("state", { seconds: 5 });
    say("offline", "");
    render();
  } catch (error) {
    const since = state ? ` What follows is from ${new Date(state.now * 1000).toLocaleTimeString()}.` : "";
    say("offline", `This replica does not answer (${error.message.trim()}). A port-forward ends when its pod does.${since}`);
    showVerdict("failed", "Unreachable");
  }
  document.body.classList.toggle("stale", !$("offline").hidden);
  setTimeout(follow, 2000);
}

// Search

function expandable(item, ...summary) {
  return h("details", {}, h("summary", {}, ...summary), h("pre", {}, JSON.stringify(item, null, 2)));
}

function partBar(name, value, longest) {
  const bar = h("span", { class: "bar" });
  bar.style.width = `${(100 * Math.max(value, 0)) / longest}%`;
  return h("span", { class: "part", "data-part": name, title: name },
    h("span", { class: "track" }, bar), h("span", { class: "number" }, value.toFixed(2)));
}

function showHits(found, error = "") {
  const hits = found?.hits ?? [];
  const longest = Math.max(1, ...hits.flatMap((hit) => Object.values(hit.parts)));
  $("hits").setAttribute("aria-busy", false);
  $("search-note").className = `notice ${error ? "failed" : "degraded"}`;
  say("search-note", error || (found?.note ?? ""));
  $("figures").replaceChildren(...(found ? [h("b", {}, plural(hits.length, "hit")), " in ", h("b", {}, `${found.milliseconds.toFixed(1)} ms`)] : []));
  if (found?.tokensSaved) $("figures").append(" · about ", h("b", {}, count(found.tokensSaved)), " context tokens saved");
  fill("legend", [...new Set(hits.flatMap((hit) => Object.keys(hit.parts)))].map((name) => h("span", { "data-part": name }, name)));
  $("hits").replaceChildren(...hits.map((hit, n) => expandable(hit.item,
    h("span", { class: "number muted" }, `${n + 1}`),
    h("span", {}, h("span", { class: "name" }, hit.title), h("span", { class: "text" }, hit.text)),
    h("span", {}, ...Object.entries(hit.parts).map(([name, value]) => partBar(name, value, longest))),
    h("b", { class: "number", title: "score" }, hit.score.toFixed(2)))));
}

async function search() {
  if (!$("query").value.trim()) return;
  $("hits").setAttribute("aria-busy", true);
  const body = { server: server.id, consumer: $("consumer").value, query: $("query").value, limit: Number($("limit").value) };
  try {
    const found = await ask("search", { body });
    if (found) showHits(found);
  } catch (error) {
    showHits(null, error.message);
  }
}

// Catalog

async function loadCatalog(offset) {
  if (!server?.listable) return;
  let listing = { tools: [], total: 0, pageSize: page.size };
  try {
    listing = await ask("catalog", { query: { server: server.id, consumer: $("consumer").value, text: $("filter").value, offset } });
    if (!listing) return;
    if (offset && offset >= listing.total) return await loadCatalog(0);
    say("catalog-note", "");
  } catch (error) {
    say("catalog-note", error.message);
  }
  const end = offset + listing.tools.length;
  page = { offset, size: listing.pageSize };
  $("range").textContent = listing.total ? `${count(offset + 1)}–${count(end)} of ${count(listing.total)}` : "No tools";
  $("previous").disabled = offset === 0;
  $("next").disabled = end >= listing.total;
  $("tools").replaceChildren(...listing.tools.map((tool) => expandable(tool,
    h("span", { class: "name" }, `${tool.name}`),
    h("span", { class: "text" }, typeof tool.description === "string" && tool.description))));
}

$("search-form").addEventListener("submit", (event) => {
  event.preventDefault();
  search();
});
$("limit").addEventListener("change", search);
$("consumer").addEventListener("change", () => {
  search();
  loadCatalog(0);
});
$("filter").addEventListener("input", () => loadCatalog(0));
$("previous").addEventListener("click", () => loadCatalog(Math.max(0, page.offset - page.size)));
$("next").addEventListener("click", () => loadCatalog(page.offset + page.size));
window.addEventListener("hashchange", () => state && render());
follow();
