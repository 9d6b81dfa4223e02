// Charts of points, lines and bars, from the JSON of a `Chart` in `page_parts.py`. A chart is drawn at the width that
// it has on the screen, so its text keeps its size. One whose points have a `z` can be turned.

const CHART_MARGIN = { left: 56, right: 16, top: 10, bottom: 38 };
const PIXELS_PER_TICK = 70;

const tickText = value => String(Number(value.toPrecision(6)));

function rangeOf(values) {
  const known = values.filter(value => value !== null);
  return [known.reduce((a, b) => Math.min(a, b), Infinity), known.reduce((a, b) => Math.max(a, b), -Infinity)];
}

/** Returns round numbers from `low` to `high`, about `count` of them. */
function roundTicks(low, high, count, smallestStep = 0) {
  const roughStep = (high - low) / Math.max(count, 2);
  const power = 10 ** Math.floor(Math.log10(roughStep));
  const roundStep = cheapest([1, 2, 5, 10].map(factor => factor * power), each => Math.abs(Math.log(each / roughStep)));
  const step = Math.max(roundStep, smallestStep);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step);
}

/** Returns an axis that spreads values between two pixels: a function that will `place` a value, and its `ticks`. */
function axisOf(values, isLog, from, to) {
  const scaled = isLog ? Math.log10 : value => value;
  let [low, high] = rangeOf(values).map(scaled);
  if (low === high) [low, high] = [low - 0.5, high + 0.5];
  const count = Math.abs(to - from) / PIXELS_PER_TICK + 1;
  const powers = isLog ? roundTicks(low, high, count, 1).map(exponent => 10 ** exponent) : [];
  const [least, most] = isLog ? [10 ** low, 10 ** high] : [low, high];
  return {
    place: value => from + ((to - from) * (scaled(value) - low)) / (high - low),
    ticks: powers.length > 1 ? powers : roundTicks(least, most, count),
  };
}

/** Returns one series as one path. `x` and `y` place its values, and a null lifts a line's pen. */
function drawSeries(series, x, y) {
  const stroke = { stroke: series.colour, fill: "none" };
  const points = series.x.map((value, index) =>
    (value === null || series.y[index] === null ? null : `${x(value).toFixed(1)} ${y(series.y[index]).toFixed(1)}`));
  const known = points.filter(Boolean);
  if (series.kind === "line") {
    const steps = points.map((point, index) => (point ? `${points[index - 1] ? "L" : "M"}${point}` : ""));
    return make("path", { ...stroke, "stroke-width": 1.8, d: steps.join("") });
  }
  if (series.kind === "bars") {
    const width = 0.9 * (x(series.x[1]) - x(series.x[0]));
    return make("path", { ...stroke, "stroke-width": width, d: known.map(point => `M${point}V${y(0)}`).join("") });
  }
  const dots = { "stroke-width": known.length === 1 ? 9 : 4, "stroke-linecap": "round", opacity: 0.75 };
  return make("path", { ...stroke, ...dots, d: known.map(point => `M${point}h0`).join("") });
}

function drawFlatChart({ series, xTitle, yTitle, logX, logY, backdrop, xRange, height }, width) {
  const [left, right] = [CHART_MARGIN.left, width - CHART_MARGIN.right];
  const [top, bottom] = [CHART_MARGIN.top, height - CHART_MARGIN.bottom];
  const floor = series.some(({ kind }) => kind === "bars") ? [0] : [];
  const x = axisOf([xRange, backdrop?.x ?? [], series.map(each => each.x)].flat(2), logX, left, right);
  const y = axisOf([floor, backdrop?.y ?? [], series.map(each => each.y)].flat(2), logY, bottom, top);
  const centred = { "text-anchor": "middle" };
  return [
    y.ticks.map(tick => [
      make("path", { d: `M${left} ${y.place(tick)}H${right}`, stroke: GRID_LINE }),
      make("text", { x: left - 6, y: y.place(tick) + 4, "text-anchor": "end" }, tickText(tick)),
    ]),
    x.ticks.map(tick => [
      make("path", { d: `M${x.place(tick)} ${top}V${bottom}`, stroke: GRID_LINE }),
      make("text", { ...centred, x: x.place(tick), y: bottom + 16 }, tickText(tick)),
    ]),
    make("text", { ...centred, x: (left + right) / 2, y: height - 5 }, xTitle),
    make("text", { ...centred, transform: `translate(11 ${(top + bottom) / 2}) rotate(-90)` }, yTitle),
    backdrop ? make("image", {
      href: backdrop.url,
      x: x.place(backdrop.x[0]),
      y: y.place(backdrop.y[1]),
      width: x.place(backdrop.x[1]) - x.place(backdrop.x[0]),
      height: y.place(backdrop.y[0]) - y.place(backdrop.y[1]),
      preserveAspectRatio: "none",
    }) : null,
    series.map(each => drawSeries(each, x.place, y.place)),
  ];
}

