"use strict";
// Draws a circuit or a graph from the JSON in #data, which `explorer.py` writes. A node's id is its index in
// `data.nodes`, and the last node is the logits. Any change of the view draws the whole graph again.
// Users' text reaches the page only as text nodes and attributes, so it is never read as markup.

/** The page before anything is drawn. "Save with notes" writes a copy of it. */
const pristine = document.documentElement.cloneNode(true);
const byId = id => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
/** The reader's own `label` and `group` for some nodes, by id. */
const notes = JSON.parse(byId("notes").textContent);
/** The chosen node's id, the zoom, and the share of the largest effect below which nodes are hidden. */
const view = { chosen: null, zoom: 1, threshold: 0 };

const LOGITS = data.nodes.length - 1;
const HELPS = "#2b6cb0";
const HINDERS = "#dd6b20";
const GREY = "#718096";
const INK = "#1a202c";
const ATTENTION = "#805ad5";
const GRID_LINE = "#e2e8f0";
const SLOT_WIDTH = 58; // The room for one node.
const ROW_NAME_WIDTH = 58;
const TOKEN_ROW_HEIGHT = 24;
const EDGES_AT_REST = 45; // How many of the largest edges are drawn, beside those of the chosen node.

// ---- Helpers

/** Returns a new HTML or SVG element. An attribute "onX" is a listener. Null attributes and children are left out. */
function make(tag, attributes = {}, ...children) {
  const isSvg = /^(svg|g|rect|path|text|title|image|circle)$/.test(tag);
  const element = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== null) element.setAttribute(name, value);
  }
  element.append(...children.flat(3).filter(child => child !== null && child !== false));
  return element;
}

const signed = value => (value > 0 ? "+" : "") + Number(value.toPrecision(3));
const withLineBreaksShown = text => text.replaceAll("\n", "\\n").replaceAll("\r", "\\r");
const nameOf = id => data.nodes[id].name + (notes[id]?.label ? `: ${notes[id].label}` : "");
const colourOfSign = value => (value > 0 ? HELPS : HINDERS);
const colourOf = ({ effect, unsure }) => (unsure || !effect ? GREY : colourOfSign(effect));

/** Cuts a text to a length in whole characters, with an ellipsis. */
function shortened(text, length) {
  const characters = [...text];
  return characters.length > length ? `${characters.slice(0, length - 1).join("")}…` : text;
}

/** Returns the largest absolute value, to divide by. It is 1 if all are zero or null. */
const scaleOf = values => values.reduce((largest, value) => Math.max(largest, Math.abs(value ?? 0)), 0) || 1;

/** Returns a "#rrggbb" colour with an opacity that grows with a share from 0 to 1. */
function tint(colour, share) {
  const opacity = Math.round(200 * Math.min(1, share));
  return colour + opacity.toString(16).padStart(2, "0");
}

/** Returns a node's largest edges, of those that have it as their "source" or their "target". */
function edgesAt(id, end) {
  const count = id === LOGITS ? 3 * data.edgesInPanel : data.edgesInPanel;
  return data.edges.filter(edge => edge[end] === id).slice(0, count);
}

/** Returns a Map from each key to the list of the items that have it. */
function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

// ---- The graph's layout. Layers go up to the logits, and tokens go across. A cell is one row at one token.

const cellOf = id => `${data.nodes[id].row} ${data.nodes[id].column}`;
const emptyColumnWidth = column => 8 + 6.5 * Math.min(data.columns[column].length, 9);

/** Returns the ids of the nodes that pass the threshold. The logits and the chosen node are never hidden. */
function shownNodes() {
  const least = view.threshold * scaleOf(data.nodes.map(node => node.effect));
  const passes = id => Math.abs(data.nodes[id].effect ?? least) >= least;
  return [...data.nodes.keys()].filter(id => id === LOGITS || id === view.chosen || passes(id));
}

/**
 * Shares the page's width among the columns, and returns each shown column's `x`, `width` and number of `slots`.
 * Each column with nodes gets one slot. Empty columns come next, if they all fit in half of what is left.
 * The most crowded column then gets another slot, again and again, while there is room and a need.
 */
