// Elements, and values as people read them. A string only ever becomes a text node, never markup.

const MAX_ITEMS = 50, MAX_NUMBERS = 8, MAX_LISTED = 4096, MAX_BARS = 12, MAX_TEXT = 2000;

function make(tag, className = "", ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

const keyed = (key, item) => Object.assign(item, { key });

// Changes only what differs, so that the focus, a selection and a scroll position last. Nodes pair by key or place.
function fill(parent, ...children) {
  const focused = document.activeElement, olds = new Map([...parent.childNodes].map((old, n) => [old.key ?? n, old]));
  const nodes = [...make("div", "", ...children.filter((child) => child !== "")).childNodes].map((node, n) => {
    const old = olds.get(node.key ?? n);
    if (old?.isEqualNode(node)) return old;
    if (old?.nodeName !== node.nodeName || node instanceof Text) return node;
    for (const { name } of [...old.attributes]) if (!node.hasAttribute(name) && name !== "open") old.removeAttribute(name);
    for (const { name, value } of node.attributes) old.setAttribute(name, value);
    fill(old, ...node.childNodes);
    return old;
  });
  for (const old of olds.values()) if (!nodes.includes(old)) old.remove();
  nodes.forEach((node, n) => parent.childNodes[n] === node || parent.insertBefore(node, parent.childNodes[n] ?? null));
  if (document.activeElement !== focused) focused?.focus({ preventScroll: true });
}

const number = (value, digits = 3) =>
  value.toLocaleString("en", value < 1000 ? { maximumSignificantDigits: digits } : { maximumFractionDigits: 0 });
const count = (value) => value.toLocaleString("en");
const duration = (seconds) => (seconds == null ? "–" : seconds < 1 ? `${number(1000 * seconds, 2)} ms` : `${number(seconds, 2)} s`);
// It is rounded down, so that only all is 100%.
const percent = (share) => (share == null ? "–" : `${Math.floor(share * 1e4 + 1e-9) / 100}%`);
const ago = (s) => `${s < 100 ? `${Math.round(s)} s` : s < 6000 ? `${Math.round(s / 60)} min` : `${Math.round(s / 3600)} h`} ago`;
const cut = (text, length) => (text.length > length ? `${text.slice(0, length)}…` : text);
const figure = ([name, value]) => make("div", "", make("dt", "", name), make("dd", "", value));

function bar(share) {
  const done = make("div");
  done.style.width = `${100 * Math.min(1, Math.max(0, share))}%`;
  return make("div", "bar", done);
}

function table(names, rows, className = "") {
  const line = (tag, cells) => keyed(cells.key, make("tr", "", ...cells.map((cell) => make(tag, "", cell))));
  const body = make("tbody", "", ...rows.map((cells) => line("td", cells)));
  return make("div", "scroll", make("table", className, make("thead", "", line("th", names)), body));
}

// An integer that a float would round is kept whole.
const parseExactly = (text) =>
  JSON.parse(text, (_, value, read) =>
    typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(read?.source) ? BigInt(read.source) : value);

const isScalar = (value) => value === null || typeof value !== "object";
const isRecord = (value) => !isScalar(value) && !Array.isArray(value);

// No digit is dropped but those that a float32 gained when it was widened.
function scalar(value) {
  const isWidened = typeof value === "number" && !Number.isInteger(value) && Math.fround(value) === value && String(value).length > 12;
  const spellings = isWidened ? [6, 7, 8, 9].map((digits) => +value.toPrecision(digits)) : [];
  return cut(String(spellings.find((each) => Math.fround(each) === value) ?? value), MAX_TEXT);
}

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
    const list = (length) => value.slice(0, length).map(scalar).join(", ");
    if (size <= MAX_NUMBERS) return make("span", "", list(size));
    return make("details", "values", make("summary", "", `${list(MAX_NUMBERS)} … ${count(size)} values`), list(MAX_LISTED), size > MAX_LISTED ? " …" : "");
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

// How far each column moves the answer from the base value: bars on either side of zero, the longest first.
function explanation({ base_value, contributions, scale, label }, classes) {
  const all = Object.entries(contributions).sort(([, a], [, b]) => Math.abs(b) - Math.abs(a));
  const sum = (pairs) => pairs.reduce((total, [, value]) => total + value, 0), rest = all.slice(MAX_BARS);
  const shown = [...all.slice(0, MAX_BARS), ...(rest.length ? [[`${count(rest.length)} other columns`, sum(rest)]] : [])];
  const longest = Math.max(...shown.map(([, value]) => Math.abs(value))) || 1;
  const digits = (value) => number(Math.abs(value), 4), signed = (value) => (value < 0 ? "−" : "") + digits(value);
  const line = ([name, value]) => {
    const both = make("div", "sides", bar(-value / longest), bar(value / longest));
    return [make("span", "", name), both, make("span", "n", (value > 0 ? "+" : "") + signed(value))];
  };
  const total = make("p", "note", `From a base value of ${signed(base_value)} to ${signed(base_value + sum(all))}`);
  const subject = !classes ? "" : classes.length === 2 ? " to the positive class" : ` to ${label ?? "the best class"}`;
  return [make("h4", "", `Contributions${subject} (${scale})`), make("div", "scores", ...shown.flatMap(line)), total];
}
