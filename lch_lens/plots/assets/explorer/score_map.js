// A sweep's map of layers and positions. It is one stop for the Tab key, and the arrow keys move within it.

/** Draws the map. A sentence under it tells of the cell that has the focus, and a listed neuron's cell opens it. */
function drawScoreMap({ rows, columns }) {
  const scale = scaleOf(rows.flatMap(row => row.scores));
  const drawCell = ({ layer, scores, neurons }, column) => {
    if (scores[column] === null) return make("td", { tabindex: -1 });
    const key = `${layer}.${neurons[column]}`;
    const entry = entries.find(listed => listed.key === key);
    const title = `At ${columns[column].place}, the top neuron is ${key}, with a score of ${scores[column]}.`;
    return make("td", {
      title,
      tabindex: -1,
      style: `background: ${tint(ACTIVITY, (DEEPEST_ON_TEXT * scores[column]) / scale)}`,
      onclick: event => entry && choose(entry, event.target),
    }, entry ? "•" : null);
  };
  const layers = rows.map(row =>
    make("tr", {}, make("th", {}, String(row.layer)), columns.map((_, column) => drawCell(row, column))));
  const tokens = columns.map(({ text }) => make("th", {}, withLineBreaksShown(text)));
  const table = make("table", { class: "map" }, layers, make("tr", {}, make("th"), tokens));
  const sentence = make("p", { id: "cell", class: "note", "aria-live": "polite" }, "Choose a cell to read it.");

  let tabStop = layers[0].lastChild;
  tabStop.tabIndex = 0;
  table.addEventListener("focusin", ({ target }) => {
    tabStop.tabIndex = -1;
    tabStop = target;
    tabStop.tabIndex = 0;
    sentence.textContent = unbroken(target.title);
  });
  table.onkeydown = event => {
    if (hasModifier(event)) return;
    if (event.key in ARROWS) {
      const [dx, dy] = ARROWS[event.key];
      layers[layers.indexOf(tabStop.parentNode) + dy]?.cells[tabStop.cellIndex + dx]?.focus();
    } else if (event.key === "Enter" || event.key === " ") tabStop.click();
    else return;
    event.preventDefault();
  };
  const frame = make("div", { class: "scrolls" }, table);
  byId("score-map").append(drawScale(scale, ACTIVITY, DEEPEST_ON_TEXT), frame, sentence);
  frame.scrollLeft = frame.scrollWidth; // A long prompt starts at its end, where the answer is read.
}

if (data.map) drawScoreMap(data.map);
