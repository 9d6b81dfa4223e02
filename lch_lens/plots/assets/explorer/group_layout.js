// Where the groups' boxes go. Each gets a level and an x, so that edges run upward, are short, and seldom cross each
// other or a box. The search is simulated annealing from a fixed seed, so a page always looks the same.

const GROUP_GAP = 22; // Between neighbours and at the sides, which leaves lanes for edges.
const SEARCH = { steps: 9000, restarts: 3, firstTemperature: 3, lastTemperature: 0.03 };
/** What each flaw of a layout costs. Those of an edge are scaled by its weight. */
const COSTS = {
  downwardEdge: 12,
  edgeAcross: 0.006, // For each pixel.
  edgeUp: 0.25, // For each level.
  crossing: 1.6,
  edgeThroughBox: 2.5,
  overlap: 0.15, // For each pixel.
  awayFromWord: 0.002, // For each pixel.
  outOfLayerOrder: 1,
  extraLevel: 4,
};

/** Returns a function that gives the same numbers from 0 to 1 each time (Park and Miller's generator). */
function seededRandom() {
  let state = 1;
  return () => {
    state = (state * 48271) % 2147483647;
    return state / 2147483647;
  };
}

const xAtLevel = ({ from, to }, level) => from.x + ((to.x - from.x) * (level - from.level)) / (to.level - from.level);
const lowEnd = ({ from, to }) => Math.min(from.level, to.level);
const highEnd = ({ from, to }) => Math.max(from.level, to.level);

/** Returns whether two edges would cross, if both were straight. */
function cross(one, other) {
  const low = Math.max(lowEnd(one), lowEnd(other));
  const high = Math.min(highEnd(one), highEnd(other));
  const apart = level => xAtLevel(one, level) - xAtLevel(other, level);
  return low < high && apart(low) * apart(high) < -1;
}

function costOfEdges(edges, spots) {
  let cost = 0;
  edges.forEach((edge, rank) => {
    const { from, to, weight } = edge;
    const rise = to.level - from.level;
    cost += weight * (COSTS.edgeAcross * Math.abs(to.x - from.x) + COSTS.edgeUp * Math.abs(rise));
    if (rise < 0) cost += weight * COSTS.downwardEdge;
    for (const { level, x, width } of spots) {
      const isOnTheWay = level > lowEnd(edge) && level < highEnd(edge);
      if (isOnTheWay && Math.abs(xAtLevel(edge, level) - x) < width / 2) cost += weight * COSTS.edgeThroughBox;
    }
    for (let earlier = 0; earlier < rank; earlier += 1) {
      if (cross(edge, edges[earlier])) cost += COSTS.crossing * Math.sqrt(weight * edges[earlier].weight);
    }
  });
  return cost;
}

function costOfSpots(spots, nLevels) {
  let cost = 0;
  spots.forEach((spot, rank) => {
    cost += COSTS.awayFromWord * Math.abs(spot.x - (spot.home ?? spot.x));
    cost += COSTS.outOfLayerOrder * Math.abs(spot.level / nLevels - rank / spots.length);
    for (let earlier = 0; earlier < rank; earlier += 1) {
      const other = spots[earlier];
      const overlap = (spot.width + other.width) / 2 + GROUP_GAP - Math.abs(spot.x - other.x);
      if (other.level === spot.level && overlap > 0) cost += COSTS.overlap * overlap;
    }
  });
  return cost;
}

const rowWidth = boxes => sum(boxes.map(box => box.width + GROUP_GAP));
const sharesLevel = ({ from, to }) => from.level === to.level;

/** Fills levels from the bottom in the spots' order, so that no edge stays within one. Returns how many it took. */
function fillLevels(spots, edges, width) {
  let row = [];
  let level = 0;
  for (const spot of spots) {
    const isJoined = edges.some(({ from, to }) =>
      [from, to].includes(spot) && (row.includes(from) || row.includes(to)));
    if (row.length && (isJoined || rowWidth([...row, spot]) > width)) {
      row = [];
      level += 1;
    }
    spot.level = level;
    spot.x = rowWidth(row) + (spot.width + GROUP_GAP) / 2;
    row.push(spot);
  }
  return level + 1;
}

/** Moves one spot a little or anywhere, or swaps two, and returns a function that undoes this. */
function tryMove(spots, nLevels, width, random) {
  const pick = () => spots[Math.floor(random() * spots.length)];
  const moved = [pick(), pick()];
  const before = moved.map(({ level, x }) => ({ level, x }));
  const [spot, other] = moved;
  const kind = random();
  if (kind < 0.45) {
    spot.x += 80 * (random() - 0.5);
  } else if (kind < 0.8) {
    Object.assign(spot, { level: Math.floor(random() * nLevels), x: random() * width });
  } else {
    Object.assign(spot, before[1]);
    Object.assign(other, before[0]);
  }
  for (const box of moved) box.x = clamp(box.x, (box.width + GROUP_GAP) / 2, width - (box.width + GROUP_GAP) / 2);
  return () => moved.forEach((box, index) => Object.assign(box, before[index]));
}

/**
 * Sets the `level` and `x` of each spot, which has a `width` and may have a `home` that it is drawn toward.
 *
 * `spots` are in the order of the model's layers. An edge has a `weight`, and goes `from` and `to` spots, words on
 * level -1, or the `output`, which is put above all. The layout keeps to `wantedLevels` where the edges allow that.
 */
function arrange({ spots, edges, output, width, wantedLevels }) {
  const nLevels = Math.max(wantedLevels, fillLevels(spots, edges, width));
  Object.assign(output, { level: nLevels, x: width / 2 });
  const levelsOverWanted = () => sum(spots.map(spot => Math.max(0, nLevels - wantedLevels - spot.level)));
  const isOverfull = level => rowWidth(spots.filter(spot => spot.level === level)) > width;
  const totalCost = () => {
    if (edges.some(sharesLevel) || spots.some(spot => isOverfull(spot.level))) return Infinity;
    return costOfEdges(edges, spots) + costOfSpots(spots, nLevels) + COSTS.extraLevel * levelsOverWanted();
  };
  const random = seededRandom();
  const snapshot = () => spots.map(({ level, x }) => ({ level, x }));
  let cost = totalCost();
  let best = { cost, places: snapshot() };
  const cooling = SEARCH.lastTemperature / SEARCH.firstTemperature;
  for (let step = 0; step < SEARCH.steps * SEARCH.restarts; step += 1) {
    const temperature = SEARCH.firstTemperature * cooling ** ((step / SEARCH.steps) % 1);
    const undo = tryMove(spots, nLevels, width, random);
    const newCost = totalCost();
    if (random() < Math.exp((cost - newCost) / temperature)) cost = newCost;
    else undo();
    if (cost < best.cost) best = { cost, places: snapshot() };
  }
  spots.forEach((spot, index) => Object.assign(spot, best.places[index]));
}

/** Moves a row's boxes apart, and into the drawing, while keeping each near its `x`. */
function separate(row, width) {
  row.sort((a, b) => a.x - b.x);
  const pushed = (boxes, xOf) => {
    let edge = 0;
    let needed = rowWidth(boxes);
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
