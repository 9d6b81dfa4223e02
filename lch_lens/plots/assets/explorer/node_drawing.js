// The drawing of every node. Layers go up to the output, and tokens go across. A cell is one row at one token.

const NODE_GAP = 14; // Between neighbours, which leaves a lane for edges.
const NODE_BAND_GAPS = { least: 18, most: 44 };
const NODE_DRAWING_HEIGHT = 660; // Few rows spread out to fill this, which gives the edges room.
const AXIS_HEIGHT = 34;
const EDGES_AT_REST = 40; // How many of the largest edges are drawn, beside those of the chosen node.

const axisText = column => withLineBreaksShown(data.columns[column].text);
const axisWidth = column => Math.max(12, textWidth(axisText(column), STYLES.unit)) + 8;

/** Returns the ids of the nodes that pass the threshold. The output and the chosen node are never hidden. */
function shownNodes() {
  const passes = id => id === OUTPUT || id === view.chosen || (items[id].size ?? 1) >= view.threshold;
  return [...data.nodes.keys()].filter(passes);
}

/**
 * Shares a width among the columns, and returns each shown column's `x`, `width`, `slots` and `slotWidth`.
 * Each column with nodes gets one slot. Empty columns come next, if they all fit in half of what is left.
 * The most crowded column then gets another slot, again and again, while there is room and a need.
 */
function layOutColumns(boxes, left, pageWidth) {
  const columns = new Map();
  for (const [index, inColumn] of grouped(boxes, box => items[box.id].column)) {
    const cells = [...grouped(inColumn, box => items[box.id].row).values()];
    const slotWidth = Math.max(...inColumn.map(box => box.width)) + NODE_GAP;
    const fullest = Math.max(...cells.map(cell => cell.length));
    columns.set(index, { slots: 1, slotWidth, fullest, width: Math.max(slotWidth, axisWidth(index)) });
  }
  const filled = [...columns.values()];
  let room = pageWidth - left - sum(filled.map(column => column.width));

  const empty = [...data.columns.keys()].filter(index => !columns.has(index));
  const emptyWidth = sum(empty.map(axisWidth));
  if (emptyWidth <= room / 2) {
    for (const index of empty) columns.set(index, { width: axisWidth(index) });
    room -= emptyWidth;
  }

  const crowding = column => column.fullest / column.slots;
  for (;;) {
    const needy = filled.filter(column => crowding(column) > 1 && column.slotWidth <= room);
    if (!needy.length) break;
    const [mostCrowded] = needy.sort((a, b) => crowding(b) - crowding(a));
    mostCrowded.slots += 1;
    mostCrowded.width += mostCrowded.slotWidth;
    room -= mostCrowded.slotWidth;
  }

  for (const column of filled) column.width += Math.max(0, room) / filled.length;
  let x = left;
  for (const index of [...columns.keys()].sort((a, b) => a - b)) {
    columns.get(index).x = x;
    x += columns.get(index).width;
  }
  return { columns, width: x };
}

/** Gives the boxes of one row their `x`, and returns them as lines. A cell with more nodes than slots wraps. */
function wrapRow(boxes, columns) {
  const lines = [];
  for (const [index, cell] of grouped(boxes, box => items[box.id].column)) {
    const column = columns.get(index);
    const perLine = Math.min(column.slots, cell.length);
    cell.forEach((box, rank) => {
      box.x = column.x + column.width / 2 + ((rank % perLine) + 0.5 - perLine / 2) * column.slotWidth;
      (lines[Math.floor(rank / perLine)] ??= []).push(box);
    });
  }
  return lines;
}

function drawRowStripes(bands, width, gap) {
  const rows = [...grouped(bands, band => items[band.boxes[0].id].row).values()];
  return rows.map((row, index) => {
    const y = row[0].top - gap / 2;
    const height = row.at(-1).bottom - row[0].top + gap;
    const name = items[row[0].boxes[0].id].rowName;
    return [
      make("rect", { y, width, height, fill: index % 2 ? "#f7fafc" : "white" }),
      make("text", { x: 3, y: row[0].top + 14, fill: SLATE }, name),
    ];
  });
}

/** Returns each column's token, above its position, which tells repeated tokens apart. */
function drawAxis(columns, y) {
  return [...columns].map(([index, column]) => {
    const centred = { x: column.x + column.width / 2, "text-anchor": "middle" };
    return [
      make("path", { d: `M${column.x} 0V${y + AXIS_HEIGHT}`, stroke: GRID_LINE }),
      make("text", { ...centred, class: "token", y: y + 14 }, axisText(index)),
      make("text", { ...centred, y: y + 28, fill: GREY }, String(data.columns[index].position ?? "")),
    ];
  });
}

/** Returns the drawing's `width`, its `height` and its `elements`. */
function nodeDrawing(pageWidth) {
  const boxes = shownNodes().map(id => nodeBox(id));
  const rowNameWidth = 6 + Math.max(...boxes.map(box => textWidth(items[box.id].rowName, STYLES.unit)));
  const { columns, width } = layOutColumns(boxes, rowNameWidth, pageWidth);
  const rows = [...grouped(boxes, box => items[box.id].row)].sort(([a], [b]) => b - a);
  const lines = rows.flatMap(([, row]) => wrapRow(row, columns));
  const gap = gapToFill(lines, NODE_DRAWING_HEIGHT, NODE_BAND_GAPS);
  const bands = stackBands(lines, gap);
  const axisTop = bands.at(-1).bottom + gap / 2;

  const hasChosenNode = view.chosen !== null && !isGroup(view.chosen);
  const lit = new Set(hasChosenNode ? [...edgesAt(view.chosen, "source"), ...edgesAt(view.chosen, "target")] : []);
  const shownIds = new Set(boxes.map(box => box.id));
  const between = data.edges.filter(edge => shownIds.has(edge.source) && shownIds.has(edge.target));
  const atRest = new Set(between.filter(edge => !edge.onlyIfChosen).slice(0, EDGES_AT_REST));
  const edges = between.filter(edge => lit.has(edge) || atRest.has(edge));
  const elements = [
    drawRowStripes(bands, width, gap),
    drawAxis(columns, axisTop),
    drawEdges(edges, lit, { bands, width }, lit.size ? 0.25 : 0.5),
    boxes.map(drawBox),
  ];
  return { width, height: axisTop + AXIS_HEIGHT, elements };
}