function layOutColumns(cells, pageWidth) {
  const fullestCell = new Map();
  for (const ids of cells.values()) {
    const { column } = data.nodes[ids[0]];
    fullestCell.set(column, Math.max(fullestCell.get(column) ?? 0, ids.length));
  }
  const slots = new Map([...fullestCell.keys()].map(column => [column, 1]));
  let room = pageWidth - ROW_NAME_WIDTH - SLOT_WIDTH * slots.size;

  const emptyColumns = [...data.columns.keys()].filter(column => !slots.has(column));
  const emptyWidth = emptyColumns.reduce((sum, column) => sum + emptyColumnWidth(column), 0);
  const showsEmptyColumns = emptyWidth <= room / 2;
  if (showsEmptyColumns) room -= emptyWidth;

  const crowding = column => fullestCell.get(column) / slots.get(column);
  for (; room >= SLOT_WIDTH; room -= SLOT_WIDTH) {
    const [mostCrowded] = [...slots.keys()].sort((a, b) => crowding(b) - crowding(a));
    if (crowding(mostCrowded) <= 1) break;
    slots.set(mostCrowded, slots.get(mostCrowded) + 1);
  }

  const padding = Math.max(0, room) / slots.size;
  const columns = new Map();
  let x = ROW_NAME_WIDTH;
  for (const column of data.columns.keys()) {
    if (!slots.has(column) && !showsEmptyColumns) continue;
    const width = slots.has(column) ? slots.get(column) * SLOT_WIDTH + padding : emptyColumnWidth(column);
    columns.set(column, { x, width, slots: slots.get(column) });
    x += width;
  }
  return { columns, width: x };
}

/** Returns the columns, the rows and each node's point. A cell with more nodes than slots wraps onto more lines. */
function layOut(ids, pageWidth) {
  const cells = grouped(ids, cellOf);
  const { columns, width } = layOutColumns(cells, pageWidth);
  const idsByRow = grouped(ids, id => data.nodes[id].row);
  const rows = [];
  const points = new Map();
  let y = 4;
  for (const row of [...idsByRow.keys()].sort((a, b) => b - a)) {
    const rowIds = idsByRow.get(row);
    const lineHeight = rowIds.some(id => notes[id]?.group) ? 52 : 40; // A group's name takes a line of text.
    let nLines = 1;
    for (const id of rowIds) {
      const column = columns.get(data.nodes[id].column);
      const cell = cells.get(cellOf(id));
      const perLine = Math.min(column.slots, cell.length);
      const line = Math.floor(cell.indexOf(id) / perLine);
      const slotsFromCentre = (cell.indexOf(id) % perLine) + 0.5 - perLine / 2;
      points.set(id, [column.x + column.width / 2 + slotsFromCentre * SLOT_WIDTH, y + line * lineHeight + 13]);
      nLines = Math.max(nLines, line + 1);
    }
    rows.push({ y, height: nLines * lineHeight, name: data.nodes[rowIds[0]].rowName });
    y += nLines * lineHeight;
  }
  return { columns, rows, points, width, height: y };
}

// ---- Drawing the graph

/** Returns one node, as a button for the mouse and the keyboard. Its area grows with its effect. */
function drawNode(id, [x, y], largestEffect) {
  const node = data.nodes[id];
  const group = notes[id]?.group;
  const share = Math.abs(node.effect ?? largestEffect / 4) / largestEffect;
  const radius = id === LOGITS ? 9 : 4 + 7 * Math.sqrt(share);
  const caption = (text, below, style) => {
    const halo = { stroke: "white", "stroke-width": 3, "paint-order": "stroke" }; // Keeps it legible over edges.
    const attributes = { x, y: y + below, "text-anchor": "middle", "font-size": 11, ...halo, ...style };
    return make("text", attributes, shortened(withLineBreaksShown(text), 10));
  };
  const onkeydown = event => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    choose(id);
  };
  const clickableArea = make("rect", {
    x: x - SLOT_WIDTH / 2 + 1, y: y - 12, width: SLOT_WIDTH - 2, height: group ? 50 : 38, rx: 6,
    fill: "transparent", stroke: group ? GREY : null, "stroke-dasharray": "3 2",
  });
  const shape = make("rect", {
    class: "shape", x: x - radius, y: y - radius, width: 2 * radius, height: 2 * radius,
    rx: node.round ? radius : 2, fill: id === LOGITS ? INK : colourOf(node),
  });
  const attributes = {
    class: id === view.chosen ? "unit chosen" : "unit", "data-node": id, tabindex: 0, role: "button",
    "aria-label": nameOf(id), onclick: () => choose(id), onkeydown,
  };
  return make("g", attributes,
    make("title", {}, nameOf(id)),
    clickableArea,
    shape,
    node.disagrees ? make("text", { x: x + radius + 2, y: y + 4, "font-weight": "bold" }, "!") : null,
    caption(notes[id]?.label || node.short, 22),
    group ? caption(group, 34, { "font-style": "italic" }) : null);
}

