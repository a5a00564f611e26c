// The open model: its trouble, its traffic, its versions and their last errors.

const CHART_SECONDS = 300;
const KINDS = { answered: "answered", callers: "callers' errors", failed: "failed" };
const CAUSES = { invalid_input: "invalid input", cancelled: "given up by the caller", model: "error in the model" };

class ModelView {
  constructor(element, name) {
    element.replaceChildren(document.querySelector("template").content.cloneNode(true));
    Object.assign(this, { name, part: (selector) => element.querySelector(selector) });
    this.tryBox = new TryBox(this.part(".try"));
    this.comparisons = new Comparisons(this.part(".rollout"));
    fill(this.part("h2"), name);
  }

  // Without `model`, it draws the last one again.
  draw(model = this.model) {
    const { chosen, versions, troubles, errors, signature } = (this.model = model);
    fill(this.part(".version"), ...(chosen ? [`version ${chosen} · `, link("all versions", { model: this.name })] : [versions.length > 1 ? "all versions" : versions[0] ? `version ${versions[0].version}` : ""]));
    fill(this.part(".state"), statePill(model));
    fill(this.part(".troubles"), ...troubles.map(({ tone, text }) => make("p", `trouble ${tone}`, text)));
    this.drawTraffic(model);
    this.drawChart(model.steps);
    fill(this.part(".versions"), versions.length > 1 ? versionTable(model) : "");
    const rows = errors.map((error) => [`v${error.version}`, ago(error.age), CAUSES[error.cause] ?? error.cause, make("code", "", error.text)]);
    const hint = model.shows_data ? "" : make("p", "note", "An error's message may quote a caller's data, so it needs --capture, and on a public server a key.");
    fill(this.part(".errors"), ...(rows.length ? [make("h3", "", "Last errors"), table(["Version", "When", "Cause", "Error"], rows, "stacked"), hint] : []));
    this.comparisons.draw(model);
    this.tryBox.follow(model);
    this.part(".signature").hidden = !signature;
    fill(this.part(".signature pre"), signature);
  }

  drawTraffic({ traffic, queued, cached, capture }) {
    const shared = (name) => [name, TRAFFIC[name](traffic)];
    const figures = [
      shared("Requests/s"),
      ["Answered", current(count(traffic.answered))],
      ...["Failed", "Callers' errors"].map(shared),
      ["p50", current(duration(traffic.p50))],
      shared("p99"),
      ["Rows a batch", current(traffic.batch ? number(traffic.batch) : "–")],
      ...(cached ? [["Cache hits", current(percent(traffic.hits))]] : []),
      ["Queued now", current(count(queued))],
    ];
    fill(this.part(".caption"), stale ? "No current figures." : `${caption(traffic)} p50 and p99 are estimates, for answered requests.`);
    fill(this.part(".figures"), ...figures.map(figure));
    const causes = Object.entries(traffic.causes).filter(([, n]) => n).map(([cause, n]) => `${CAUSES[cause] ?? cause} ${count(n)}`);
    const remarks = [
      causes.length && `By cause: ${causes.join(", ")}.`,
      capture && `Rows captured: ${count(capture.written)}${capture.dropped ? `, and ${count(capture.dropped)} dropped` : ""}.`,
    ];
    fill(this.part(".remarks"), stale ? "" : remarks.filter(Boolean).join(" "));
  }

  // A bar for each step, with its failures on top. The newest is at the right.
  drawChart(steps) {
    const rates = steps.map(([seconds, ...counts]) => counts.map((n) => n / Math.max(1, seconds)));
    const peak = Math.max(...rates.map((each) => each.reduce((a, b) => a + b)));
    const paths = ["", "", ""];
    let right = CHART_SECONDS;
    for (let n = steps.length - 1; n >= 0; right -= steps[n--][0]) {
      const width = Math.max(0.5, steps[n][0] - 0.7);
      let bottom = 100;
      rates[n].forEach((value, kind) => {
        const height = value && Math.max(3, (94 * value) / peak);
        if (height) paths[kind] += `M${right} ${bottom}h${-width}v${-height}h${width}z`;
        bottom -= height;
      });
    }
    Object.keys(KINDS).forEach((kind, n) => this.part(`path.${kind}`).setAttribute("d", paths[n]));
    const keys = Object.entries(KINDS).flatMap(([kind, text]) => [make("span", kind, "■"), `\u00a0${text.replace(" ", "\u00a0")} `]);
    fill(this.part(".legend"), ...keys, `· peak\u00a0${number(peak)}/s`);
  }
}
