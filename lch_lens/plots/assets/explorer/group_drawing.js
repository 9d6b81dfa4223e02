// The drawing that a graph's page opens on: the prompt's words at the bottom, the output at the top, and between them
// the groups, each above those that it reads. The chosen group is open, and shows its nodes.

const GROUP_GAP = 26; // Between neighbours and at the sides, which leaves lanes for edges.
const NARROWEST_GROUP = 135;
const COMFORTABLE_GROUP = 240;
const WIDEST_GROUP = 520;
const WORD_GAP = 4;
const MEMBER_GAP = 5;
const GROUP_BAND_GAPS = { least: 22, most: 60 };

const sourcesOf = id => data.groupEdges.filter(edge => edge.target === id).map(edge => edge.source);
const targetsOf = id => data.groupEdges.filter(edge => edge.source === id).map(edge => edge.target);

// ---- The words

/** Returns the box of a word, or of an image's region, which has room for a thumbnail of its `patches`. */
function wordBox({ text, node, patches }) {
  const lines = linesOf(text.trim() ? text.trimStart() : JSON.stringify(text), STYLES.word, WIDEST_NODE + 40);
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

/** Returns the row of words. Where not all fit, it has those with edges, those that matter most, and neighbours. */
function wordRow(pageWidth) {
  const widthOf = boxes => sum(boxes.map(box => box.width + WORD_GAP));
  const indices = [...data.words.keys()];
  const isNeeded = ({ node }) => node !== null && (node === view.chosen || targetsOf(node).length > 0);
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

/** Returns the groups' ids level by level from the bottom, at most `capacity` on one. Edges go up, unless in a loop. */
function groupLevels(capacity) {
  const levels = [];
  const levelOf = id => levels.findIndex(level => level.includes(id));
  const hasRoom = level => (levels[level]?.length ?? 0) < capacity;
  const waiting = [...groupIds].sort((a, b) => items[a].row - items[b].row);
  const unfed = waiting.filter(id => !sourcesOf(id).length && !targetsOf(id).some(isGroup));
  const fed = waiting.filter(id => !unfed.includes(id));
  while (fed.length) {
    const id = fed.find(group => !sourcesOf(group).some(source => fed.includes(source))) ?? fed[0];
    fed.splice(fed.indexOf(id), 1);
    const neighbours = [...sourcesOf(id), ...targetsOf(id)];
    let level = Math.max(-1, ...neighbours.map(levelOf)) + 1;
    while (!hasRoom(level)) level += 1;
    (levels[level] ??= []).push(id);
  }
  // A group that no edge joins to the rest goes wherever there is room, near the output.
  for (const id of unfed.reverse()) {
    const level = levels.findLastIndex((_, index) => hasRoom(index));
    if (level < 0) levels.push([id]);
    else levels[level].push(id);
  }
  return levels;
}

/** Returns a group's box, or the output's. Its figure shares a line with its name if both fit. */
function groupBox(id, widest) {
  const item = items[id];
  const title = linesOf(notes[id]?.label || item.short, STYLES.title, widest);
  const figure = linesOf(item.figure, STYLES.detail, widest);
  const label = linesOf(item.label, STYLES.detail, widest);
  const oneLine = [...title, ...figure].flat();
  const fits = lineWidth(oneLine) <= widest - 2 * BOX_PADDING.x;
  const box = boxAround(id, fits ? [oneLine, ...label] : [...title, ...label, ...figure]);
  return isGroup(id) && (id === view.chosen || id === groupOf(view.chosen)) ? opened(box, widest) : box;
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

/** Moves a row's boxes apart, and into the drawing, while keeping each near its `x`. */
function separate(row, width) {
  row.sort((a, b) => a.x - b.x);
  const pushed = (boxes, xOf) => {
    let edge = 0;
    let needed = sum(boxes.map(box => box.width + GROUP_GAP));
    return boxes.map(box => {
      const room = box.width + GROUP_GAP;
      const left = clamp(xOf(box) - room / 2, edge, width - needed);
      edge = left + room;
      needed -= room;
      return left + room / 2;
    });
  };
  // Pushing from one side alone would crowd the other, so each box goes halfway between the two results.
  const fromLeft = pushed(row, box => box.x);
  const fromRight = pushed([...row].reverse(), box => width - box.x).reverse();
  row.forEach((box, index) => {
    box.x = (fromLeft[index] + width - fromRight[index]) / 2;
  });
}

/** Puts each box over the word that its nodes are at, and then draws it toward the boxes that it has edges with. */
function placeAcross(rows, words, width) {
  const boxes = new Map([...rows.flat(), ...words].map(box => [box.id, box]));
  const homeOf = box => boxes.get(items[box.id].word)?.x;
  for (const box of rows.flat()) box.x = homeOf(box) ?? width / 2;
  for (let round = 0; round < 6; round += 1) {
    for (const row of rows) {
      for (const box of row) {
        const neighbours = [...sourcesOf(box.id), ...targetsOf(box.id)].map(id => boxes.get(id)?.x);
        box.x = mean([...neighbours, homeOf(box) ?? box.x].filter(x => x !== undefined));
      }
      separate(row, width);
    }
  }
}

/** Returns the rows of boxes above the words, from the bottom, with at most `capacity` in each. */
function groupRows(capacity, width) {
  return [...groupLevels(capacity), [OUTPUT]].map(ids => {
    const widest = Math.min(WIDEST_GROUP, width / ids.length - GROUP_GAP);
    return ids.map(id => groupBox(id, widest));
  });
}

/** Returns the drawing's `width`, its `height` and its `elements`. It keeps within `pageHeight` if it can. */
function groupDrawing(pageWidth, pageHeight) {
  const { boxes: words, width } = wordRow(pageWidth);
  const capacityFor = boxWidth => Math.max(1, Math.floor(width / (boxWidth + GROUP_GAP)));
  const capacity = Math.max(capacityFor(COMFORTABLE_GROUP), Math.min(2, capacityFor(NARROWEST_GROUP)));
  const rows = groupRows(capacity, width);
  placeAcross(rows, words, width);

  const stack = [words, ...rows].filter(row => row.length).reverse();
  const bands = stackBands(stack, gapToFill(stack, pageHeight, GROUP_BAND_GAPS));
  const members = rows.flat().flatMap(box => (box.members ?? []).map(member =>
    ({ ...member, x: box.x + member.offset.x, y: topOf(box) + member.offset.y })));

  const focus = groupOf(view.chosen) ?? view.chosen;
  const lit = new Set(data.groupEdges.filter(edge => edge.source === focus || edge.target === focus));
  const edges = drawEdges(data.groupEdges, lit, { bands, width }, 0.8);
  const boxes = [...stack.flat(), ...members].map(drawBox);
  return { width, height: bands.at(-1).bottom + DRAWING_MARGIN, elements: [edges, boxes] };
}
