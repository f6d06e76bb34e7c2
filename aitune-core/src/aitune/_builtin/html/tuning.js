const PHASES = ["record", "reference", "prepare", "compile", "build", "verify", "measure"];
const RUN_PHASES = ["warm_up", "whole_call", "calibrate", "judge", "other"];
const EAGER = { colour: "var(--eager)", mark: "✚" };
const LOOKS = { selected: "good", failed: "bad", inaccurate: "bad", "timed out": "bad" };
const phaseStyle = (phase) => ({
  colour: PHASES.indexOf(phase) < 2 ? "var(--eager)" : `var(--c${PHASES.indexOf(phase) - 2})`,
  mark: "■",
});
const graphs = data.modules.flatMap((module) => module.graphs.map((graph) => ({ module, graph })));
const chosen = (graph) => graph.trials.filter((trial) => trial.status === "selected");
const gains = (graph) => chosen(graph).flatMap((trial) => trial.serves.map((size) => trial.speedup[size] || []).flat());
const errorText = (error) => (error === null ? "" : error === 0 ? "0" : error.toExponential(1));
const times = (gain) => `${gain.toFixed(2)}×`;
const breakable = (name) => el("span", {}, name.split(/(?<=\()/).map((part) => [part, el("wbr", {})]));

function candidates(trials) {
  const column = (values, format) => Object.values(values).map(format).join("\n");
  const titles = ["Candidate", "Status", "Batch", "ms", "Eager ms", "Samples/s", "Speed-up", "Error", "Build", "Memory"];
  return table(titles, trials.map((trial, index) => [
    [
      key(styleOf(index)),
      breakable(trial.candidate),
      el("div", { class: "soft" }, [trial.reason, ...trial.notes].filter(Boolean).join("; ")),
    ],
    el("span", { class: LOOKS[trial.status] || "" }, trial.status),
    Object.keys(trial.latency_ms).join("\n"),
    column(trial.latency_ms, short),
    column(trial.baseline_ms, short),
    column(trial.throughput, short),
    column(trial.speedup, times),
    errorText(trial.error),
    duration(trial.build_seconds),
    trial.peak_memory_bytes === null ? "" : `${short(trial.peak_memory_bytes / 1e6)} MB`,
  ]));
}

function latencyChart(trials) {
  const line = (name, style, latency, throughput, labelled) => ({
    style,
    points: Object.entries(latency).map(([size, ms]) => ({
      x: ms, y: throughput[size], label: labelled && size, title: `${name}, batch ${size}: ${short(ms)} ms`,
    })),
  });
  // Eager was timed beside each candidate. The winners' timings of it are the ones that their speed-ups rest on.
  const winnersLast = [...trials, ...trials.filter((trial) => trial.status === "selected")];
  const eager = (field) => Object.assign({}, ...winnersLast.map((trial) => trial[field]));
  const series = [
    line("eager", EAGER, eager("baseline_ms"), eager("baseline_throughput"), true),
    ...trials.map((trial, index) =>
      line(trial.candidate, styleOf(index), trial.latency_ms, trial.throughput, trial.status === "selected")),
  ];
  const xTitle = "milliseconds a call, by batch size (✚ is eager)";
  return scatter({ title: "Latency against throughput", series, xTitle, yTitle: "samples a second" });
}

function errorChart(trials) {
  const series = trials.map((trial, index) => {
    const best = Math.max(...Object.values(trial.speedup));
    const point = { x: trial.error, y: best, title: `${trial.candidate}: ${times(best)}` };
    return { style: styleOf(index), points: trial.error !== null && best > 0 ? [point] : [] };
  });
  const axes = { xTitle: "error against eager", yTitle: "best speed-up (dashed is eager)" };
  return scatter({ title: "Speed-up against error", series, ...axes, xScale: logarithmic, level: 1 });
}

// Each row is a name and its seconds by phase.
function spent(title, rows) {
  const totals = rows.map(([, seconds]) => sum(Object.values(seconds))), longest = Math.max(...totals, 1e-9);
  const bar = (seconds) => el("div", { class: "stack" }, Object.entries(seconds).map(([phase, value]) => el("span", {
    title: `${phase}: ${duration(value)}`,
    style: `width:${(100 * value) / longest}%;background:${phaseStyle(phase).colour}`,
  })));
  return table([title, "", "Time"], rows.map(([name, part], i) => [name, bar(part), duration(totals[i])]), "spent");
}

function wholeRun() {
  const seconds = { ...data.phases };
  for (const trial of graphs.flatMap(({ graph }) => (graph.cached ? [] : graph.trials))) {
    for (const [phase, value] of Object.entries(trial.seconds)) seconds[phase] = (seconds[phase] || 0) + value;
  }
  seconds.other = data.seconds - sum(Object.values(seconds));
  const phases = [...PHASES, ...RUN_PHASES].filter((phase) => seconds[phase] > 0);
  return spent("Phase, over the whole run", phases.map((phase) => [phase, { [phase]: seconds[phase] }]));
}
const runTime = wholeRun();

function details(module, graph) {
  const trials = graph.trials.filter((trial) => trial.status !== "skipped");
  const list = (title, lines) => lines.length > 0 &&
    el("details", {}, el("summary", {}, `${title} (${lines.length})`), lines.map((l) => el("p", { class: "soft" }, l)));
  const skipped = graph.trials.filter((trial) => trial.status === "skipped");
  return [
    el("h2", {}, `${module.name} ${graph.name}`),
    el("p", { class: "soft" }, [graph.inputs, graph.strategy].filter(Boolean).join(" · ")),
    graph.reason && el("p", { class: "bad" }, `Falls back to eager: ${graph.reason}`),
    graph.cached && el("p", { class: "soft" }, "These results, and their times, are from an earlier run's cache."),
    trials.length > 0 && [candidates(trials), el("div", { class: "charts" }, latencyChart(trials), errorChart(trials))],
    el("h3", {}, "Where the tuning time went"),
    trials.length > 0 && [
      el("p", { class: "legend soft" }, PHASES.slice(2).map((phase) => el("span", {}, key(phaseStyle(phase)), phase))),
      spent("Candidate", trials.map((trial) => [trial.candidate, trial.seconds])),
    ],
    el("p", {}, runTime),
    list("Skipped", skipped.map((trial) => `${trial.candidate}: ${trial.reason}`)),
    list("Logs", trials.filter((trial) => trial.log_file).map((trial) => `${trial.candidate}: ${trial.log_file}`)),
  ];
}

function item(module, graph) {
  const name = module.graphs.length > 1 ? `${module.name} ${graph.name}` : module.name;
  const outcome = gains(graph).length ? times(Math.max(...gains(graph))) : chosen(graph).length ? "tuned" : "eager";
  return {
    depth: 0,
    text: name,
    cells: () => [
      el("span", { class: "label", title: name }, name),
      el("span", { class: `figure ${chosen(graph).length ? "good" : "soft"}` }, outcome),
    ],
    details: () => details(module, graph),
  };
}

const allGains = graphs.flatMap(({ graph }) => gains(graph));
byId("summary").append(...facts([
  ["Graphs tuned", `${whole(graphs.filter(({ graph }) => chosen(graph).length).length)} of ${whole(graphs.length)}`],
  ["Whole call", Boolean(data.speedup) && `${times(data.speedup)}${data.speedup_is_reliable ? "" : ", unreliable"}`],
  ["Best speed-up", allGains.length > 0 && times(allGains.reduce((a, b) => Math.max(a, b)))],
  ["End-to-end error", errorText(data.end_to_end_error)],
  ["Also", data.notes.join("; ")],
  ["Tuning time", duration(data.seconds)],
  ["Device", data.host.device_name],
  ["torch", data.host.versions?.torch],
  ["Failure", data.failure],
].filter(([, value]) => value)));
showTree(
  data.modules.flatMap((module) =>
    (module.graphs.length ? module.graphs : [{ name: "", trials: [], reason: module.reason }])
      .map((graph) => item(module, graph))),
  "graph",
  "This run reached no module.",
);
