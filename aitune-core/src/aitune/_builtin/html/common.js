"use strict";
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

// Children that are strings become text nodes, so no name is ever read as markup.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(2).filter((child) => child || child === 0));
  return node;
}
const el = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const short = (value) => Number(value.toPrecision(3)).toLocaleString("en", { maximumSignificantDigits: 3 });
const whole = (value) => value.toLocaleString("en");
const duration = (s) => (s >= 1 ? `${short(s)} s` : s >= 1e-3 ? `${short(s * 1e3)} ms` : `${short(s * 1e6)} µs`);
const facts = (pairs) => pairs.map(([name, value]) => el("div", {}, el("dt", {}, name), el("dd", {}, value)));

function table(titles, rows, kind = "") {
  const head = el("thead", {}, el("tr", {}, titles.map((title) => el("th", { scope: "col" }, title))));
  const body = el("tbody", {}, rows.map((row) => el("tr", {}, row.map((cell) => el("td", {}, cell)))));
  return el("div", { class: "scroll" }, el("table", { class: kind }, head, body));
}

// A tree that holds only the rows in view. Each item follows its parent, and has a depth, the text to search,
// cells() for its row and details() for the panel.
function showTree(items, noun, nothing) {
  const ROW = 28, SPARE = 10, OPEN_UP_TO = 60;
  const tree = byId("tree"), rows = byId("rows"), search = byId("search");
  const ancestors = [], perDepth = [];
  items.forEach((item, index) => {
    Object.assign(item, { id: `item-${index}`, parent: ancestors[item.depth - 1], text: item.text.toLowerCase() });
    ancestors[item.depth] = item;
    perDepth[item.depth] = (perDepth[item.depth] || 0) + 1;
    if (item.parent) item.parent.branch = true;
  });
  const fits = perDepth.map((_, depth) => depth === 0 || sum(perDepth.slice(0, depth + 2)) <= OPEN_UP_TO);
  for (const item of items) item.open = fits[item.depth];
  let shown = [], current = null, query = "";

  function list() {
    query = search.value.trim().toLowerCase();
    let matches = 0;
    for (const item of items) item.visible = !query && (!item.parent || (item.parent.visible && item.parent.open));
    for (const item of query ? items : []) {
      if (!item.text.includes(query)) continue;
      matches += 1;
      for (let up = item; up && !up.visible; up = up.parent) up.visible = true;
    }
    shown = items.filter((item) => item.visible);
    const total = `${whole(items.length)} ${noun}${items.length === 1 ? "" : "s"}`;
    byId("count").textContent = query ? `${whole(matches)} of ${total}` : total;
    rows.style.height = `${shown.length * ROW}px`;
  }

  function row(item, index) {
    const open = Boolean(query) || item.open;
    const twist = el("span", { class: "twist", "aria-hidden": true }, item.branch ? (open ? "▾" : "▸") : "");
    const states = { "aria-level": item.depth + 1, "aria-selected": item === current };
    if (item.branch) states["aria-expanded"] = open;
    const style = `top:${index * ROW}px;padding-left:${Math.min(item.depth, 12) * 14}px`;
    const node = el("div", { id: item.id, class: "row", role: "treeitem", style, ...states }, twist, item.cells());
    node.onclick = (event) => {
      if (event.target === twist) toggle(item);
      select(item);
      tree.focus();
    };
    return node;
  }

  function draw() {
    const first = Math.max(0, Math.floor(tree.scrollTop / ROW) - SPARE);
    const count = Math.ceil(innerHeight / ROW) + 2 * SPARE;
    rows.replaceChildren(...shown.slice(first, first + count).map((item, index) => row(item, first + index)));
  }

  function select(item) {
    if (item) {
      current = item;
      const top = shown.indexOf(item) * ROW;
      tree.scrollTop = Math.min(top, Math.max(tree.scrollTop, top + ROW - tree.clientHeight));
      tree.setAttribute("aria-activedescendant", item.id);
      byId("details").replaceChildren(el("div", {}, item.details()));
    }
    draw();
  }

  function toggle(item) {
    if (!query) item.open = !item.open;
    list();
    return item;
  }

  tree.onkeydown = (event) => {
    if (!shown.length) return;
    const at = shown.indexOf(current), page = Math.floor(tree.clientHeight / ROW);
    const step = (by) => shown[Math.max(0, Math.min(shown.length - 1, at + by))];
    const foldable = current.branch && !query;
    const move = {
      ArrowDown: () => step(1),
      ArrowUp: () => step(-1),
      PageDown: () => step(page),
      PageUp: () => step(-page),
      Home: () => shown[0],
      End: () => shown.at(-1),
      ArrowRight: () => (foldable && !current.open ? toggle(current) : current.branch && step(1)),
      ArrowLeft: () => (foldable && current.open ? toggle(current) : current.parent),
      Enter: () => toggle(current),
    }[event.key];
    if (!move) return;
    event.preventDefault();
    select(move());
  };
  search.oninput = () => {
    for (let up = search.value.trim() ? null : current?.parent; up; up = up.parent) up.open = true;
    list();
    select(query ? shown.find((item) => item.text.includes(query)) : current);
  };
  search.onkeydown = (event) => {
    if (event.key !== "ArrowDown" && event.key !== "Enter") return;
    event.preventDefault();
    tree.focus();
  };
  document.onkeydown = (event) => {
    if (event.key !== "/" || event.target === search) return;
    event.preventDefault();
    search.focus();
  };
  tree.onscroll = window.onresize = draw;
  byId("details").append(el("p", {}, nothing));
  list();
  select(shown[0]);
}
