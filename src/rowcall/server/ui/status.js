// Polls the server, and draws the summary and the list of models. The address says what is open.

const POLL_MS = 1000, MS_A_MODEL = 2, PATIENCE_MS = 3000, PAGE_ROWS = 50;
const base = location.origin + location.pathname.replace(/\/ui\/*$/, "");
const part = (selector) => document.querySelector(selector);
const [login, filter] = ["#login", "#filter"].map(part);
const TONES = { bad: "failing", warn: "to check", good: "fine" };
let overview, view, heardAt, timer, polls = 0, limit = PAGE_ROWS, stale = false;

const modelPath = (name, version) => `/models/${encodeURIComponent(name)}${version ? `/versions/${version}` : ""}`;
const query = (values) => new URLSearchParams(Object.entries(values).filter(([, value]) => value));
const address = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const link = (text, values) => Object.assign(make("a", "", text), { href: `#${query({ filter: filter.value, ...values })}` });

// Figures that the server no longer confirms must not look current.
const current = (text, tone = "") => make("span", stale ? "" : tone, stale ? "–" : text);
const pill = (text, tone = "") => make("span", `pill ${stale ? "" : tone}`, stale ? "unknown" : text);
const statePill = (model) => (model.tone === "good" ? (model.state === "loaded" ? pill("ready", "good") : pill(model.state)) : pill(TONES[model.tone], model.tone));

const TRAFFIC = {
  "Requests/s": (traffic) => current(number(traffic.rate)),
  Failed: (traffic) => current(count(traffic.failed), traffic.failed ? "bad" : ""),
  "Callers' errors": (traffic) => current(count(traffic.callers)),
  p99: (traffic) => current(duration(traffic.p99)),
};
const trafficCells = (traffic) => Object.values(TRAFFIC).map((cell) => (traffic ? cell(traffic) : "–"));
const caption = ({ seconds }) =>
  `Requests/s is the current rate. The rest cover the last ${seconds < 100 ? `${Math.round(seconds)} seconds` : `${Math.round(seconds / 60)} minutes`}.`;

// For X-Requested-With, the server refuses a key without making the browser open its own prompt.
function request(path, options) {
  const key = sessionStorage.getItem(base), headers = { "X-Requested-With": "rowcall" };
  if (key) headers.Authorization = `Bearer ${key}`;
  return fetch(base + path, { ...options, headers, cache: "no-store" });
}

async function getJson(path, signal = AbortSignal.timeout(PATIENCE_MS)) {
  const response = await request(path, { signal }), text = await response.text();
  if (!response.ok) throw Object.assign(new Error(errorIn(text) || `status ${response.status}`), { status: response.status });
  return parseExactly(text);
}

function drawSummary(alerts) {
  const { total, counts = {}, notices = [] } = overview ?? {};
  const tones = Object.keys(TONES).filter((tone) => counts[tone]);
  const pills = tones.map((tone) => pill(`${count(counts[tone])} ${TONES[tone]}`, tone));
  if (notices.length) pills.unshift(pill("server trouble", "warn"));
  fill(part("#summary"), ...(stale ? [make("span", "pill bad", login.hidden ? "no answer" : "needs a key")] : total ? pills : [pill("no models", "warn")]));
  fill(part("#alerts"), ...alerts.map((text) => make("p", "trouble bad", text)), ...notices.map((text) => make("p", "trouble warn", text)));
  const worst = tones[0] === "good" ? null : tones[0];
  document.title = `${stale ? "no answer · " : worst ? `${count(counts[worst])} ${TONES[worst]} · ` : ""}rowcall`;
  Object.assign(part("#back"), { hidden: !address().model, href: link("", {}).href });
}

function drawList({ models, matches }) {
  const rows = models.map((model) => {
    const [first, ...others] = model.troubles;
    const trouble = first ? make("p", "note", first.text + (others.length ? ` (and ${others.length} more)` : "")) : "";
    const name = make("div", "", link(model.name, { model: model.name }), make("span", "note", model.default ? ` v${model.default}` : ""), trouble);
    return keyed(model.name, [statePill(model), name, ...trafficCells(model.traffic)]);
  });
  fill(part("#models"), rows.length ? table(["State", "Model", ...Object.keys(TRAFFIC)], rows, "traffic") : "");
  fill(part("#shown"), rows.length ? `${count(rows.length)} of ${count(matches)} models. ${caption(models[0].traffic)}` : "No model matches.");
  part("#more").hidden = rows.length === matches;
}

// Only the last poll that began draws. A refused key ends the polling, until the user gives another.
async function poll() {
  clearTimeout(timer);
  const own = ++polls, { model, version } = address();
  let list, name, details, error;
  try {
    list = await getJson(`/ui/models?${query({ filter: filter.value, limit: model ? 0 : limit })}`);
    name = model ?? list.only;
    if (name) details = await getJson(`/ui${modelPath(name)}?${query({ version })}`);
  } catch (caught) {
    error = caught;
  }
  if (own !== polls) return;
  const needsKey = error?.status === 401, isGone = list && error?.status === 404, alerts = [];
  login.hidden = !needsKey;
  document.body.classList.toggle("stale", (stale = Boolean(error) && !isGone));
  if (!stale) [overview, heardAt] = [list, new Date()];
  if (!stale && view?.name !== details?.name) view = details && new ModelView(part("#model"), details.name);
  if (needsKey) {
    const refused = sessionStorage.getItem(base) !== null;
    fill(login.querySelector("label"), refused ? "The server refuses that key. Enter its API key." : "Enter the server's API key.");
    login.elements.key.focus();
  } else {
    timer = setTimeout(poll, POLL_MS + MS_A_MODEL * (overview?.total ?? 0)); // the server judges every model at each poll
    const why = error?.name === "TimeoutError" ? `nothing within ${PATIENCE_MS / 1000} s` : error?.message;
    const since = heardAt ? ` What is below is from ${heardAt.toLocaleTimeString()}.` : "";
    if (error) alerts.push(isGone ? why : `The server does not answer (${why}).${since}`);
  }
  drawSummary(alerts);
  const opened = view && part("#model").hidden, closed = !view && !part("#model").hidden;
  part("#model").hidden = !view;
  part("#list").hidden = Boolean(view) || !overview || Boolean(model);
  if (view) view.draw(details);
  else if (overview) drawList(overview);
  // The element that had the focus has just been hidden.
  if (opened && model) part("h2").focus();
  if (closed) ([...document.querySelectorAll("#models tr")].find((row) => row.key === part("h2").textContent)?.querySelector("a") ?? filter).focus();
}

login.onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem(base, login.elements.key.value.trim());
  login.reset();
  login.hidden = true;
  poll();
};
filter.oninput = () => location.replace(link("", {}).href);
filter.form.onsubmit = async (event) => {
  event.preventDefault();
  await poll();
  part("#models a")?.click();
};
part("#more").onclick = () => {
  limit *= 4;
  poll();
};
onkeydown = (event) => {
  if (event.key !== "/" || event.target.matches("input, textarea") || part("#list").hidden) return;
  event.preventDefault();
  filter.select();
};
onhashchange = () => {
  filter.value = address().filter ?? "";
  poll();
};
onhashchange();