/** Returns one edge. A head's query and value bend apart, so that its three inputs from one source don't overlap. */
function drawEdge(edge, points, largestEffect, isLit) {
  const [x0, y0] = points.get(edge.source);
  const [x1, y1] = points.get(edge.target);
  const bend = (y0 - y1) / 6 + ({ query: -10, value: 10 }[edge.via] ?? 0);
  const input = edge.via ? `'s ${edge.via}` : "";
  return make("path", {
    class: isLit ? "edge chosen" : "edge",
    d: `M${x0} ${y0}Q${(x0 + x1) / 2 - bend} ${(y0 + y1) / 2} ${x1} ${y1}`,
    fill: "none",
    stroke: colourOf(edge),
    "stroke-width": 1 + 4 * Math.abs(edge.effect) / largestEffect,
    opacity: isLit ? 0.9 : 0.22,
    "stroke-dasharray": { query: "7 3", key: "2 3" }[edge.via] ?? null,
  }, make("title", {}, `${nameOf(edge.source)} to ${nameOf(edge.target)}${input}: ${signed(edge.effect)}`));
}

/** Returns the largest edges between shown nodes, and the chosen node's, which are lit. The largest lie on top. */
function drawEdges(points) {
  const lit = new Set(view.chosen === null ? [] : [...edgesAt(view.chosen, "source"), ...edgesAt(view.chosen, "target")]);
  const largestEffect = scaleOf(data.edges.map(edge => edge.effect));
  return data.edges
    .filter(edge => points.has(edge.source) && points.has(edge.target))
    .filter((edge, rank) => rank < EDGES_AT_REST || lit.has(edge))
    .reverse()
    .map(edge => drawEdge(edge, points, largestEffect, lit.has(edge)));
}

/** Draws the whole graph for the present view. */
function draw() {
  const pageWidth = byId("drawing").clientWidth;
  const ids = shownNodes();
  const { columns, rows, points, width, height } = layOut(ids, pageWidth);
  const rowBands = rows.map((row, index) => [
    make("rect", { y: row.y, width, height: row.height, fill: index % 2 ? "#f7fafc" : "white" }),
    make("text", { x: 3, y: row.y + 18, fill: "#4a5568" }, row.name),
  ]);
  const tokens = [...columns].map(([index, column]) => {
    const nCharacters = Math.max(3, Math.floor(column.width / 6.2));
    const place = { class: "token", x: column.x + column.width / 2, y: height + 17, "text-anchor": "middle" };
    return [
      make("path", { d: `M${column.x} 0V${height + TOKEN_ROW_HEIGHT}`, stroke: GRID_LINE }),
      make("text", place, shortened(withLineBreaksShown(data.columns[index]), nCharacters)),
    ];
  });
  // The Tab key follows the order of the elements, so they go in reading order.
  ids.sort((a, b) => points.get(a)[1] - points.get(b)[1] || points.get(a)[0] - points.get(b)[0]);
  const largestEffect = scaleOf(data.nodes.map(node => node.effect));
  const nodes = ids.map(id => drawNode(id, points.get(id), largestEffect));
  const attributes = {
    viewBox: `0 0 ${width} ${height + TOKEN_ROW_HEIGHT}`, width: Math.floor(Math.min(width, pageWidth) * view.zoom),
    "font-size": 12, "font-family": "system-ui, sans-serif",
  };
  byId("drawing").replaceChildren(make("svg", attributes, rowBands, tokens, drawEdges(points), nodes));
  byId("count").textContent = `${ids.length - 1} of ${LOGITS} nodes`;
  drawGroups();
}

/** Lists each group that the reader has made, with its members and the sum of their effects. */
function drawGroups() {
  const groupedIds = Object.keys(notes).map(Number).filter(id => notes[id].group);
  const paragraphs = [...grouped(groupedIds, id => notes[id].group)].map(([group, ids]) => {
    const total = ids.reduce((sum, id) => sum + (data.nodes[id].effect ?? 0), 0);
    const links = ids.map((id, index) => [index ? ", " : "", linkTo(id)]);
    return make("p", { class: "note" }, `${group} (summed effect ${signed(total)}): `, links);
  });
  byId("groups").replaceChildren(...paragraphs);
}

// ---- The panel

const linkTo = id => make("button", { class: "link", onclick: () => choose(id, true) }, nameOf(id));

/** Returns an example with a value shaded onto each token or patch: in one `colour`, or else by its sign. */
function shadedExample(row, scale, colour) {
  const fill = value => tint(colour ?? colourOfSign(value), Math.abs(value) / scale);
  const example = data.examples[row.example];
  return example.picture ? shadedPicture(row, example, fill) : shadedText(row, example, fill);
}

