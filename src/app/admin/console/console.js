// All text reaches the page through textContent or append, never as markup: much of it is a sender's.

const PAGE = 12;
const URGENCY = ["failing", "throttled", "paused", "consuming", "waiting"];
const TROUBLE = URGENCY.slice(0, 3);
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const $ = (id) => document.getElementById(id);
// Without the user name and password, with which fetch refuses a URL.
const base = location.origin + location.pathname;
const cards = new Map();
let mostCards = PAGE;
let status;

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

// Leaves an unchanged element alone, so that a selection in it survives.
function fill(element, ...children) {
  const fresh = element.cloneNode();
  fresh.append(...children);
  if (!fresh.isEqualNode(element)) element.replaceChildren(...fresh.childNodes);
}

function duration(seconds) {
  if (seconds < 0.001) return "<1 ms";
  if (seconds < 1) return `${compact.format(seconds * 1000)} ms`;
  if (seconds < 90) return `${compact.format(seconds)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
}

const secondsSince = (time) => Math.floor((Date.parse(status.now) - Date.parse(time)) / 1000);
const ago = (time) => (secondsSince(time) < 2 ? "just now" : `${duration(secondsSince(time))} ago`);
const clock = (time) => new Date(time).toLocaleTimeString("en-GB");
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
// Over the last ten whole seconds. Column 0 is acks, and 1 is nacks.
const rate = (route, column) => sum(route.history.slice(-11, -1).map((second) => second[column])) / 10;
const figure = ([name, value, isPoor]) => make("div", "", make("dt", "", name), make("dd", isPoor ? "poor" : "", value));

// With no children, it is hidden.
function notice(element, children) {
  element.hidden = !children;
  fill(element, ...(children || []));
}

async function post(path) {
  if (path.endsWith("pause") && !confirm("Pause on this instance only? Each push is nacked, which uses up a delivery attempt.")) return;
  const response = await fetch(new URL(path, base), { method: "POST" }).catch(() => null);
  if (!response?.ok) alert(response ? (await response.json()).message : "The instance does not answer.");
  await refresh();
}

function drawGraphs(card, history) {
  // The last second is not over, and would always look like a drop.
  const seconds = history.slice(0, -1);
  const mostRate = Math.max(0, ...seconds.map(([acks, nacks]) => acks + nacks));
  const mostLatency = Math.max(0, ...seconds.map((second) => second[2]));
  const y = (value, most) => (40 - (38 * value) / (most || 1)).toFixed(2);
  const area = (of) => `M0 40${seconds.map((second) => `V${y(of(second), mostRate)}h1`).join("")}V40z`;
  // A second with no answer has no latency. The line crosses a few of them, and breaks at more.
  const isBusy = ([acks, nacks]) => acks + nacks > 0;
  const isJoined = (x) => seconds.slice(Math.max(0, x - 5), x).some(isBusy);
  const line = seconds.map((second, x) =>
    isBusy(second) ? `${isJoined(x) ? "L" : "M"}${x + 0.5} ${y(second[2], mostLatency)}h0` : "");
  card.querySelector("path.nacks").setAttribute("d", area(([acks, nacks]) => acks + nacks));
  card.querySelector("path.acks").setAttribute("d", area(([acks]) => acks));
  card.querySelector("path.latency").setAttribute("d", line.join(""));
  fill(card.querySelector(".rate .top"), `top ${compact.format(mostRate)}/s`);
  fill(card.querySelector(".wait .top"), `top ${duration(mostLatency / 1000)}`);
  for (const graph of card.querySelectorAll("figure")) graph.hidden = !mostRate;
}

function figures(route) {
  const share = route.ack_share;
  const latency = route.mean_latency_seconds;
  return [
    ["Acks/s", compact.format(rate(route, 0))],
    ["Acked", share === null ? "–" : `${Math.floor(share * 1000) / 10}%`, share !== null && share < 0.99],
    ["Latency", latency === null ? "–" : duration(latency), latency >= 1],
    ["Stored", compact.format(route.acks.stored)],
    ["Held", compact.format(route.held.messages)],
    ["Last message", route.last_message ? ago(route.last_message) : "never"],
  ].map(figure);
}

function drawRoute(route) {
  if (!cards.has(route.name)) cards.set(route.name, $("route").content.firstElementChild.cloneNode(true));
  const card = cards.get(route.name);
  card.className = route.state;
  card.dataset.route = route.name;
  fill(card.querySelector("h3"), route.name);
  fill(card.querySelector(".badge"), route.state === "waiting" ? "waiting for a first message" : route.state);
  const source = route.subscriptions.map((name) => name.split("/").pop()).join(", ") || "any subscription";
  const flow = card.querySelector(".flow");
  flow.title = `${source}${route.path ? ` on ${route.path}` : ""} → ${route.sinks.join(", ")}`;
  fill(flow, flow.title);

  const isPaused = route.state === "paused";
  const button = card.querySelector("button");
  const label = isPaused ? "Resume" : "Pause";
  fill(button, label);
  button.ariaLabel = `${label} ${route.name}`;
  button.disabled = route.paused_in_config;
  button.onclick = () => post(`api/routes/${encodeURIComponent(route.name)}/${label.toLowerCase()}`);

  drawGraphs(card, route.history);
  card.querySelector("dl").hidden = !route.last_message && !route.history.length;
  fill(card.querySelector("dl"), ...figures(route));
  notice(card.querySelector(".pause"), isPaused && [
    route.paused_in_config ? "Paused by paused = true in the configuration; remove that and reload to resume." : "Paused on this instance only.",
    " Each push is nacked, which uses up a delivery attempt.",
  ]);
  const failure = route.last_failure;
  const isCurrent = route.state === "failing" || route.state === "throttled";
  card.querySelector(".failure").classList.toggle("past", !isCurrent);
  notice(card.querySelector(".failure"), failure && [
    `Last failure, ${ago(failure.time)} (${failure.status}): ${failure.message}`,
    isCurrent || secondsSince(failure.time) < 60 ? make("strong", "", failure.advice) : "",
  ]);
  return card;
}

function drawRoutes() {
  const query = $("search").value.trim().toLowerCase();
  const found = status.routes.filter((route) => route.name.toLowerCase().includes(query) || route.state === query);
  // Few routes keep their places, so that a button does not move from under the pointer.
  if (found.length > PAGE) found.sort((a, b) => URGENCY.indexOf(a.state) - URGENCY.indexOf(b.state));
  const shown = found.slice(0, mostCards).map(drawRoute);
  const before = [...$("routes").children];
  if (!shown.length) fill($("routes"), make("p", "empty", "No route has that name or state."));
  else if (shown.length !== before.length || shown.some((card, index) => card !== before[index])) $("routes").replaceChildren(...shown);
  $("search").hidden = status.routes.length <= PAGE && !query;
  $("more").hidden = found.length <= mostCards;
  fill($("more").firstElementChild, `${mostCards} of ${found.length} routes. Those in trouble come first.`);
}

function drawSummary() {
  const { routes, recent } = status;
  const inState = (state) => routes.filter((route) => route.state === state).length;
  const worst = URGENCY.find(inState);
  // A wrong audience or subscription name reaches no route, so every route can look well while the backlog grows.
  const unrouted = recent.refusals.find((row) => row.route === null && secondsSince(row.time) < 60);
  const [tone, verdict] =
    TROUBLE.includes(worst) ? [worst, `${count(inState(worst), "route")} ${inState(worst) === 1 ? "is" : "are"} ${worst}`]
    : unrouted ? ["throttled", "Pushes are being refused"]
    : [worst, worst === "consuming" ? "No route is in trouble" : "Waiting for a first message"];
  $("summary").hidden = false;
  $("verdict").className = tone;
  fill($("verdict"), verdict);
  fill($("states"), `${count(routes.length, "route")}: ${URGENCY.filter(inState).map((state) => `${inState(state)}\u00a0${state}`).join(", ")}`);
  const total = (of) => sum(routes.map(of));
  const nacks = total((route) => rate(route, 1));
  fill($("totals"), ...[
    ["Acks/s", compact.format(total((route) => rate(route, 0)))],
    ["Nacks/s", compact.format(nacks), nacks > 0],
    ["Stored", compact.format(total((route) => route.acks.stored))],
    ["Quarantined", compact.format(total((route) => route.acks.quarantined))],
  ].map(figure));
  notice($("unrouted"), unrouted && [`Refused before reaching a route, ${ago(unrouted.time)} (${unrouted.status}): ${unrouted.message}`]);
}

function drawTable(id, headings, rows, ifEmpty) {
  if (!rows.length) return fill($(id), make("p", "empty", ifEmpty));
  const cell = (value, column) => {
    const td = make("td", "", make("div", "", value ?? ""));
    td.dataset.label = headings[column];
    return td;
  };
  const head = make("thead", "", make("tr", "", ...headings.map((heading) => make("th", "", heading))));
  fill($(id), make("table", "", head, make("tbody", "", ...rows.map((row) => make("tr", "", ...row.map(cell))))));
}

function draw() {
  const keys = status.keys_age_seconds === null ? "" : `, keys fetched ${duration(status.keys_age_seconds || 1)} ago`;
  fill($("about"), `Version ${status.version}, up ${duration(secondsSince(status.started) || 1)}${keys}.`);
  drawSummary();
  drawRoutes();
  const { refusals, quarantined, tail } = status.recent;
  const sinks = status.sinks.toSorted((a, b) => (a.health === "healthy") - (b.health === "healthy"));
  drawTable("sinks", ["Sink", "Type", "Health", "Queued", "Writes", "Usual write", "Problem"], sinks.map((sink) => [
    sink.name, sink.type, make("span", `badge ${sink.health}`, sink.health), compact.format(sink.queued),
    `${sink.writes} of ${sink.concurrency}`, sink.usual_write_seconds ? duration(sink.usual_write_seconds) : "–", sink.problem,
  ]));
  drawTable("refusals", ["Latest", "Count", "Route", "Status", "Reason"],
    refusals.map((row) => [clock(row.time), compact.format(row.count), row.route ?? "–", row.status, row.message]),
    "Nothing has been refused.");
  drawTable("quarantined", ["Time", "Route", "Message", "Reason"],
    quarantined.map((row) => [clock(row.time), row.route, row.message_id, row.reason]),
    "Nothing has been quarantined.");
  drawTable("tail", ["Time", "Route", "Message", "Data"],
    (tail ?? []).map((row) => [clock(row.time), row.route, row.message_id, row.data]),
    tail ? "No record has been stored yet." : "Off, since it shows payloads. To turn it on, set tail = 50 under [admin].");
}

async function refresh() {
  let problem;
  try {
    const response = await fetch(new URL("api/status", base), { signal: AbortSignal.timeout(5000) });
    const body = await response.json();
    if (!response.ok) throw new Error(body.message);
    status = body;
    document.body.classList.remove("stale");
    draw();
    if (status.reload_error) problem = `The last reload failed, so the old configuration is in use: ${status.reload_error}`;
    if (!status.ready) problem = "This instance is shutting down.";
  } catch (error) {
    document.body.classList.add("stale");
    problem = `No answer from this instance, so the figures below are old (${error.message}).`;
  }
  notice($("alert"), problem && [problem]);
}

$("pause-all").onclick = () => post("api/pause");
$("resume-all").onclick = () => post("api/resume");
$("search").oninput = drawRoutes;
$("more").lastElementChild.onclick = () => {
  mostCards += 4 * PAGE;
  drawRoutes();
};
for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