/** Returns points in a cube, seen from two angles in degrees. Each axis is stretched to fill the cube. */
function drawTurnedChart({ series, height }, width, turnDegrees, tiltDegrees) {
  const [turn, tilt] = [turnDegrees, tiltDegrees].map(degrees => (degrees * Math.PI) / 180);
  const [placeX, placeY, placeZ] = ["x", "y", "z"].map(name =>
    axisOf(series.flatMap(each => each[name]), false, -1, 1).place);
  const radius = Math.min(width, height) / 2 / Math.sqrt(3);
  const project = ([x, y, z]) => {
    const depth = x * Math.sin(turn) + y * Math.cos(turn);
    const across = x * Math.cos(turn) - y * Math.sin(turn);
    return [width / 2 + radius * across, height / 2 - radius * (z * Math.cos(tilt) + depth * Math.sin(tilt))];
  };
  const corners = [-1, 1].flatMap(x => [-1, 1].flatMap(y => [-1, 1].map(z => [x, y, z])));
  const edges = corners.flatMap(corner =>
    [0, 1, 2].map(axis => `M${project(corner)}L${project(corner.with(axis, 1))}`));
  const clouds = series.map(each => {
    const points = each.x.map((x, index) => project([placeX(x), placeY(each.y[index]), placeZ(each.z[index])]));
    return drawSeries({ ...each, x: points.map(([x]) => x), y: points.map(([, y]) => y) }, Number, Number);
  });
  return [make("path", { d: edges.join(""), stroke: PALE, fill: "none" }), clouds];
}

/** Returns a chart with its legend. It draws itself once it is in the page, and whenever its width changes. */
function drawChart(chart) {
  const canTurn = chart.series.some(each => each.z);
  const frame = make("div", { style: `height: ${chart.height}px`, class: canTurn ? "turns" : null });
  const draw = () => {
    const width = frame.clientWidth;
    if (!width) return;
    const parts = canTurn ? drawTurnedChart(chart, width, turn.value, tilt.value) : drawFlatChart(chart, width);
    const attributes = { width, height: chart.height, role: "img", "aria-label": chart.title };
    frame.replaceChildren(make("svg", attributes, parts));
  };
  const turn = make("input", { type: "range", min: -180, max: 180, value: 30, oninput: draw });
  const tilt = make("input", { type: "range", min: -90, max: 90, value: 25, oninput: draw });
  frame.onpointermove = event => {
    if (!canTurn || event.buttons !== 1) return;
    turn.valueAsNumber += event.movementX;
    tilt.valueAsNumber += event.movementY;
    draw();
  };
  new ResizeObserver(draw).observe(frame);
  const keys = chart.series.filter(({ name }) => name).map(({ name, colour }) =>
    make("span", { class: "key" }, make("span", { style: `background: ${colour}` }), name));
  const sliders = canTurn ? make("div", {}, make("label", {}, "Turn ", turn), make("label", {}, "Tilt ", tilt)) : null;
  return make("figure", { class: "chart" }, frame, keys, sliders);
}

for (const place of document.querySelectorAll("[data-chart]")) {
  place.replaceWith(drawChart(JSON.parse(place.dataset.chart)));
}