function shadedText({ values, marked, caption }, { tokens }, fill) {
  const spans = tokens.map((token, index) => make("span", {
    title: values[index] ?? null,
    class: index === marked ? "attends" : null,
    style: `background: ${fill(values[index] ?? 0)}`,
  }, withLineBreaksShown(token)));
  return make("p", {}, caption ? make("small", {}, `${caption} `) : null, spans);
}

/** The patches are an image's last positions. Those before them, such as the class token, go in the caption. */
function shadedPicture({ values, marked, caption }, { tokens, picture }, fill) {
  const [down, across] = data.grid;
  const firstPatch = values.length - down * across;
  const patches = values.slice(firstPatch).map((value, patch) => make("rect", {
    x: patch % across, y: Math.floor(patch / across), width: 1, height: 1, fill: fill(value),
    "stroke-width": 0.15, stroke: firstPatch + patch === marked ? INK : null,
  }, make("title", {}, `${tokens[firstPatch + patch]}: ${value}`)));
  const image = make("image", { href: picture, width: across, height: down, preserveAspectRatio: "none", opacity: 0.6 });
  const otherTokens = values.slice(0, firstPatch).map((value, index) => ` ${tokens[index]} token: ${value}.`);
  return make("span", { class: "picture" },
    make("svg", { viewBox: `0 0 ${across} ${down}` }, image, patches),
    make("small", {}, caption, otherTokens));
}

/** Returns one of a panel's sections, which holds tokens (`chips`), top examples (`quotes`) or shaded `rows`. */
function drawSection({ title, chips = [], quotes = [], rows = [], attention }) {
  const scale = scaleOf(rows.flatMap(row => row.values));
  const drawQuote = ([value, before, token, after]) => make("p", {},
    make("small", {}, `${value} `),
    withLineBreaksShown(before), make("mark", {}, withLineBreaksShown(token)), withLineBreaksShown(after));
  return [
    make("h4", {}, title),
    chips.map(token => make("code", {}, JSON.stringify(token))),
    quotes.map(drawQuote),
    rows.map(row => shadedExample(row, scale, attention ? ATTENTION : null)),
  ];
}

/** Returns a titled list of the edges that have a node at one `end`, each with a link to the node at the other. */
function drawEdgeList(title, id, end) {
  const items = edgesAt(id, end).map(edge => {
    const otherNode = end === "source" ? edge.target : edge.source;
    const input = edge.via ? `, by ${edge.via}` : "";
    return make("li", {}, linkTo(otherNode), `${input}: ${edge.estimated ? "≈ " : ""}${signed(edge.effect)}`);
  });
  return items.length ? [make("h4", {}, title), make("ul", {}, items)] : null;
}

/** Returns a box in which the reader types a node's "label" or "group". The graph follows each keystroke. */
function drawNoteField(id, field, title) {
  const oninput = event => {
    notes[id] = { ...notes[id], [field]: event.target.value };
    draw();
  };
  return make("label", {}, `${title} `, make("input", { value: notes[id]?.[field] ?? "", oninput }));
}

/** Draws the chosen node's panel, or that of the logits if none is chosen. */
function drawPanel() {
  const id = view.chosen ?? LOGITS;
  const node = data.nodes[id];
  const noteFields = [make("h4", {}, "Your notes"), drawNoteField(id, "label", "Label"), drawNoteField(id, "group", "Group")];
  byId("panel").replaceChildren(make("div", {},
    make("h3", { tabindex: -1 }, nameOf(id)),
    node.facts.map(fact => make("p", {}, fact)),
    node.sections.map(drawSection),
    drawEdgeList("Reads from", id, "target"),
    drawEdgeList("Writes to", id, "source"),
    id === LOGITS ? null : noteFields));
  byId("panel").scrollTop = 0;
}

/** On a narrow screen the panel is below the graph, so it has to be scrolled to. */
function scrollToPanel() {
  const { top } = byId("panel").getBoundingClientRect();
  if (top < 0 || top > innerHeight / 2) byId("panel").scrollIntoView();
}

/** Chooses a node by way of the address, so that it can be linked to and Back works. Drawing loses the focus. */
function choose(id, isFromLink = false) {
  if (id !== view.chosen) history.pushState(null, "", `#node=${id}`);
  followAddress();
  const focused = isFromLink ? byId("panel").querySelector("h3") : document.querySelector(`[data-node="${id}"]`);
  focused.focus({ preventScroll: true });
}

