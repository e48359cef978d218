// Everything from the space enters the page as a text node, so no entry can become markup.

const CARD = { width: 250, height: 186, gapX: 48, gapY: 20, pad: 14 };
const INNER = CARD.width - 2 * CARD.pad;
const HISTORY = 60; // samples, one a second

const $ = (id) => document.getElementById(id);
const number = (n) => n.toLocaleString("en", { maximumFractionDigits: n < 10 ? 1 : 0 });

let samples = [];
let deadShown = null;

function builder(create) {
  return (tag, attributes = {}, ...children) => {
    const node = create(tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    node.append(...children);
    return node;
  };
}
const html = builder((tag) => document.createElement(tag));
const svg = builder((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));

async function call(path, body) {
  const response = await fetch(`v1/spaces${path}`, {
    method: body ? "POST" : "GET",
    headers: { Authorization: `Bearer ${sessionStorage.token ?? ""}` },
    body: body && JSON.stringify(body),
  });
  $("login").hidden = response.status !== 401;
  const answer = await response.json();
  if (!response.ok) throw new Error(response.status === 401 ? (sessionStorage.token ? "That token is wrong." : "") : answer.error);
  return answer;
}

function rates(pipeline, stage) {
  const done = (sample) => sample.pipelines.find((p) => p.name === pipeline.name)?.stages.find((s) => s.name === stage.name)?.done;
  return samples.slice(1).map((sample, i) => (done(sample) - done(samples[i])) / (sample.at - samples[i].at) || 0);
}

function card(pipeline, stage, at) {
  const history = rates(pipeline, stage);
  const peak = Math.max(...history, 1);
  const x = (i) => (INNER * (i + HISTORY - history.length)) / (HISTORY - 1);
  const points = history.map((rate, i) => `${x(i)},${140 - (36 * rate) / peak}`);
  const level = stage.depth >= stage.high ? "bad" : stage.depth > stage.low ? "warn" : "good";
  const low = (INNER * stage.low) / stage.high;
  const wanted = stage.wanted === null || stage.wanted === stage.replicas ? "" : ` → ${stage.wanted}`;
  const text = (y, look, content, left = look.includes("end") ? INNER : 0) => svg("text", { x: left, y, class: look }, content);
  return svg("g", { transform: `translate(${at.x + CARD.pad} ${at.y})`, "data-stage": stage.name },
    svg("title", {}, stage.name),
    svg("rect", { class: "stage", x: -CARD.pad, width: CARD.width, height: CARD.height, rx: 8 }),
    text(26, "name", stage.name.length > 14 ? `${stage.name.slice(0, 13)}…` : stage.name),
    text(26, "quiet end", `${stage.replicas}${wanted} replica${stage.replicas === 1 && !wanted ? "" : "s"}`),
    text(50, "depth", `${number(stage.depth)} queued`),
    text(50, "quiet end", `${number(stage.running)} running`),
    svg("rect", { class: "track", y: 57, width: INNER, height: 8, rx: 2 }),
    svg("rect", { class: level, y: 57, width: INNER * Math.min(stage.depth / stage.high, 1), height: 8, rx: 2 }),
    svg("path", { class: "mark", d: `M${low} 55v12M${INNER} 55v12` }),
    text(80, "quiet middle", `low ${number(stage.low)}`, Math.min(Math.max(low, 24), INNER - 112)),
    text(80, "quiet end", `high ${number(stage.high)}`),
    svg("rect", { class: "track", y: 140, width: INNER, height: 1 }),
    svg("polygon", { class: "rate", points: points.length ? [`${x(0)},140`, ...points, `${INNER},140`].join(" ") : "" }),
    text(99, "", `${number(history.at(-1) ?? 0)}/s`),
    text(99, "quiet end", "last minute"),
    text(167, "done", `${number(stage.done)} done`),
    text(167, stage.dead ? "bad end" : "quiet end", `${number(stage.failed)} failed, ${number(stage.dead)} dead`));
}

// A stage stands one column to the right of the furthest earlier stage that feeds it.
function layout(pipeline) {
  const places = new Map();
  const rows = [];
  for (const stage of pipeline.stages) {
    const id = `${pipeline.name}/${stage.name}`;
    const feeders = [...places.values()].filter((place) => place.stage.feeds.includes(id));
    const column = Math.max(-1, ...feeders.map((place) => place.column)) + 1;
    const row = (rows[column] = (rows[column] ?? -1) + 1);
    places.set(id, { stage, column, x: 24 + column * (CARD.width + CARD.gapX), y: 16 + row * (CARD.height + CARD.gapY) });
  }
  return places;
}

function edge(from, to) {
  const [x1, y1, x2, y2] = [from.x + CARD.width, from.y + 61, to.x, to.y + 61];
  const over = Math.min(from.y, to.y) - 10;
  const line = to.column === from.column + 1 ? `C${x1 + 30} ${y1} ${x2 - 30} ${y2} ${x2} ${y2}` : `h16V${over}H${x2 - 18}V${y2}H${x2}`;
  return svg("path", { class: "edge", d: `M${x1} ${y1}${line}m-7 -5l7 5l-7 5` });
}

function graph(pipeline, now) {
  const places = layout(pipeline);
  const all = [...places.values()];
  const edges = all.flatMap((from) => from.stage.feeds.filter((id) => places.has(id)).map((id) => edge(from, places.get(id))));
  const width = Math.max(...all.map((place) => place.x)) + CARD.width + 20;
  const height = Math.max(...all.map((place) => place.y)) + CARD.height + 8;
  const remarks = pipeline.stages.flatMap(({ name, note, next_retry: retry }) => [
    note && `${name}: ${note}`,
    retry && `${name}: attempt ${retry.attempt} in ${Math.max(retry.at - now, 0).toFixed(0)} s, after ${retry.error}`,
  ]);
  return html("section", {},
    html("h2", {}, pipeline.paused ? `${pipeline.name} (paused)` : pipeline.name),
    svg("svg", { width, height }, ...edges, ...all.map((place) => card(pipeline, place.stage, place))),
    ...remarks.filter(Boolean).map((remark) => html("p", {}, remark)));
}

function contents(status) {
  const row = (name, value, look = "") => html("tr", { class: look }, html("td", {}, name), html("td", {}, value));
  return [
    ...Object.entries(status.kinds).sort().map(([kind, count]) => row(kind, number(count))),
    ...Object.entries(status.stranded).map(([kind, count]) => row(`${kind}: no stage takes these`, number(count), "error")),
    row("Open transactions", number(status.transactions)),
    ...Object.entries(status.usage).map(([who, use]) => row(who, `${number(use.tasks)} tasks, ${number(use.cpu_seconds)} CPU s`)),
  ];
}

const retry = (ids) => call(`/${$("space").value}/dead/retry`, { ids }).then(refresh).catch(complain);

function deadLetter(letter) {
  const button = html("button", {}, "Retry");
  button.onclick = () => retry([letter.id]);
  return html("details", {},
    html("summary", {}, html("b", {}, letter.stage), " ", html("span", { class: "error" }, letter.error)),
    html("p", {}, `${new Date(letter.at * 1000).toLocaleString()}, after ${letter.attempts} attempt(s)`),
    html("pre", {}, letter.entry ? JSON.stringify(letter.entry).slice(0, 4000) : "The entry is over 512 KiB."),
    letter.traceback && html("pre", {}, letter.traceback),
    button);
}

// Redrawn only when they change, so that one that is open stays open.
async function showDeadLetters(status) {
  const counts = status.pipelines.flatMap((pipeline) => pipeline.stages.map((stage) => [stage.dead, stage.tallies.dead]));
  if (deadShown === (deadShown = JSON.stringify([status.name, counts]))) return;
  const letters = await call(`/${status.name}/dead`);
  $("dead").replaceChildren(...(letters.length ? letters.map(deadLetter) : [html("p", {}, "None.")]));
  $("retry-all").hidden = !letters.length;
}

async function refresh() {
  const spaces = await call("");
  if (spaces.join() !== [...$("space").options].map((option) => option.value).join()) {
    const chosen = $("space").value;
    $("space").replaceChildren(...spaces.map((name) => new Option(name, name, false, name === chosen)));
  }
  if (!spaces.length) throw new Error("This server has no spaces yet.");
  const status = await call(`/${$("space").value}/status`);
  samples = [...samples.filter((sample) => sample.name === status.name).slice(-HISTORY), status];
  const scrolled = [...$("pipelines").children].map((section) => section.scrollLeft);
  $("pipelines").replaceChildren(...status.pipelines.map((pipeline) => graph(pipeline, status.at)));
  scrolled.forEach((left, i) => $("pipelines").children[i]?.scrollTo({ left }));
  $("contents").replaceChildren(...contents(status));
  await showDeadLetters(status);
  document.querySelector("main").hidden = false;
  $("trouble").textContent = "";
}

function complain(error) {
  deadShown = null;
  $("trouble").textContent = error instanceof TypeError ? "The service does not answer." : error.message;
}

if (location.hash) {
  sessionStorage.token = decodeURIComponent(location.hash.slice(1));
  history.replaceState(null, "", location.pathname);
}
$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.token = event.target.token.value.trim();
};
$("retry-all").onclick = () => retry(null);
for (;;) {
  await refresh().catch(complain);
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
