"use strict";
// Draws a circuit or a graph from the JSON in #data. Users' text reaches the page only as text nodes and attributes.

const pristine = document.documentElement.cloneNode(true);
const byId = id => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const notes = JSON.parse(byId("notes").textContent);
const LOGITS = data.nodes.length - 1;
const HELPS = "#2b6cb0", HINDERS = "#dd6b20", GREY = "#718096", INK = "#1a202c", ATTENTION = "#805ad5";
const CELL = 58, MARGIN = 58, EDGES_AT_REST = 45;
const view = { chosen: null, zoom: 1, threshold: 0 };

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
const visible = text => text.replaceAll("\n", "\\n").replaceAll("\r", "\\r");
const cut = (text, length) => ([...text].length > length ? [...text].slice(0, length - 1).join("") + "…" : text);
const largest = values => values.reduce((most, value) => Math.max(most, Math.abs(value ?? 0)), 0) || 1;
const colourOf = ({ effect, unsure }) => (unsure || !effect ? GREY : effect > 0 ? HELPS : HINDERS);
const nameOf = id => data.nodes[id].name + (notes[id]?.label ? `: ${notes[id].label}` : "");
const tint = (colour, share) => colour + Math.round(200 * Math.min(1, share)).toString(16).padStart(2, "0");
const edgesAt = (id, end) => data.edges.filter(edge => edge[end] === id).slice(0, data.edgesInPanel * (id === LOGITS ? 3 : 1));

// ---- The graph. Layers go up to the logits, and tokens go across.

function shownNodes() {
  const least = view.threshold * largest(data.nodes.map(node => node.effect));
  return [...data.nodes.keys()].filter(id => [LOGITS, view.chosen].includes(id) || Math.abs(data.nodes[id].effect ?? least) >= least);
}

function layOut(ids, room) {
  const cells = new Map(), crowds = new Map();
  for (const id of ids) {
    const { row, column } = data.nodes[id], key = `${row} ${column}`;
    cells.set(key, [...(cells.get(key) ?? []), id]);
    crowds.set(column, Math.max(crowds.get(column) ?? 0, cells.get(key).length));
  }
  // Each column with nodes gets a slot. Tokens without any come next if they all fit, and crowded columns get the rest.
  const slots = new Map([...crowds.keys()].map(column => [column, 1]));
  const narrow = column => 8 + 6.5 * Math.min(data.columns[column].length, 9);
  const idle = [...data.columns.keys()].filter(column => !slots.has(column));
  const idleWidth = idle.reduce((sum, column) => sum + narrow(column), 0);
  let left = room - MARGIN - CELL * slots.size;
  const showsIdle = idleWidth <= left / 2;
  for (left -= showsIdle ? idleWidth : 0; left >= CELL; left -= CELL) {
    const [column] = [...slots.keys()].sort((a, b) => crowds.get(b) / slots.get(b) - crowds.get(a) / slots.get(a));
    if (slots.get(column) >= crowds.get(column)) break;
    slots.set(column, slots.get(column) + 1);
  }
  const columns = new Map(), rows = new Map(), points = new Map(), spare = Math.max(0, left) / slots.size;
  let x = MARGIN, y = 4;
  for (const column of data.columns.keys()) {
    if (!slots.has(column) && !showsIdle) continue;
    const width = slots.has(column) ? slots.get(column) * CELL + spare : narrow(column);
    columns.set(column, { x, width });
    x += width;
  }
  for (const row of [...new Set(ids.map(id => data.nodes[id].row))].sort((a, b) => b - a)) {
    const own = ids.filter(id => data.nodes[id].row === row);
    const step = own.some(id => notes[id]?.group) ? 52 : 40;
    let lines = 1;
    for (const id of own) {
      const { column } = data.nodes[id], cell = cells.get(`${row} ${column}`), across = Math.min(slots.get(column), cell.length);
      const line = Math.floor(cell.indexOf(id) / across), place = cell.indexOf(id) % across, at = columns.get(column);
      points.set(id, [at.x + at.width / 2 + (place + 0.5 - across / 2) * CELL, y + line * step + 13]);
      lines = Math.max(lines, line + 1);
    }
    rows.set(row, { y, height: lines * step, name: data.nodes[own[0]].rowName });
    y += lines * step;
  }
  return { columns, rows, points, width: x, height: y };
}

