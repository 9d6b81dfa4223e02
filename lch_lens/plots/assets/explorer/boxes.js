// The boxes that both drawings are made of. A box has an item's `id`, its `lines` of text, a `width` and a `height`.
// A layout then gives it `x` and `y`, which are those of its centre. A line is a `text` and its `style`.

const STYLES = {
  unit: { size: 11 },
  remark: { size: 11, italic: true },
  title: { size: 12, bold: true },
  word: { size: 14 },
  detail: { size: 12 },
};
const BOX_PADDING = { x: 6, y: 3 };
const WIDEST_NODE = 120;
const THUMBNAIL_SIDE = 48;
const DRAWING_MARGIN = 6;

const lineHeight = line => line.style.size + 3;
const lineWidth = line => textWidth(line.text, line.style);
const leftOf = box => box.x - box.width / 2;
const rightOf = box => box.x + box.width / 2;
const topOf = box => box.y - box.height / 2;
const bottomOf = box => box.y + box.height / 2;

/** Returns a text as the lines of a box that is at most `widest` wide. An empty text has none. */
function linesOf(text, style, widest) {
  return text ? wrapped(text, style, widest - 2 * BOX_PADDING.x).map(line => ({ text: line, style })) : [];
}

function boxAround(id, lines) {
  const width = Math.max(8, ...lines.map(lineWidth)) + 2 * BOX_PADDING.x;
  const height = Math.max(14, sum(lines.map(lineHeight))) + 2 * BOX_PADDING.y;
  return { id, lines, width, height };
}

/** Returns a node's small box, with any label and group that the reader gave it. */
function nodeBox(id, text = items[id].short) {
  const { label, group } = notes[id] ?? {};
  return boxAround(id, [
    ...linesOf(text, STYLES.unit, WIDEST_NODE),
    ...linesOf(label, STYLES.unit, WIDEST_NODE),
    ...linesOf(group, STYLES.remark, WIDEST_NODE),
  ]);
}

/** An item is shaded only if it has a figure beyond its error. The shade deepens with that figure. */
const isShaded = ({ tone }) => tone === "helps" || tone === "hinders";
const shadeOf = item => (isShaded(item) ? overWhite(TONES[item.tone], 0.04 + 0.56 * item.size) : "white");

function drawLines(box, colour) {
  let y = topOf(box) + BOX_PADDING.y;
  return box.lines.map(line => {
    y += lineHeight(line);
    return make("text", {
      x: box.x,
      y: y - 3.5,
      fill: colour,
      "text-anchor": "middle",
      "font-size": line.style.size,
      "font-weight": line.style.bold ? "bold" : null,
      "font-style": line.style.italic ? "italic" : null,
    }, line.text);
  });
}

/** Returns a box as a button for the mouse and the keyboard. One without an id is only its text, in grey. */
function drawBox(box) {
  const { id } = box;
  if (id === null) return drawLines(box, GREY);
  const item = items[id];
  const isOutput = id === OUTPUT;
  const isChosen = id === view.chosen || Boolean(items[view.chosen]?.members?.includes(id) && view.drawing === "nodes");
  const isOnRoute = view.drawing === "groups" && view.chosen === null && ROUTE.some(edge => edge.source === id);
  const frame = { x: leftOf(box), y: topOf(box), width: box.width, height: box.height, rx: item.round ? 10 : 2 };
  const thumbnailPlace = {
    x: box.x - THUMBNAIL_SIDE / 2,
    y: bottomOf(box) - BOX_PADDING.y - THUMBNAIL_SIDE,
    width: THUMBNAIL_SIDE,
    height: THUMBNAIL_SIDE,
  };
  const attributes = {
    class: `${isGroup(id) ? "group" : "unit"}${isChosen ? " chosen" : ""}`,
    "data-node": id,
    tabindex: -1,
    role: "button",
    "aria-label": nameOf(id),
    "aria-pressed": String(id === view.chosen),
    onclick: () => chooseInDrawing(id),
  };
  return make("g", attributes,
    make("title", {}, [nameOf(id), item.label, item.facts[0]].filter(Boolean).join("\n")),
    make("rect", {
      ...frame,
      class: "shape",
      fill: isOutput ? INK : shadeOf(item),
      stroke: isChosen || isOnRoute ? INK : TONES[item.tone],
      "stroke-width": isChosen ? 2.5 : isOnRoute ? 2 : 1,
      "stroke-dasharray": item.guessed ? "4 2" : null,
    }),
    drawLines(box, isOutput ? "white" : INK),
    box.patches ? regionThumbnail(box.patches, thumbnailPlace) : null);
}

const heightOfRow = boxes => Math.max(...boxes.map(box => box.height));

/** Returns the gap, within limits, at which rows of boxes fill a height. */
function gapToFill(rows, height, { least, most }) {
  const spare = height - 2 * DRAWING_MARGIN - sum(rows.map(heightOfRow));
  return clamp(spare / (rows.length - 1), least, most);
}

/**
 * Stacks rows of boxes from the top down, with a gap between them, and returns them as bands, each with its `top`, its
 * `bottom` and its `boxes`. A box learns its `y` and the index of its `band`.
 */
function stackBands(rows, gap) {
  let top = DRAWING_MARGIN;
  return rows.map((boxes, band) => {
    const height = heightOfRow(boxes);
    for (const box of boxes) Object.assign(box, { y: top + height / 2, band });
    const placed = { top, bottom: top + height, boxes };
    top += height + gap;
    return placed;
  });
}
