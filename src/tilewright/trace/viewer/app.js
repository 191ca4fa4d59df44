// Where the reader is in the trace, and the ways to move.

class App {
  constructor(trace, packed) {
    Object.assign(this, { trace, packed, mode: "access", allOps: false, follows: false });
    Object.assign(this, { records: [], listed: [], shown: [], rivals: [] });
    this.findings = trace.report.findings.map((finding, i) => ({ ...finding, links: trace.links[i] ?? [] }));
    this.source = new SourcePanel(this);
    this.grid = new GridPanel(this);
    this.steps = new StepsPanel(this);
    this.tensors = new TensorsPanel(this);
    this.pending = Promise.resolve();
  }

  get record() {
    return this.records[this.step];
  }

  // Moves run in order, since unpacking a launch takes a moment.
  queue(move) {
    return (this.pending = this.pending.then(move).catch(showFailure));
  }

  go(to) {
    return this.queue(() => this.move(to));
  }

  // What is not given stays if it can, and otherwise starts over.
  async move({ launch = this.launchIndex, program, step, finding = this.finding }) {
    if (launch !== this.launchIndex) await this.open(launch);
    if (!this.launch.traced.has(program)) program = this.program ?? this.launch.traced.keys().next().value;
    if (program !== this.program) {
      const op = this.record?.op, turn = op && this.stepsOf(op).indexOf(this.step);
      this.program = program;
      this.records = program === undefined ? [] : this.launch.records(program);
      this.listedFor = null;
      this.tensors.showProgram();
      const same = op ? this.stepsOf(op) : [];
      this.step = same[turn] ?? same.at(-1) ?? Math.max(this.records.findIndex((r) => r.access), 0);
    }
    if (this.records[step]) this.step = step;
    if (this.record && !isMain(this.record.op)) this.allOps = true;
    this.finding = finding;
    this.atFindingsLine = false;
    this.update();
  }

  async open(index) {
    const header = this.trace.launches[index];
    this.launch = new Launch(header, this.trace.kernels[header.ops], await inflate(this.packed[index]));
    for (const tensor of this.launch.tensors) tensor.layout = new Layout(tensor.shape, tensor.strides, 1);
    Object.assign(this, { launchIndex: index, program: undefined, records: [], picked: null });
    if (this.mode === "values" && !this.hasContents()) this.mode = "access";
    showArguments(this);
    this.source.showLaunch();
    this.grid.showLaunch();
  }

  update() {
    if (this.program !== undefined) {
      if (this.listedFor !== this.allOps)
        this.listed = [...this.records.keys()].filter((step) => this.allOps || isMain(this.records[step].op));
      this.listedFor = this.allOps;
      this.cachedValues = new Map();
      this.shown = this.accessesShown();
      this.rivals = this.otherSide();
      showFindings(this);
      showDetail(this);
      for (const panel of [this.grid, this.steps, this.tensors]) panel.update();
      this.remember();
    } else showFindings(this);
    this.source.update();
    dropDetachedPlots();
    byId("tip").hidden = true;
  }

  // The current access, or the loads that a dot's tiles come from.
  accessesShown() {
    const { record, records } = this;
    if (record?.access) return [{ record, lanes: new Lanes(record.access) }];
    return (record?.op.loaded_by ?? []).flatMap(([number], operand) => {
      let step = this.step;
      while (step >= 0 && records[step].op !== this.launch.ops[number]) step--;
      const role = `the ${operand ? "right" : "left"} tile of the dot`;
      return step < 0 ? [] : [{ record: records[step], lanes: new Lanes(records[step].access), operand, role }];
    });
  }

  // At one side of a race, the other.
  otherSide() {
    const sides = this.launchLinks(this.finding ? [this.finding] : []).filter((link) => link.side);
    const others = sides.filter((link) => link.program !== this.program || link.step !== this.step);
    if (others.length === sides.length) return [];
    return others.flatMap(({ program, step, label }) => {
      const record = this.launch.records(program)[step];
      const title = `program ${this.launch.programText(program)} ${label}, line ${record.op.frames[0][1]}`;
      return record.access ? [{ record, lanes: new Lanes(record.access), title }] : [];
    });
  }

  // The address holds the place, so that it can be shared. A notebook's frame has no address.
  remember() {
    clearTimeout(this.remembering);
    const place = `#launch=${this.launchIndex}&program=${this.program}&step=${this.step}`;
    if (location.protocol !== "about:") this.remembering = setTimeout(() => history.replaceState(null, "", place), 150);
  }

  launchLinks(findings = this.findings) {
    return findings.flatMap((finding) => finding.links).filter((link) => link.launch === this.launchIndex);
  }

  findingsOf(program) {
    return this.findings.filter((finding) => this.launchLinks([finding]).some((link) => link.program === program));
  }

  stepsOf(op) {
    return [...this.records.keys()].filter((step) => this.records[step].op === op);
  }

