// Elements, and values as people read them. A string only ever becomes a text node, never markup.

const MAX_ITEMS = 50, MAX_NUMBERS = 8, MAX_TEXT = 2000;

function make(tag, className = "", ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

// What has not changed stays in place, so that it can be selected and scrolled.
function fill(parent, ...children) {
  const fresh = parent.cloneNode();
  fresh.append(...children);
  if (!fresh.isEqualNode(parent)) parent.replaceChildren(...fresh.childNodes);
}

const number = (value, digits = 3) =>
  value.toLocaleString("en", value < 1000 ? { maximumSignificantDigits: digits } : { maximumFractionDigits: 0 });
const count = (value) => value.toLocaleString("en");
const duration = (seconds) => (seconds == null ? "–" : seconds < 1 ? `${number(1000 * seconds, 2)} ms` : `${number(seconds, 2)} s`);
// It is rounded down, so that only all is 100%.
const percent = (share) => (share == null ? "–" : `${Math.floor(share * 1e4 + 1e-9) / 100}%`);
const cut = (text, length) => (text.length > length ? `${text.slice(0, length)}…` : text);
const figure = ([name, value, className]) => make("div", "", make("dt", "", name), make("dd", className, value));

function bar(share) {
  const done = make("div");
  done.style.width = `${100 * Math.min(1, Math.max(0, share))}%`;
  return make("div", "bar", done);
}

function table(names, rows) {
  const line = (tag, cells) => make("tr", "", ...cells.map((cell) => make(tag, "", cell)));
  const body = make("tbody", "", ...rows.map((cells) => line("td", cells)));
  return make("div", "scroll", make("table", "", make("thead", "", line("th", names)), body));
}

// An integer that a float would round is kept whole.
const parseExactly = (text) =>
  JSON.parse(text, (_, value, read) =>
    typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(read?.source) ? BigInt(read.source) : value);

const isScalar = (value) => value === null || typeof value !== "object";
const isRecord = (value) => !isScalar(value) && !Array.isArray(value);
const scalar = (value) =>
  cut(String(typeof value === "number" && !Number.isInteger(value) ? +value.toPrecision(5) : value), MAX_TEXT);

// Any JSON value. A list with a number for each of `classes` is shown as the best of them.
function show(value, classes = null) {
  if (isScalar(value)) return scalar(value);
  const size = Object.keys(value).length;
  if (!size) return make("span", "note", "none");
  const more = size > MAX_ITEMS ? make("p", "note", `and ${count(size - MAX_ITEMS)} more`) : "";
  if (isRecord(value)) {
    const pairs = Object.entries(value).slice(0, MAX_ITEMS);
    return make("dl", "record", ...pairs.flatMap(([key, item]) => [make("dt", "", key), make("dd", "", show(item, isRecord(item) ? null : classes))]), more);
  }
  if (size === classes?.length && value.every(Number.isFinite)) return scores(value, classes);
  if (value.every(isScalar)) {
    const rest = size > MAX_NUMBERS ? make("span", "note", ` … ${count(size)} values`) : "";
    return make("span", "", value.slice(0, MAX_NUMBERS).map(scalar).join(", "), rest);
  }
  const first = value.slice(0, MAX_ITEMS);
  if (first.every(isRecord)) {
    const names = [...new Set(first.flatMap(Object.keys))].slice(0, MAX_ITEMS);
    const cells = (item) => names.map((name) => (Object.hasOwn(item, name) ? show(item[name]) : ""));
    return make("div", "", table(names, first.map(cells)), more);
  }
  const shape = [];
  for (let part = value; Array.isArray(part); part = part[0]) shape.push(part.length);
  const lines = first.slice(0, shape.length > 2 ? 2 : MAX_NUMBERS).map((item) => make("div", "", show(item)));
  return make("div", "", ...lines, size > lines.length ? make("p", "note", `… ${shape.join(" × ")} values`) : "");
}

function scores(values, classes) {
  const best = [...values.keys()].sort((a, b) => values[b] - values[a]).slice(0, 5);
  const areShares = values.every((value) => value >= 0 && value <= 1);
  const line = (n) => [make("span", "", String(classes[n])), areShares ? bar(values[n]) : make("span"), make("span", "n", areShares ? values[n].toFixed(4) : scalar(values[n]))];
  const rest = values.length > best.length ? make("p", "note", `the best ${best.length} of ${count(values.length)}`) : "";
  return make("div", "", make("div", "scores", ...best.flatMap(line)), rest);
}
