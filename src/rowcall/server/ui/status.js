// Polls the server, and keeps a card for each model.

const POLL_MS = 1000, PATIENCE_MS = 3000, CHART_SECONDS = 300;
const base = location.origin + location.pathname.replace(/\/ui\/*$/, "");
const [main, pulse, trouble, login] = ["main", "#pulse", "#trouble", "#login"].map((s) => document.querySelector(s));
const cards = new Map();
let heardAt = null;

class KeyRefused extends Error {}

const modelPath = (name, version) => `/models/${encodeURIComponent(name)}${version ? `/versions/${version}` : ""}`;
const failures = (recent) => Object.values(recent.failed).reduce((a, b) => a + b, 0);
const rate = (recent) => (recent.answered + failures(recent)) / Math.max(1, recent.seconds);
const inOrder = new Intl.Collator("en", { numeric: true }).compare;

// For X-Requested-With, the server refuses a key without making the browser open its own prompt.
function request(path, options) {
  const key = sessionStorage.getItem(base), headers = { "X-Requested-With": "rowcall" };
  if (key) headers.Authorization = `Bearer ${key}`;
  return fetch(base + path, { ...options, headers, cache: "no-store" });
}

async function getJson(path) {
  const response = await request(path, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (response.status === 401) throw new KeyRefused("the key is refused");
  if (!response.ok) throw new Error(`status ${response.status}`);
  return parseExactly(await response.text());
}

function setPill(element, text, tone = "") {
  element.className = `${element.classList.contains("state") ? "state " : ""}pill ${tone}`;
  fill(element, text);
}

// A model that has loaded may still fail or hang. The last ten seconds or so tell.
function health(model) {
  if (model.state !== "READY") return ["unavailable", "bad"];
  const last = model.recent.steps.slice(-3), sum = (n) => last.reduce((total, step) => total + step[n], 0);
  if (sum(2) > sum(1)) return ["most requests fail", "bad"];
  return model.queued && !sum(1) && last.length === 3 ? ["rows wait, none is answered", "warn"] : ["ready", "good"];
}

class Card {
  constructor(name) {
    this.element = document.querySelector("template").content.firstElementChild.cloneNode(true);
    this.tryBox = new TryBox(this.part(".try"));
    this.rows = new Map();
    fill(this.part("h2"), name);
  }

  part(selector) {
    return this.element.querySelector(selector);
  }

  // It shows the version that the user chose, or else the default.
  draw() {
    const { versions, rollout } = this, stale = document.body.classList.contains("stale");
    const model = versions.find((v) => v.version === this.chosen) ?? versions.find((v) => v.default) ?? versions.at(-1);
    this.element.classList.toggle("down", !model.recent);
    fill(this.part(".version"), `version ${model.version}${model.default ? ", the default" : ""}`);
    setPill(this.part(".state"), ...(stale ? ["unknown"] : health(model)));
    fill(this.part(".reason"), model.reason && model.state === "READY" ? `The last load failed: ${model.reason}` : model.reason);
    this.drawVersions(model, stale);
    const shadows = (rollout?.versions ?? []).filter((each) => each.shadow);
    fill(this.part(".rollout"), ...shadows.map((each) => comparison(rollout, each, versions.some((v) => v.capture))));
    this.part(".rollout").hidden = !shadows.length;
    this.tryBox.follow(model, !model.default);
    if (model.recent) this.drawTraffic(model, stale);
  }

  drawVersions(shown, stale) {
    this.part(".versions").hidden = this.versions.length < 2;
    const rows = this.versions.map((model) => {
      if (!this.rows.has(model.version)) {
        const button = Object.assign(make("button", "", model.version), { title: "Show this version" });
        button.onclick = () => {
          this.chosen = this.versions.find((each) => each.default)?.version === model.version ? null : model.version;
          this.draw();
        };
        this.rows.set(model.version, make("tr", "", make("td", "", button)));
      }
      const row = this.rows.get(model.version), own = this.rollout?.versions.find((each) => each.version === model.version);
      row.querySelector("button").ariaPressed = model === shown;
      versionCells(model, own, stale).forEach((cell, n) => {
        const old = row.children[n + 1];
        if (!old?.isEqualNode(cell)) old ? old.replaceWith(cell) : row.append(cell);
      });
      return row;
    });
    arrange(this.part(".versions tbody"), rows);
  }

  drawTraffic({ recent, queued, cached, capture, signatures, independence }, stale) {
    const failed = failures(recent), ratio = (top, bottom) => (bottom ? top / bottom : null);
    const figures = [
      ["Requests/s", number(rate(recent))],
      ["Answered", count(recent.answered)],
      ["Failed", count(failed), failed ? "bad" : ""],
      ["p50", duration(recent.p50)],
      ["p99", duration(recent.p99)],
      ["Rows a batch", recent.batches ? number(recent.rows_computed / recent.batches) : "–"],
      ...(cached ? [["Cache hits", percent(ratio(recent.cache_hits, recent.cache_hits + recent.rows_computed))]] : []),
      ["Queued now", count(queued)],
    ];
    const span = recent.seconds < 100 ? `${Math.round(recent.seconds)} seconds` : `${Math.round(recent.seconds / 60)} minutes`;
    fill(this.part(".caption"), stale ? "No current figures." : `The last ${span}. p50 and p99 are estimates, for answered requests.`);
    fill(this.part(".figures"), ...figures.map((each) => figure(stale ? [each[0], "–"] : each)));
    const causes = Object.entries(recent.failed).filter(([, n]) => n).map(([cause, n]) => `${count(n)} ${cause.replace("_", " ")}`);
    const remarks = [
      causes.length && `Failures: ${causes.join(", ")}.`,
      capture && `Rows captured: ${count(capture.written)}${capture.dropped ? `, and ${count(capture.dropped)} dropped` : ""}.`,
      capture?.trouble && `Rows are dropped, since ${capture.trouble}.`,
    ];
    fill(this.part(".remarks"), stale ? "" : remarks.filter(Boolean).join(" "));
    const sides = signatures.map(([ins, outs]) => [...ins.map((t) => `input   ${t}`), ...outs.map((t) => `output  ${t}`)].join("\n"));
    fill(this.part(".signature"), [...sides, independence === "auto" ? "Rows are not yet probed." : `Rows are ${independence}.`].join("\n\n"));
    this.drawChart(recent.steps);
  }

  // A bar for each step, with its failures on top. The newest is at the right.
  drawChart(steps) {
    const rates = steps.map(([seconds, ...counts]) => counts.map((n) => n / Math.max(1, seconds)));
    const peak = Math.max(...rates.map(([answered, failed]) => answered + failed));
    const paths = ["", ""];
    let right = CHART_SECONDS;
    for (let n = steps.length - 1; n >= 0; right -= steps[n--][0]) {
      const width = Math.max(0.5, steps[n][0] - 0.7);
      let bottom = 100;
      rates[n].forEach((value, kind) => {
        const height = value && Math.max(2, (98 * value) / peak);
        if (height) paths[kind] += `M${right} ${bottom}h${-width}v${-height}h${width}z`;
        bottom -= height;
      });
    }
    ["path.answered", "path.failed"].forEach((selector, kind) => this.part(selector).setAttribute("d", paths[kind]));
    const keys = ["answered", "failed"].flatMap((kind) => [make("span", kind, "■"), `\u00a0${kind} `]);
    fill(this.part(".legend"), ...keys, `· peak\u00a0${number(peak)}/s`);
  }
}

// Moving an element would take the focus from it, so only what is out of place moves.
function arrange(parent, children) {
  for (const child of [...parent.children]) if (!children.includes(child)) child.remove();
  children.forEach((child, n) => parent.children[n] === child || parent.insertBefore(child, parent.children[n] ?? null));
}

async function update() {
  const models = await getJson("/ui/models");
  const names = [...new Set(models.map((model) => model.name))].sort(inOrder);
  const found = await Promise.all(names.map(async (name) => {
    const versions = models.filter((model) => model.name === name).sort((a, b) => inOrder(a.version, b.version));
    const rollout = versions.length > 1 ? await getJson(`${modelPath(name)}/rollout`).catch(() => null) : null;
    return [name, Object.assign(cards.get(name) ?? new Card(name), { versions, rollout })];
  }));
  cards.clear();
  for (const [name, card] of found) cards.set(name, card);
  arrange(main, [...cards.values()].map((card) => card.element));
}

// A refused key ends the polling, until the user gives another.
async function poll() {
  const error = await update().catch((caught) => caught), needsKey = error instanceof KeyRefused;
  if (!error) heardAt = new Date();
  document.body.classList.toggle("stale", Boolean(error));
  setPill(pulse, ...(needsKey ? ["needs a key", "warn"] : error ? ["no answer", "bad"] : ["live", "good"]));
  const since = heardAt ? ` What is below is from ${heardAt.toLocaleTimeString()}.` : "";
  const why = error?.name === "TimeoutError" ? `nothing within ${PATIENCE_MS / 1000} s` : error?.message;
  fill(trouble, needsKey ? "" : error ? `The server does not answer (${why}).${since}` : cards.size ? "" : "No model is loaded.");
  login.hidden = !needsKey;
  if (needsKey) {
    const refused = sessionStorage.getItem(base) !== null;
    fill(login.querySelector("label"), refused ? "The server refuses that key. Enter its API key." : "Enter the server's API key.");
    login.elements.key.focus();
  } else {
    setTimeout(poll, POLL_MS);
  }
  for (const card of cards.values()) card.draw();
}

login.onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem(base, login.elements.key.value.trim());
  login.reset();
  login.hidden = true;
  poll();
};
poll();
