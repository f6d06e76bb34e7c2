const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Series differ in shape as well as in colour.
const MARKS = ["●", "■", "▲", "◆", "▼"];
const styleOf = (index) => ({ colour: `var(--c${index % 6})`, mark: MARKS[index % MARKS.length] });
const key = (style) => el("span", { class: "key", style: `color:${style.colour}`, "aria-hidden": true }, style.mark);

// Both scales give ticks, and a value's place from 0 to 1.
function linear(values) {
  const top = Math.max(...values) * 1.05 || 1, unit = 10 ** Math.floor(Math.log10(top / 5));
  const step = unit * [1, 2, 5, 10].find((factor) => top / (unit * factor) <= 5), steps = Math.ceil(top / step);
  const ticks = Array.from({ length: steps + 1 }, (_, index) => [index * step, short(index * step)]);
  return { ticks, place: (value) => value / (steps * step) };
}

// From just under the least value, for values that lie close together.
function zoomed(values) {
  const least = Math.min(...values), span = Math.max(...values) - least || Math.abs(least) / 10 || 1;
  const unit = 10 ** Math.floor(Math.log10(span / 4));
  const step = unit * [1, 2, 5, 10].find((factor) => span / (unit * factor) <= 4);
  const first = Math.ceil(least / step - 1.001), steps = Math.floor((least + span) / step + 1) - first;
  const ticks = Array.from({ length: steps + 1 }, (_, index) => (first + index) * step);
  return {
    ticks: ticks.map((value) => [value, String(Number(value.toPrecision(8)))]),
    place: (value) => (value / step - first) / steps,
  };
}

// Powers of ten, with a place of its own for zero.
function logarithmic(values) {
  const powers = values.filter((value) => value > 0).map(Math.log10);
  const low = Math.floor(Math.min(...powers, -6)), high = Math.ceil(Math.max(...powers, -2));
  const every = Math.ceil((high - low) / 6), ticks = [[0, "0"]];
  for (let power = low; power <= high; power += every) ticks.push([10 ** power, `1e${power}`]);
  return { ticks, place: (value) => (value > 0 ? (Math.log10(value) - low + every) / (high - low + every) : 0) };
}

// Each series has a style and points of {x, y, label, title}. `level` draws a dashed line at that y, and
// `bound` one at that x.
function scatter({ title, series, xTitle, yTitle, xScale = linear, level, bound }) {
  const points = series.flatMap((one) => one.points), heading = el("h3", {}, title);
  if (!points.length) return el("div", {}, heading, el("p", { class: "soft" }, "Nothing was measured for this."));
  const WIDTH = 480, HEIGHT = 250, LEFT = 66, RIGHT = 458, TOP = 14, BOTTOM = 208;
  const across = xScale([...points.map((point) => point.x), ...(bound === undefined ? [] : [bound])]);
  const up = linear([level || 0, ...points.map((point) => point.y)]);
  const x = (value) => LEFT + across.place(value) * (RIGHT - LEFT);
  const y = (value) => BOTTOM - up.place(value) * (BOTTOM - TOP);
  const rule = (value, look) => svg("line", { x1: LEFT, x2: RIGHT, y1: y(value), y2: y(value), ...look });
  const middle = { "text-anchor": "middle" }, dashed = { style: "stroke:var(--eager)", "stroke-dasharray": "5 4" };
  const chart = svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title },
    up.ticks.map(([value, text]) => [
      rule(value, { class: "grid" }),
      svg("text", { x: LEFT - 10, y: y(value) + 4, "text-anchor": "end" }, text),
    ]),
    across.ticks.map(([value, text]) => svg("text", { x: x(value), y: BOTTOM + 17, ...middle }, text)),
    svg("text", { x: (LEFT + RIGHT) / 2, y: HEIGHT - 5, ...middle }, xTitle),
    svg("text", { transform: `translate(11 ${(TOP + BOTTOM) / 2}) rotate(-90)`, ...middle }, yTitle),
    level ? rule(level, dashed) : "",
    bound === undefined ? "" : svg("line", { class: "bound", x1: x(bound), x2: x(bound), y1: TOP, y2: BOTTOM, ...dashed }),
    series.map(({ style, points }) => svg("g", { class: "series" },
      svg("polyline", {
        points: points.map((point) => `${x(point.x)},${y(point.y)}`).join(" "),
        style: `fill:none;stroke:${style.colour};stroke-width:1.5`,
      }),
      points.map((point) => [
        svg("text", {
          class: "point", x: x(point.x), y: y(point.y), "dominant-baseline": "central", ...middle,
          style: `fill:${style.colour};font-size:14px`,
        }, style.mark, svg("title", {}, point.title)),
        point.label && svg("text", { x: x(point.x) + 8, y: y(point.y) - 6 }, point.label),
      ]),
    )),
  );
  return el("div", {}, heading, chart);
}
