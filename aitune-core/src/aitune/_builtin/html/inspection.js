const roots = data.filter((node) => node.depth === 0);
const total = sum(roots.map((node) => node.seconds));
const share = (seconds) => (total ? (100 * seconds) / total : 0);

function values(title, rows) {
  const shape = (axes) => `[${axes.map(([low, high]) => (low === high ? low : `${low}–${high}`)).join(", ")}]`;
  const cells = rows.map((row) => [row.path, row.type, row.shape && shape(row.shape), row.batch_axes.join(", ")]);
  return table([title, "Type", "Shape", "Batch axes"], cells, "fixed");
}

function details(node) {
  const undescribed = node.calls - sum(node.signatures.map((signature) => signature.calls));
  return [
    el("h2", {}, node.path),
    el("p", { class: "soft" }, node.type),
    el("dl", {}, facts([
      ["Depth", node.depth],
      ["Parameters", whole(node.parameters)],
      ["Calls", whole(node.calls)],
      ["Share of the time", `${share(node.seconds).toFixed(1)}%`],
    ])),
    el("dl", {}, facts([
      ["Total", duration(node.seconds)],
      ["Outside its children", duration(node.own_seconds)],
      ["Mean", duration(node.seconds / (node.calls || 1))],
      ["Fastest", duration(node.fastest)],
      ["Slowest", duration(node.slowest)],
    ])),
    ...node.signatures.flatMap((signature) => [
      el("h3", {}, `${whole(signature.calls)} ${signature.calls === 1 ? "call" : "calls"} of this kind`),
      values("Input", signature.inputs),
      values("Output", signature.outputs),
    ]),
    undescribed > 0 && el("p", { class: "soft" }, `${whole(undescribed)} more calls were of other kinds.`),
  ];
}

function cells(node) {
  return [
    el("span", { class: "label", title: node.path }, node.name, " ",
      node.depth > 0 && el("span", { class: "soft" }, node.type.split(".").at(-1))),
    el("span", { class: "meter" }, el("span", { style: `width:${Math.min(100, share(node.seconds))}%` })),
    el("span", { class: "figure" }, `${share(node.seconds).toFixed(1)}%`),
  ];
}

document.body.style.setProperty("--side", "2.4fr");
byId("summary").append(...facts([
  ["Modules that ran", whole(data.length)],
  ["Outermost", whole(roots.length)],
  ["Parameters", whole(sum(roots.map((node) => node.parameters)))],
  ["Calls", whole(sum(data.map((node) => node.calls)))],
  ["Time in modules", duration(total)],
]));
showTree(
  data.map((node) => ({
    depth: node.depth,
    text: `${node.path} ${node.type.split(".").at(-1)}`,
    cells: () => cells(node),
    details: () => details(node),
  })),
  "module",
  "No module has run since inspection was turned on.",
);
