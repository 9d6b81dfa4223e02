// The drawing that a graph's page opens on: the prompt's words at the bottom, the output at the top, and between them
// the groups. The chosen group is open, and shows its evidence, its nodes and all its edges.

const WIDEST_GROUP = 190;
const WIDEST_OPEN_GROUP = 330;
const WIDEST_REGION = 90;
const LEVEL_HEIGHT = 84; // About what a level of groups needs, with the gap above it.
const WORD_GAP = 4;
const MEMBER_GAP = 5;
const GROUP_BAND_GAPS = { least: 22, most: 70 };

// ---- The words

/** Returns the box of a word, or of an image's region, which has room for a thumbnail of its `patches`. */
function wordBox({ text, node, patches }) {
  const shown = text.trim() ? text.trimStart() : JSON.stringify(text);
  const lines = patches ? linesOf(shown, STYLES.unit, WIDEST_REGION) : linesOf(shown, STYLES.word, WIDEST_GROUP);
  const box = boxAround(node, [...lines, ...linesOf(items[node]?.figure, STYLES.unit, WIDEST_NODE)]);
  if (!patches) return box;
  const width = Math.max(box.width, THUMBNAIL_SIDE + 2 * BOX_PADDING.x);
  return { ...box, patches, width, height: box.height + THUMBNAIL_SIDE };
}

/** Returns the boxes of the words at some indices, in order, with an ellipsis wherever others are left out. */
function wordsWithGaps(kept) {
  const ellipsis = () => (data.grid ? [] : [wordBox({ text: "…", node: null })]);
  return data.words.flatMap((word, index) => {
    if (kept.has(index)) return [wordBox(word)];
    return index === 0 || kept.has(index - 1) ? ellipsis() : [];
  });
}

/** Returns the row of words. Where not all fit, it has the route's, those that matter most, and neighbours. */
function wordRow(pageWidth) {
  const widthOf = boxes => sum(boxes.map(box => box.width + WORD_GAP));
  const indices = [...data.words.keys()];
  const isNeeded = ({ node }) => node !== null && (node === view.chosen || ROUTE.some(edge => edge.source === node));
  const kept = new Set(indices.filter(index => isNeeded(data.words[index])));
  const weight = index => {
    const item = items[data.words[index].node];
    return item && item.tone !== "unknown" ? item.size : 0;
  };
  const weighty = indices.filter(index => weight(index) > 0).sort((a, b) => weight(b) - weight(a));
  const anchors = [...kept, ...weighty, indices.length - 1];
  const distance = index => Math.min(...anchors.map(anchor => Math.abs(anchor - index)));
  const nearestFirst = indices.map(index => [distance(index), index]).sort(([a], [b]) => a - b);
  for (const index of [...weighty, ...nearestFirst.map(([, index]) => index)]) {
    if (widthOf(wordsWithGaps(new Set([...kept, index]))) > pageWidth - WORD_GAP) break;
    kept.add(index);
  }
  const boxes = wordsWithGaps(kept);
  const width = Math.max(pageWidth, widthOf(boxes) + WORD_GAP);
  const spare = (width - widthOf(boxes)) / boxes.length;
  let x = 0;
  for (const box of boxes) {
    const room = box.width + WORD_GAP + spare;
    box.x = x + room / 2;
    x += room;
  }
  return { boxes, width };
}

// ---- The groups

/** Returns the box of a group or of the output: its name, any `label` of evidence, and its figure. */
function groupBox(id, widest, label = null) {
  return boxAround(id, [
    ...linesOf(notes[id]?.label || items[id].short, STYLES.title, widest),
    ...linesOf(label, STYLES.detail, widest),
    ...linesOf(items[id].figure, STYLES.detail, widest),
  ]);
}

/** Returns a group's box grown to hold its `members`, each with its offset from the top of the box's middle. */
function opened(box, widest) {
  const widthOf = line => sum(line.map(member => member.width + MEMBER_GAP)) + MEMBER_GAP;
  const lines = [[]];
  for (const member of items[box.id].members.map(id => nodeBox(id, items[id].inGroup))) {
    if (lines.at(-1).length && widthOf([...lines.at(-1), member]) > widest) lines.push([]);
    lines.at(-1).push(member);
  }
  let { height } = box;
  for (const line of lines) {
    let x = MEMBER_GAP - widthOf(line) / 2;
    for (const member of line) {
      member.offset = { x: x + member.width / 2, y: height + member.height / 2 };
      x += member.width + MEMBER_GAP;
    }
    height += Math.max(...line.map(member => member.height)) + MEMBER_GAP;
  }
  return { ...box, members: lines.flat(), width: Math.max(box.width, ...lines.map(widthOf)), height };
}