  values(record, role) {
    if (!this.cachedValues.has(record)) this.cachedValues.set(record, {});
    return (this.cachedValues.get(record)[role] ??= this.launch.values(record, role));
  }

  hasContents() {
    return this.launch.tensors.some((tensor) => tensor.before || tensor.after);
  }

  whyNoValues() {
    if (!this.launch.ops.some((op) => op.values.length)) return "trace with --values to see values";
    return "no value recorded here; see --max-mb and --program";
  }

  goToProgram(program) {
    return this.go({ program });
  }

  // The line's next op, a main one if it has any.
  goToLine(file, line) {
    const on = (step) => this.records[step].op.frames.some((frame) => frame[0] === file && frame[1] === line);
    let steps = this.listed.filter(on);
    if (!steps.length) steps = [...this.records.keys()].filter(on);
    if (steps.length) this.go({ step: steps.find((step) => step > this.step) ?? steps[0] });
  }

  goToFinding(finding) {
    this.mode = "access";
    this.picked = null;
    if (finding.links.length) return this.go({ ...finding.links[0], finding });
    Object.assign(this, { finding, atFindingsLine: true }).update();
  }

  pickElement(tensor, cell) {
    this.picked = tensor && { tensor, cell, touches: touchesOf(this.launch, tensor, cell.offset) };
    this.update();
  }

  setMode(mode) {
    if (mode !== "values" || this.hasContents()) this.mode = mode;
    this.update();
  }

  showAllOps(all) {
    const main = [...this.records.keys()].filter((step) => isMain(this.records[step].op));
    this.allOps = all || !main.length;
    if (!this.allOps) this.step = main.find((step) => step >= this.step) ?? main.at(-1);
    this.update();
  }

  toggleFollowing() {
    this.follows = !this.follows;
    if (!this.follows) for (const card of this.tensors.cards) card.plot.fit();
    this.update();
  }
}

// The item `by` places from `current`, or the one at that end.
const shifted = (items, current, by) => items[clamp(items.indexOf(current) + by, 0, items.length - 1)];

// Keys for moving one way and the other, what they do, and the action, which takes +1 or -1.
function bindings(app) {
  const step = (by) => app.move({ step: shifted(app.listed, app.step, by) });
  const inGrid = (axis) => (by) => {
    const place = app.launch.coordinates(app.program);
    place[axis] += by;
    return app.move({ program: app.launch.idAt(place) });
  };
  const zoom = (by) => {
    const cards = app.tensors.active() ? [app.tensors.active()] : app.tensors.cards;
    for (const card of cards) card.plot.zoomBy(2 ** by);
  };
  const finding = (by) => {
    const { findings } = app, at = findings.indexOf(app.finding);
    if (findings.length) app.goToFinding(findings.at(at < 0 ? Math.min(by, 0) : (at + by) % findings.length));
  };
  const toggle = (mode) => () => app.setMode(app.mode === mode ? "access" : mode);
  return [
    [["↓", "→", "j"], ["↑", "←", "k"], "next or previous op", step],
    [["PageDown"], ["PageUp"], "ten ops on or back", (by) => step(10 * by)],
    [["End"], ["Home"], "last or first op", (by) => step(by * Infinity)],
    [["."], [","], "the same op in the next or previous turn", (by) => app.move({ step: shifted(app.stepsOf(app.record?.op), app.step, by) })],
    [["n"], ["p"], "next or previous traced program", (by) => app.move({ program: shifted([...app.launch.traced.keys()], app.program, by) })],
    [["⇧→"], ["⇧←"], "along axis 0 of the grid", inGrid(0)],
    [["⇧↓"], ["⇧↑"], "along axis 1 of the grid", inGrid(1)],
    [["]"], ["["], "next or previous launch", (by) => app.move({ launch: clamp(app.launchIndex + by, 0, app.packed.length - 1) })],
    [["f"], ["F"], "next or previous finding", finding],
    [["a"], [], "all ops, or only the main ones", () => app.showAllOps(!app.allOps)],
    [["c"], [], "coverage", toggle("coverage")],
    [["v"], [], "the values of tensors", toggle("values")],
    [["+", "="], ["-"], "zoom", zoom],
    [["z"], [], "zoom to each access, or stop", () => app.toggleFollowing()],
    [["0"], [], "fit every tensor", () => ((app.follows = true), app.toggleFollowing())],
    [["Escape"], [], "let go of the picked element", () => app.pickElement(null)],
  ];
}

const MOUSE = [
  ["hover", "index, lane and value"],
  ["click", "a program, an op, a source line, or an element to see who touched it"],
  ["wheel, drag", "zoom and pan; a double click fits"],
];

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  readPalette();
}