/** Shows the node that the address names as "#node=ID", or none. */
function followAddress() {
  const id = Number(location.hash.match(/^#node=(\d+)$/)?.[1]);
  view.chosen = id <= LOGITS ? id : null; // False for NaN too.
  draw();
  drawPanel();
  if (view.chosen !== null) scrollToPanel();
}

// ---- The curve and the map

/** Draws a circuit's error and remainder against its size, on a log scale, with intervals and a legend. */
function drawCurve({ sizes, lines }) {
  const highest = Math.max(1, ...lines.flatMap(line => line.values));
  const logOfLargestSize = Math.log(sizes.at(-1)) || 1;
  const x = index => 45 + 430 * Math.log(sizes[index]) / logOfLargestSize;
  const y = value => 190 - 175 * Math.min(value / highest, 1.05); // A long interval stops just above the plot.
  const axes = [
    [0, 0.5, 1].map(share => [
      make("path", { d: `M45 ${y(share)}H475`, stroke: GRID_LINE }),
      make("text", { x: 40, y: y(share) + 4, "text-anchor": "end" }, `${100 * share}%`),
    ]),
    sizes.map((size, index) => make("text", { x: x(index), y: 206, "text-anchor": "middle" }, String(size))),
    make("text", { x: 260, y: 224, "text-anchor": "middle" }, "size of the circuit"),
  ];
  const drawLine = (line, rank) => {
    const measured = [...sizes.keys()].filter(index => line.values[index] !== null);
    const dashes = { dot: "2 3", dash: "7 4" }[line.dash] ?? null;
    const style = { stroke: line.colour, fill: "none", "stroke-width": 2, "stroke-dasharray": dashes };
    const path = make("path", { ...style, d: `M${measured.map(index => `${x(index)} ${y(line.values[index])}`).join("L")}` });
    const intervals = measured
      .filter(index => line.low?.[index] != null)
      .map(index => make("path", { stroke: line.colour, d: `M${x(index)} ${y(line.low[index])}V${y(line.high[index])}` }));
    const markers = measured.map(index => make("circle", { cx: x(index), cy: y(line.values[index]), r: 4, fill: line.colour },
      make("title", {}, `${line.name}, at ${sizes[index]}: ${Math.round(100 * line.values[index])}%`)));
    const legendSample = make("path", { ...style, d: `M45 ${240 + 16 * rank}h26` });
    const legendName = make("text", { x: 78, y: 244 + 16 * rank }, line.name);
    return [path, intervals, markers, legendSample, legendName];
  };
  const attributes = { viewBox: `0 0 500 ${240 + 16 * lines.length}`, "font-size": 12 };
  byId("curve").append(make("svg", attributes, axes, lines.map(drawLine)));
}

/** Draws all units' effects: a table of layers by tokens, or for an image one shaded picture for each layer. */
function drawMap(rows) {
  const scale = scaleOf(rows.flatMap(row => row.values));
  if (data.grid) {
    const pictures = rows.map(row => shadedExample({ example: data.shown, values: row.values, caption: `${row.name}.` }, scale));
    byId("map").append(...pictures);
    return;
  }
  const drawCell = value => make("td", {
    title: signed(value), style: `background: ${tint(colourOfSign(value), Math.abs(value) / scale)}`,
  });
  const layers = rows.map(row => make("tr", {}, make("th", {}, row.name), row.values.map(drawCell)));
  const tokens = make("tr", {}, make("th"), data.mapColumns.map(token => make("th", {}, withLineBreaksShown(token))));
  byId("map").append(make("table", { class: "map" }, layers, tokens));
}

// ---- Controls

function download(name, type, text) {
  make("a", { href: URL.createObjectURL(new Blob([text], { type })), download: name }).click();
}

function setZoom(zoom) {
  view.zoom = Math.min(8, Math.max(0.25, zoom));
  draw();
}

byId("zoom-in").onclick = () => setZoom(view.zoom * 1.5);
byId("zoom-out").onclick = () => setZoom(view.zoom / 1.5);
byId("fit").onclick = () => setZoom(1);
byId("threshold").oninput = event => {
  view.threshold = event.target.value / 100;
  draw();
};
byId("save-svg").onclick = () => {
  download("graph.svg", "image/svg+xml", new XMLSerializer().serializeToString(byId("drawing").firstChild));
};
byId("save-notes").onclick = () => {
  pristine.querySelector("#notes").textContent = JSON.stringify(notes).replaceAll("<", "\\u003c");
  download("graph-with-notes.html", "text/html", `<!doctype html>\n${pristine.outerHTML}`);
};
history.scrollRestoration = "manual";
addEventListener("popstate", followAddress);
addEventListener("resize", draw);
if (data.curve) drawCurve(data.curve);
if (data.map) drawMap(data.map);
followAddress();
