// A model's versions, and how each shadow compares with the default.

const ROLE_TONES = { default: "good", canary: "info", shadow: "info", held: "warn", withdrawn: "bad", unavailable: "bad" };

// The cells of a version's row, after the first. `own` is its part of the rollout, if that is known.
function versionCells(model, own, stale) {
  const role = model.state !== "READY" ? "unavailable" : (own?.state ?? (model.default ? "default" : "standby"));
  const recent = stale ? null : model.recent, failed = recent && failures(recent);
  const cell = (text, tone = "") => make("td", `n ${tone}`, text);
  return [
    make("td", "", make("span", `pill ${ROLE_TONES[role] ?? ""}`, role), make("span", "note", model.reason || own?.reason || "")),
    cell(stale ? "–" : percent(own?.share)),
    cell(recent ? number(rate(recent)) : "–"),
    cell(recent ? count(failed) : "–", failed ? "bad" : ""),
    cell(duration(recent?.p50)),
    cell(duration(recent?.p99)),
  ];
}

function comparison(rollout, { version, shadow }, captures) {
  const rule = rollout.promote, base = rollout.default_version;
  const disagrees = rule && shadow.agreement !== null && shadow.agreement < rule.min_agreement;
  const figures = [
    [shadow.agreement_on ? `Agreement on ${shadow.agreement_on}` : "Agreement", percent(shadow.agreement), disagrees ? "bad" : ""],
    ["Rows that differ", `${count(shadow.disagreements)} of ${count(shadow.rows)}`],
    ["Largest difference", shadow.max_difference === null ? "–" : scalar(+shadow.max_difference.toPrecision(3))],
    ["Rows failed", count(shadow.errors), shadow.errors ? "bad" : ""],
    ["Rows skipped", count(shadow.skipped)],
    ["Mean time", make("span", "", duration(shadow.seconds), make("p", "note", `default: ${duration(shadow.default_seconds)}`))],
  ];
  const parts = [make("h3", "", `Version ${version} against version ${base}`), make("dl", "figures", ...figures.map(figure))];
  if (rule) {
    const need = `Promotion needs ${count(rule.rows)} distinct rows, and agreement on ${percent(rule.min_agreement)} of them.`;
    parts.push(bar(shadow.rows / rule.rows), make("p", "note", need));
  }
  if (shadow.differing_rows.length) {
    const rows = shadow.differing_rows.map((row) => [show(row.inputs), show(row.default), show(row.shadow)]);
    parts.push(make("h4", "", "Recent rows that differ"), table(["Inputs", `Version ${base}`, `Version ${version}`], rows));
  } else if (shadow.disagreements && !captures) {
    parts.push(make("p", "note", "To see the rows that differ, start the server with --capture."));
  }
  return make("div", "shadow", ...parts);
}
