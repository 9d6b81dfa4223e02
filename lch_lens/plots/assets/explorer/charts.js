// A circuit's two charts: its results against its size, and the map of all units' effects.

const CURVE = { left: 45, right: 475, top: 15, bottom: 190, legendTop: 240, legendLine: 16 };
const LEAST_NATS_SHOWN = 0.01;

/** Returns one line of the curve with its intervals and its entry in the legend. `x` and `y` place its points. */
function drawCurveLine(line, rank, sizes, { x, y, inWords }) {
  const measured = [...sizes.keys()].filter(index => line.values[index] !== null);
  const dashes = { dot: "2 3", dash: "7 4" }[line.dash] ?? null;
  const style = { stroke: line.colour, fill: "none", "stroke-width": 2, "stroke-dasharray": dashes };
  const points = measured.map(index => `${x(index)} ${y(line.values[index])}`);
  const intervals = measured
    .filter(index => line.low?.[index] != null)
    .map(index => `M${x(index)} ${y(line.low[index])}V${y(line.high[index])}`);
  const markers = measured.map(index => make("circle",
    { cx: x(index), cy: y(line.values[index]), r: 4, fill: line.colour },
    make("title", {}, `${line.name}, at ${sizes[index]}: ${inWords(line.values[index])}`)));
  const legendY = CURVE.legendTop + CURVE.legendLine * rank;
  return [
    make("path", { ...style, d: `M${points.join("L")}` }),
    make("path", { stroke: line.colour, d: intervals.join("") }),
    markers,
    make("path", { ...style, d: `M${CURVE.left} ${legendY}h26` }),
    make("text", { x: CURVE.left + 33, y: legendY + 4 }, line.name),
  ];
}

/** Draws a circuit's error and remainder, or its KL divergence `inNats`, against its size on a log scale. */
function drawCurve({ sizes, lines, inNats }) {
  const { left, right, top, bottom } = CURVE;
  const highest = Math.max(inNats ? LEAST_NATS_SHOWN : 1, ...lines.flatMap(line => line.values));
  const lastTick = inNats ? highest : 1;
  const inWords = value => (inNats ? String(Number(value.toPrecision(2))) : `${Math.round(100 * value)}%`);
  const logOfLargestSize = Math.log(sizes.at(-1)) || 1;
  const x = index => left + ((right - left) * Math.log(sizes[index])) / logOfLargestSize;
  const y = value => bottom - (bottom - top) * Math.min(value / highest, 1.05); // A long interval stops at the top.
  const axes = [
    [0, lastTick / 2, lastTick].map(tick => [
      make("path", { d: `M${left} ${y(tick)}H${right}`, stroke: GRID_LINE }),
      make("text", { x: left - 5, y: y(tick) + 4, "text-anchor": "end" }, inWords(tick)),
    ]),
    sizes.map((size, index) => make("text", { x: x(index), y: bottom + 16, "text-anchor": "middle" }, String(size))),
    make("text", { x: (left + right) / 2, y: bottom + 34, "text-anchor": "middle" }, "size of the circuit"),
  ];
  const attributes = { viewBox: `0 0 500 ${CURVE.legendTop + CURVE.legendLine * lines.length}`, "font-size": 12 };
  const drawnLines = lines.map((line, rank) => drawCurveLine(line, rank, sizes, { x, y, inWords }));
  byId("curve").append(make("svg", attributes, axes, drawnLines));
}

/** Draws all units' effects: a table of layers by tokens, or for an image one shaded picture for each layer. */
function drawMap({ rows, columns }) {
  if (data.grid) {
    const pictures = rows.map(row => ({ example: data.shown, values: row.values, caption: `${row.name}.` }));
    byId("map").append(make("div", {}, shadedExamples(pictures, null)));
    return;
  }
  const scale = scaleOf(rows.flatMap(row => row.values));
  const drawCell = value => make("td", {
    title: valueInWords(value),
    style: `background: ${tint(colourOfSign(value), (DEEPEST_ON_TEXT * Math.abs(value)) / scale)}`,
  });
  const drawToken = ({ text, position }) =>
    make("th", {}, withLineBreaksShown(text), make("small", {}, String(position)));
  const layers = rows.map(row => make("tr", {}, make("th", {}, row.name), row.values.map(drawCell)));
  const table = make("table", { class: "map" }, layers, make("tr", {}, make("th"), columns.map(drawToken)));
  byId("map").append(drawScale(scale, null, DEEPEST_ON_TEXT), make("div", { class: "scrolls" }, table));
}
