// A model's versions, and how each shadow compares with the default.

const ROLE_TONES = { default: "good", canary: "info", shadow: "info", held: "warn", withdrawn: "bad", unavailable: "bad" };
const MAX_DIFFERENCES = 8;

function versionTable({ name, chosen, versions }) {
  const rows = versions.map(({ version, state, reason, share, traffic, loaded }) => {
    const choice = traffic ? Object.assign(link(version, { model: name, version }), { ariaCurrent: version === chosen }) : version;
    const role = make("div", "", pill(state, ROLE_TONES[state]), " ", make("span", "note", reason || (loaded ? "" : "not loaded")));
    return keyed(version, [choice, role, current(percent(share)), ...trafficCells(traffic)]);
  });
  return table(["Version", "Role", "Share", ...Object.keys(TRAFFIC)], rows, "traffic");
}

// Rows that differ stay as they are while they are read. A button brings the newer ones.
class Comparisons {
  constructor(element) {
    Object.assign(this, { element, rows: new Map() });
    element.onclick = ({ target }) => {
      if (!target.matches("button")) return;
      this.rows.delete(target.value);
      this.draw(this.model);
    };
  }

  draw(model) {
    this.model = model;
    fill(this.element, ...model.versions.filter((each) => each.shadow).map((each) => keyed(each.version, this.comparison(each))));
  }

  comparison({ version, state, shadow }) {
    const rule = this.model.promote, other = shadow.against, key = `${version} ${other}`;
    const disagrees = rule && shadow.agreement !== null && shadow.agreement < rule.min_agreement;
    const figures = [
      [shadow.agreement_on ? `Agreement on ${shadow.agreement_on}` : "Agreement", current(percent(shadow.agreement), disagrees ? "bad" : "")],
      ["Rows that differ", `${count(shadow.disagreements)} of ${count(shadow.rows)}`],
      ["Largest difference", shadow.max_difference === null ? "–" : String(+Number(shadow.max_difference).toPrecision(3))],
      ["Rows failed", current(count(shadow.errors), shadow.errors ? "bad" : "")],
      ["Rows skipped", count(shadow.skipped)],
      ["Mean time", make("span", "", duration(shadow.seconds), make("p", "note", `version ${other}: ${duration(shadow.default_seconds)}`))],
    ];
    const parts = [make("h3", "", `Version ${version} against version ${other}`), make("dl", "figures", ...figures.map(figure))];
    if (shadow.error) parts.push(make("p", "trouble bad", "Its last error: ", make("code", "", shadow.error)));
    if (rule && state === "shadow") {
      const need = `Promotion needs ${count(rule.rows)} distinct rows, and agreement on ${percent(rule.min_agreement)} of them.`;
      parts.push(bar(shadow.rows / rule.rows), make("p", "note", need));
    }
    if (!this.rows.get(key)?.differing_rows.length || shadow.rows < this.rows.get(key).rows) this.rows.set(key, shadow);
    const read = this.rows.get(key), newer = shadow.disagreements - read.disagreements;
    if (read.differing_rows.length) {
      const button = Object.assign(make("button", "plain", `${count(newer)} newer`), { value: key, disabled: !newer });
      const rows = read.differing_rows.map((row) => [show(row.inputs), differences(row, other, version)]);
      const title = make("header", "", make("h4", "", "Rows that differ"), button);
      parts.push(keyed("rows", make("div", "", title, table(["Inputs", "Outputs that differ"], rows, "stacked"))));
    } else if ((shadow.disagreements || shadow.errors) && !this.model.shows_data) {
      parts.push(make("p", "note", "To see the rows that differ and an error's message, give the server --capture, and a key if it is public."));
    }
    return make("div", "shadow", ...parts);
  }
}

// Each value that differs, by its place. Changed labels come first, and then the largest changes.
function differences(row, ...versions) {
  const found = (place, a, b) => {
    if (isScalar(a) || isScalar(b)) return a === b ? [] : [[place, a, b]];
    const within = (key) => (!place ? key : /^\d+$/.test(key) ? `${place}[${key}]` : `${place}.${key}`);
    return [...new Set([a, b].flatMap(Object.keys))].flatMap((key) => found(within(key), a[key] ?? null, b[key] ?? null));
  };
  const size = ([, a, b]) => (typeof a === "number" && typeof b === "number" ? Math.abs(a - b) : Number.MAX_VALUE);
  const all = found("", row.default, row.shadow).sort((x, y) => size(y) - size(x));
  const rows = all.slice(0, MAX_DIFFERENCES).map(([place, a, b]) => [place, show(a), show(b)]);
  const rest = all.length > rows.length ? make("p", "note", `and ${count(all.length - rows.length)} smaller`) : "";
  return make("div", "", table(["Output", ...versions.map((version) => `Version ${version}`)], rows, "differences"), rest);
}