function drawNode(id, [x, y], most) {
  const node = data.nodes[id], r = id === LOGITS ? 9 : 4 + 7 * Math.sqrt(Math.abs(node.effect ?? most / 4) / most);
  const caption = (text, below, style) => make("text", {
    x, y: y + below, "text-anchor": "middle", "font-size": 11, stroke: "white", "stroke-width": 3, "paint-order": "stroke", ...style,
  }, cut(visible(text), 10));
  const onkeydown = event => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    choose(id);
  };
  const attributes = { class: `unit${id === view.chosen ? " chosen" : ""}`, "data-node": id, tabindex: 0, role: "button" };
  return make("g", { ...attributes, "aria-label": nameOf(id), onclick: () => choose(id), onkeydown },
    make("title", {}, nameOf(id)),
    make("rect", { x: x - CELL / 2 + 1, y: y - 12, width: CELL - 2, height: notes[id]?.group ? 50 : 38, rx: 6, fill: "transparent",
      stroke: notes[id]?.group ? GREY : null, "stroke-dasharray": "3 2" }),
    make("rect", { class: "shape", x: x - r, y: y - r, width: 2 * r, height: 2 * r, rx: node.round ? r : 2,
      fill: id === LOGITS ? INK : colourOf(node) }),
    node.disagrees ? make("text", { x: x + r + 2, y: y + 4, "font-weight": "bold" }, "!") : null,
    caption(notes[id]?.label || node.short, 22),
    notes[id]?.group ? caption(notes[id].group, 34, { "font-style": "italic" }) : null);
}