function listen(app) {
  const keys = bindings(app), help = byId("help");
  const flipTheme = () => setTheme(document.documentElement.dataset.theme !== "dark");
  const row = (names, text) => [el("dt", names.map((name) => el("kbd", name))), el("dd", text)];
  fill(
    help.querySelector("dl"),
    keys.map(([on, back, text]) => row([on[0], back[0]].filter(Boolean), text)),
    row(["t"], "light or dark"),
    MOUSE.map(([name, text]) => [el("dt.faint", name), el("dd", text)]),
  );
  byId("theme").onclick = flipTheme;
  byId("show-help").onclick = () => help.showModal();
  help.onclick = (event) => event.target === help && help.close();
  byId("launch").onchange = ({ target }) => (target.blur(), app.go({ launch: target.selectedIndex }));
  byId("previous-launch").onclick = () => app.go({ launch: app.launchIndex - 1 });
  byId("next-launch").onclick = () => app.go({ launch: app.launchIndex + 1 });
  document.onkeydown = (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select")) return;
    if (event.key === "?") return help.open ? help.close() : help.showModal();
    if (event.key === "t") return flipTheme();
    const arrow = { ArrowDown: "↓", ArrowUp: "↑", ArrowLeft: "←", ArrowRight: "→" }[event.key];
    const name = arrow ? (event.shiftKey ? "⇧" : "") + arrow : event.key;
    const binding = keys.find(([on, back]) => on.includes(name) || back.includes(name));
    if (!binding || help.open || (!app.launch && name.toLowerCase() !== "f")) return;
    event.preventDefault();
    app.queue(() => binding[3](binding[0].includes(name) ? 1 : -1));
  };
}

function showArguments({ launch, launchIndex, packed }) {
  const pair = (kind) => ([name, value]) => el(`code.${kind}`, `${name}=`, el("b", value));
  const { file, line } = launch.launched_at;
  fill(
    byId("arguments"),
    pair("")(["grid", `(${launch.grid.join(", ")})`]),
    launch.constexprs.map(pair("constexpr")),
    launch.scalars.map(pair("")),
    launch.config && el("code", `autotune ${launch.trial ? "candidate, undone" : "config"}: `, el("b", launch.config)),
    el("code", { title: file }, `launched at ${placeText(file, line)}`),
  );
  byId("launch").selectedIndex = launchIndex;
  byId("previous-launch").disabled = launchIndex === 0;
  byId("next-launch").disabled = launchIndex === packed.length - 1;
}

function showHeading({ trace, findings }) {
  fill(byId("title"), trace.title);
  const blamed = new Set(findings.flatMap(({ links }) => links.map((link) => link.launch)));
  const option = ({ number, kernel, trial }, i) =>
    el("option", `${number + 1}. ${kernel}${trial ? " (autotune)" : ""}${blamed.has(i) ? " ⚠" : ""}`);
  fill(byId("launch"), trace.launches.map(option));
  const counts = ["error", "warning"].flatMap((severity) => {
    const { length } = findings.filter((finding) => finding.severity === severity);
    return length ? [el(`span.${severity}`, plural(length, severity)), ", "] : [];
  });
  const clean = trace.report.ok && trace.report.launches ? "no findings" : "no verdict";
  fill(byId("verdict"), counts.length ? counts.slice(0, -1) : el("span.faint", clean));
  const interrupted = trace.report.interrupted ? ["the run was interrupted"] : [];
  fill(byId("notices"), [...interrupted, ...trace.caveats, ...trace.notices].map((text) => el("p", prose(text))));
}

function showNoLaunch(app) {
  byId("launches").hidden = true;
  for (const id of ["grid-panel", "steps-panel", "tensors-panel"]) byId(id).hidden = true;
  byId("source-panel").style.gridRow = "1 / -1";
  const clean = app.trace.report.ok && app.trace.report.launches && !app.findings.length;
  fill(byId("detail"), el("p.empty", `No program was traced${clean ? ", and nothing was found" : ""}.`)).style.flex = 1;
  app.update();
}

function showFailure(error) {
  byId("notices").append(el("p.error", `This trace cannot be shown: the page is truncated or damaged, or the browser is too old (${error}).`));
  console.error(error);
}

async function start() {
  byId("unfinished").remove();
  const dark = matchMedia("(prefers-color-scheme: dark)");
  dark.onchange = () => setTheme(dark.matches);
  setTheme(dark.matches);
  const [header, ...packed] = byId("data").textContent.trim().split(/\s+/);
  const app = new App(JSON.parse(new TextDecoder().decode(await inflate(header))), packed);
  showHeading(app);
  listen(app);
  if (!packed.length) showNoLaunch(app);
  const given = new URLSearchParams(location.hash.slice(1));
  const [launch, program, step] = ["launch", "program", "step"].map((key) => parseInt(given.get(key)));
  const first = app.findings.find(({ links }) => links.length) ?? app.findings[0];
  const isGiven = (link) => link.launch === launch && link.program === program && link.step === step;
  if (packed[launch]) await app.go({ launch, program, step, finding: app.findings.find((f) => f.links.some(isGiven)) });
  else {
    if (packed.length && !first?.links.length) await app.go({ launch: 0 });
    if (first) await app.goToFinding(first);
  }
  document.body.dataset.ready = true;
  return app;
}

const started = start().catch(showFailure);