/** The last arrangement, with what it was made for. It is kept, so that choosing or renaming moves no group away. */
let arrangement = null;

/** Returns a Map from each group's id to its `level` and `x`. */
function placesOfGroups(words, widest, width, wantedLevels) {
  const key = `${width} ${wantedLevels}`;
  if (arrangement?.key === key) return arrangement.places;
  const places = new Map(words.map(({ id, x }) => [id, { level: -1, x }]));
  const spots = [...groupIds].sort((a, b) => items[a].row - items[b].row).map(id => {
    places.set(id, { width: groupBox(id, widest).width, home: places.get(items[id].word)?.x });
    return places.get(id);
  });
  places.set(OUTPUT, {});
  const weightOf = edge => (edge.onRoute ? 2.5 : edge.onlyIfChosen ? 0.05 : 0.4 + edge.size);
  const edges = data.groupEdges
    .map(edge => ({ from: places.get(edge.source), to: places.get(edge.target), weight: weightOf(edge) }))
    .filter(edge => edge.from);
  arrange({ spots, edges, output: places.get(OUTPUT), width, wantedLevels });
  arrangement = { key, places };
  return places;
}

/** Returns the rows of groups from the top down. The open one takes what room its neighbours leave. */
function groupRows(words, width, height) {
  const widest = Math.min(WIDEST_GROUP, width / 2 - GROUP_GAP);
  const wantedLevels = clamp(Math.floor(height / LEVEL_HEIGHT) - 1, 3, Math.max(3, groupIds.length));
  const places = placesOfGroups(words, widest, width, wantedLevels);
  const open = groupOf(view.chosen) ?? view.chosen;
  const levels = [...grouped(groupIds, id => places.get(id).level)].sort(([a], [b]) => b - a);
  return levels.map(([, ids]) => {
    const row = ids.filter(id => id !== open).map(id => groupBox(id, widest));
    if (ids.includes(open)) {
      const room = Math.min(WIDEST_OPEN_GROUP, width - rowWidth(row) - GROUP_GAP);
      row.push(opened(groupBox(open, room, items[open].label), room));
    }
    for (const box of row) box.x = places.get(box.id).x;
    separate(row, width);
    return row;
  });
}

/** Returns the drawing's `width`, its `height` and its `elements`. It keeps within `pageHeight` if it can. */
function groupDrawing(pageWidth, pageHeight) {
  const { boxes: words, width } = wordRow(pageWidth);
  const rows = groupRows(words, width, pageHeight - (data.grid ? THUMBNAIL_SIDE : 0));
  const output = { ...groupBox(OUTPUT, width - GROUP_GAP), x: width / 2 };
  const stack = [[output], ...rows, words].filter(row => row.length);
  const bands = stackBands(stack, gapToFill(stack, pageHeight, GROUP_BAND_GAPS));
  const members = rows.flat().flatMap(box => (box.members ?? []).map(member =>
    ({ ...member, x: box.x + member.offset.x, y: topOf(box) + member.offset.y })));

  const focus = groupOf(view.chosen) ?? view.chosen;
  const isLit = edge => (focus === null ? edge.onRoute : edge.source === focus || edge.target === focus);
  // Groups can read each other. An edge that leads back down is left for when one of them is chosen.
  const bandOf = id => stack.flat().find(box => box.id === id)?.band;
  const leadsUp = edge => bandOf(edge.target) < bandOf(edge.source);
  const shown = data.groupEdges.filter(edge => isLit(edge) || (!edge.onlyIfChosen && leadsUp(edge)));
  const lit = new Set(shown.filter(isLit));
  const edges = drawEdges(shown, lit, { bands, width }, focus === null ? (lit.size ? 0.45 : 0.8) : 0.2);
  const boxes = [...stack.flat(), ...members].map(drawBox);
  return { width, height: bands.at(-1).bottom + DRAWING_MARGIN, elements: [edges, boxes] };
}