function draw() {
  const room = byId("drawing").clientWidth, ids = shownNodes(), { columns, rows, points, width, height } = layOut(ids, room);
  const bands = [...rows.values()].map((row, index) => [
    make("rect", { y: row.y, width, height: row.height, fill: index % 2 ? "#f7fafc" : "white" }),
    make("text", { x: 3, y: row.y + 18, fill: "#4a5568" }, row.name),
  ]);
  const tokens = [...columns].map(([column, at]) => [
    make("path", { d: `M${at.x} 0V${height + 24}`, stroke: "#e2e8f0" }),
    make("text", { class: "token", x: at.x + at.width / 2, y: height + 17, "text-anchor": "middle" },
      cut(visible(data.columns[column]), Math.max(3, Math.floor(at.width / 6.2)))),
  ]);
  const lit = new Set(view.chosen === null ? [] : [...edgesAt(view.chosen, "source"), ...edgesAt(view.chosen, "target")]);
  const thickest = largest(data.edges.map(edge => edge.effect));
  const lines = data.edges.filter(edge => points.has(edge.source) && points.has(edge.target))
    .filter((edge, rank) => rank < EDGES_AT_REST || lit.has(edge)).reverse().map(edge => {
      const [x0, y0] = points.get(edge.source), [x1, y1] = points.get(edge.target);
      const bend = (y0 - y1) / 6 + ({ query: -10, value: 10 }[edge.via] ?? 0);
      return make("path", {
        class: `edge${lit.has(edge) ? " chosen" : ""}`, d: `M${x0} ${y0}Q${(x0 + x1) / 2 - bend} ${(y0 + y1) / 2} ${x1} ${y1}`, fill: "none",
        stroke: colourOf(edge), "stroke-width": 1 + 4 * Math.abs(edge.effect) / thickest, opacity: lit.has(edge) ? 0.9 : 0.22,
        "stroke-dasharray": { query: "7 3", key: "2 3" }[edge.via] ?? null,
      }, make("title", {}, `${nameOf(edge.source)} to ${nameOf(edge.target)}${edge.via ? `'s ${edge.via}` : ""}: ${signed(edge.effect)}`));
    });
  const most = largest(data.nodes.map(node => node.effect));
  ids.sort((a, b) => points.get(a)[1] - points.get(b)[1] || points.get(a)[0] - points.get(b)[0]);
  const size = { viewBox: `0 0 ${width} ${height + 24}`, width: Math.floor(Math.min(width, room) * view.zoom) };
  byId("drawing").replaceChildren(make("svg", { ...size, "font-size": 12, "font-family": "system-ui, sans-serif" },
    bands, tokens, lines, ids.map(id => drawNode(id, points.get(id), most))));
  byId("count").textContent = `${ids.length - 1} of ${LOGITS} nodes`;
  drawGroups();
}

function drawGroups() {
  const groups = new Map();
  for (const [id, { group }] of Object.entries(notes)) if (group) groups.set(group, [...(groups.get(group) ?? []), Number(id)]);
  byId("groups").replaceChildren(...[...groups].map(([group, ids]) => make("p", { class: "note" },
    `${group} (summed effect ${signed(ids.reduce((sum, id) => sum + (data.nodes[id].effect ?? 0), 0))}): `,
    ids.map((id, index) => [index ? ", " : "", link(id)]))));
}

// ---- The panel

const link = id => make("button", { class: "link", onclick: () => choose(id, true) }, nameOf(id));

function shaded({ example, values, marked, caption }, most, colour) {
  const fill = value => tint(colour ?? (value > 0 ? HELPS : HINDERS), Math.abs(value) / most);
  const { tokens, picture } = data.examples[example];
  if (!picture) {
    return make("p", {}, caption ? make("small", {}, `${caption} `) : null, tokens.map((token, index) => make("span", {
      title: values[index] ?? null, class: index === marked ? "attends" : null, style: `background: ${fill(values[index] ?? 0)}`,
    }, visible(token))));
  }
  const [down, across] = data.grid, first = values.length - down * across;
  const patches = values.slice(first).map((value, index) => make("rect", {
    x: index % across, y: Math.floor(index / across), width: 1, height: 1, fill: fill(value), "stroke-width": 0.15,
    stroke: index + first === marked ? INK : null,
  }, make("title", {}, `${tokens[index + first]}: ${value}`)));
  const others = values.slice(0, first).map((value, index) => ` ${tokens[index]} token: ${value}.`);
  return make("span", { class: "picture" }, make("svg", { viewBox: `0 0 ${across} ${down}` },
    make("image", { href: picture, width: across, height: down, preserveAspectRatio: "none", opacity: 0.6 }), patches),
  make("small", {}, caption, others));
}

function drawSection(section) {
  const most = section.rows && largest(section.rows.flatMap(row => row.values));
  return [
    make("h4", {}, section.title),
    (section.chips ?? []).map(token => make("code", {}, JSON.stringify(token))),
    (section.quotes ?? []).map(([caption, before, token, after]) => make("p", {},
      make("small", {}, `${caption} `), visible(before), make("mark", {}, visible(token)), visible(after))),
    (section.rows ?? []).map(row => shaded(row, most, section.attention ? ATTENTION : null)),
  ];
}

function drawPanel() {
  const id = view.chosen ?? LOGITS, node = data.nodes[id];
  const field = (name, text) => make("label", {}, `${text} `, make("input", { value: notes[id]?.[name] ?? "", oninput: event => {
    notes[id] = { ...notes[id], [name]: event.target.value };
    draw();
  } }));
  const lists = [["Reads from", "target", "source"], ["Writes to", "source", "target"]].map(([title, here, other]) => {
    const items = edgesAt(id, here).map(edge => make("li", {}, link(edge[other]),
      `${edge.via ? `, by ${edge.via}` : ""}: ${edge.estimated ? "≈ " : ""}${signed(edge.effect)}`));
    return items.length ? [make("h4", {}, title), make("ul", {}, items)] : null;
  });
  byId("panel").replaceChildren(make("div", {}, make("h3", { tabindex: -1 }, nameOf(id)), node.facts.map(fact => make("p", {}, fact)),
    node.sections.map(drawSection), lists, id === LOGITS ? null : [make("h4", {}, "Your notes"), field("label", "Label"), field("group", "Group")]));
  byId("panel").scrollTop = 0;
}

function showPanel() {
  const { top } = byId("panel").getBoundingClientRect();
  if (top < 0 || top > innerHeight / 2) byId("panel").scrollIntoView();
}

function choose(id, isFromLink = false) {
  if (id !== view.chosen) history.pushState(null, "", `#node=${id}`);
  followAddress();
  (isFromLink ? byId("panel").querySelector("h3") : document.querySelector(`[data-node="${id}"]`)).focus({ preventScroll: true });
}

function followAddress() {
  const id = Number(location.hash.match(/^#node=(\d+)$/)?.[1]);
  view.chosen = id <= LOGITS ? id : null;
  draw();
  drawPanel();
  if (view.chosen !== null) showPanel();
}

// ---- The curve and the map

function drawCurve({ sizes, lines }) {
  const most = Math.max(1, ...lines.flatMap(line => line.values)), span = Math.log(sizes.at(-1)) || 1;
  const x = index => 45 + 430 * Math.log(sizes[index]) / span, y = value => 190 - 175 * Math.min(value / most, 1.05);
  const axes = [
    [0, 0.5, 1].map(value => [make("path", { d: `M45 ${y(value)}H475`, stroke: "#e2e8f0" }),
      make("text", { x: 40, y: y(value) + 4, "text-anchor": "end" }, `${100 * value}%`)]),
    sizes.map((size, index) => make("text", { x: x(index), y: 206, "text-anchor": "middle" }, String(size))),
    make("text", { x: 260, y: 224, "text-anchor": "middle" }, "size of the circuit"),
  ];
  const drawn = lines.map((line, rank) => {
    const known = [...sizes.keys()].filter(index => line.values[index] !== null);
    const style = { stroke: line.colour, fill: "none", "stroke-width": 2, "stroke-dasharray": { dot: "2 3", dash: "7 4" }[line.dash] ?? null };
    return [
      make("path", { ...style, d: `M${known.map(index => `${x(index)} ${y(line.values[index])}`).join("L")}` }),
      known.filter(index => line.low?.[index] != null).map(index => make("path", { stroke: line.colour, d: `M${x(index)} ${y(line.low[index])}V${y(line.high[index])}` })),
      known.map(index => make("circle", { cx: x(index), cy: y(line.values[index]), r: 4, fill: line.colour },
        make("title", {}, `${line.name}, at ${sizes[index]}: ${Math.round(100 * line.values[index])}%`))),
      make("path", { ...style, d: `M45 ${240 + 16 * rank}h26` }), make("text", { x: 78, y: 244 + 16 * rank }, line.name),
    ];
  });
  byId("curve").append(make("svg", { viewBox: `0 0 500 ${240 + 16 * lines.length}`, "font-size": 12 }, axes, drawn));
}

function drawMap(rows) {
  const most = largest(rows.flatMap(row => row.values));
  if (data.grid) {
    byId("map").append(...rows.map(row => shaded({ example: data.shown, values: row.values, caption: `${row.name}.` }, most)));
    return;
  }
  const cell = value => make("td", { title: signed(value), style: `background: ${tint(value > 0 ? HELPS : HINDERS, Math.abs(value) / most)}` });
  byId("map").append(make("table", { class: "map" }, rows.map(row => make("tr", {}, make("th", {}, row.name), row.values.map(cell))),
    make("tr", {}, make("th"), data.mapColumns.map(token => make("th", {}, visible(token))))));
}

// ---- Controls

function download(name, type, text) {
  make("a", { href: URL.createObjectURL(new Blob([text], { type })), download: name }).click();
}

function zoomed(factor) {
  view.zoom = factor ? Math.min(8, Math.max(0.25, view.zoom * factor)) : 1;
  draw();
}

byId("zoom-in").onclick = () => zoomed(1.5);
byId("zoom-out").onclick = () => zoomed(1 / 1.5);
byId("fit").onclick = () => zoomed(0);
byId("threshold").oninput = event => {
  view.threshold = event.target.value / 100;
  draw();
};
byId("save-svg").onclick = () => download("graph.svg", "image/svg+xml", new XMLSerializer().serializeToString(byId("drawing").firstChild));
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
