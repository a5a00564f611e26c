// The form that tries a request.

const MAX_BLANKS = 1 << 22;

// One input of the model. `json` gives its value as JSON text: the user's digits are sent as they were typed.
class Field {
  constructor(spec) {
    this.spec = spec;
    const isLong = spec.kind === "json" || spec.document;
    const input = (this.input = make(isLong ? "textarea" : spec.kind === "bool" ? "select" : "input", spec.kind));
    const type = spec.type + (spec.shape?.length ? ` [${spec.shape.join(", ")}]` : "");
    const title = make("span", "", spec.name, " ", make("span", "note", type));
    this.element = make("label", isLong || spec.kind === "file" ? "wide" : "", title, input);
    if (spec.kind === "file") Object.assign(input, { type: "file", accept: spec.accept, required: true, onchange: () => this.preview() });
    if (spec.kind === "bool") input.append(new Option("false"), new Option("true"));
    if (isLong) input.rows = 3;
    input.onkeydown = (event) => {
      if (isLong && event.key === "Enter" && (event.ctrlKey || event.metaKey)) input.form.requestSubmit();
    };
    if (spec.optional) input.placeholder = "missing";
    if ("blank" in spec) input.placeholder = `Paste JSON. If this stays empty, every value is ${JSON.stringify(spec.blank)}.`;
    if (spec.choices?.length) {
      const list = make("datalist", "", ...spec.choices.map((choice) => new Option(choice)));
      input.setAttribute("list", (list.id = `choices-${Math.random()}`));
      this.element.append(list);
    }
    input.spellcheck = false;
    input.value = spec.sample;
    input.oninput = () => (this.edited = true);
  }

  preview() {
    const old = this.element.querySelector("img"), [file] = this.input.files;
    if (old) URL.revokeObjectURL(old.src);
    old?.remove();
    if (!file?.type.startsWith("image/")) return;
    const image = Object.assign(make("img"), { src: URL.createObjectURL(file), alt: "", onerror: () => image.remove() });
    this.element.append(image);
  }

  json() {
    const { name, kind, type, optional, shape, blank } = this.spec, text = this.input.value.trim();
    if (!text && blank !== undefined) {
      if (shape.reduce((a, b) => a * b) > MAX_BLANKS) throw new Error(`${name} is too large for JSON: send it as a binary tensor.`);
      return shape.reduceRight((inner, size) => `[${Array(size).fill(inner)}]`, JSON.stringify(blank));
    }
    if (!text && optional) return "null";
    if (kind === "text") return JSON.stringify(this.input.value);
    // The server takes a boolean as 0 or 1, unless the model shows that the column is a quantity.
    if (/^(float|u?int)/.test(type) && /true|false/.test(text)) throw new Error(`${name}: expected a number, got a boolean`);
    try {
      JSON.parse(text);
      return text;
    } catch (error) {
      if (kind !== "number") throw new Error(`${name}: expected JSON. ${error.message}`);
      if (!text || !Number.isFinite(+text)) throw new Error(`${name}: expected a number, such as 1.5`);
      return String(+text);
    }
  }
}

class TryBox {
  constructor(element) {
    this.element = element;
    [this.list, this.outcome, this.answer, this.explain] = [".fields", ".outcome", ".answer", ".explain"].map((s) => element.querySelector(s));
    this.fields = [];
    element.ontoggle = () => {
      if (!this.fields.length) this.loaded = null;
      this.load();
    };
    element.querySelector("form").onsubmit = (event) => {
      event.preventDefault();
      this.send(event.submitter === this.explain);
    };
  }

  // With no version chosen, a request is routed as a caller's would be.
  follow(model) {
    this.model = model;
    this.element.hidden = !model.revision;
    this.load();
  }

  // After a swap, a field that the user has not changed gets the new model's sample.
  async load() {
    const { name, chosen, revision: wanted } = this.model;
    if (!this.element.open || !wanted || this.loaded === wanted) return;
    this.loaded = wanted;
    try {
      const form = await getJson(`/ui${modelPath(name, chosen)}/form`, null); // the model may have to load first
      if (this.loaded !== wanted) return;
      const same = (a, b) => ["name", "kind", "type", "shape"].every((key) => String(a[key]) === String(b[key]));
      this.fields = form.fields.map((spec) => this.fields.find((old) => old.edited && same(old.spec, spec)) ?? new Field(spec));
      this.classes = form.classes;
      this.explain.hidden = !form.is_tabular;
      this.list.replaceChildren(...this.fields.map((field) => field.element));
      this.pending?.abort();
      this.tell("");
    } catch (error) {
      if (!error.status) this.loaded = null; // a model that failed to load is not tried at each poll
      this.tell("", make("p", "error", `The form did not load: ${error.message}`));
    }
  }

  body() {
    if (this.fields[0]?.spec.kind === "file") return this.fields[0].input.files[0];
    const pairs = this.fields.map((field) => `${JSON.stringify(field.spec.name)}:${field.json()}`);
    return new Blob([`{${pairs}}`], { type: "application/json" });
  }

  // A new request gives up the one before it, so a slow answer never replaces a later one.
  async send(explain) {
    this.pending?.abort();
    const { signal } = (this.pending = new AbortController()), began = performance.now();
    const seconds = () => (performance.now() - began) / 1000;
    const ticker = setInterval(() => signal.aborted || this.tell(`Waiting for ${Math.round(seconds())} s…`), 1000);
    this.tell("Waiting…");
    try {
      const path = `${modelPath(this.model.name, this.model.chosen)}/predict${explain ? "?explain=true" : ""}`;
      const response = await request(path, { method: "POST", body: this.body(), signal });
      const text = await response.text(), version = response.headers.get("Rowcall-Version");
      signal.throwIfAborted();
      const took = `in ${duration(seconds())}${version ? ` by version ${version}` : ""}`;
      if (response.ok) {
        const raw = make("details", "", make("summary", "", "As JSON"), make("pre", "", cut(text, 100000)));
        const reply = parseExactly(text), { base_value, contributions, scale, ...outputs } = reply;
        this.tell(`Answered ${took}`, show(explain ? outputs : reply, this.classes), ...(explain ? explanation(reply, this.classes) : []), raw);
      } else {
        this.tell(`Status ${response.status} ${took}`, make("p", "error", errorIn(text)));
      }
    } catch (error) {
      if (!signal.aborted) this.tell("No answer", make("p", "error", error.message));
    }
    clearInterval(ticker);
  }

  tell(outcome, ...answer) {
    this.outcome.textContent = outcome;
    this.answer.replaceChildren(...answer);
  }
}

// A proxy's error may not be JSON.
function errorIn(text) {
  try {
    return JSON.parse(text).error ?? text;
  } catch {
    return cut(text, MAX_TEXT);
  }
}
