// Edges that go around boxes. The boxes lie in bands, and between the bands there is nothing. So an edge is straight
// where it can be, and where it would meet a box, it crosses that box's band upright, through a free lane.

const CLEARANCE = 5; // Between a lane and a box.
const LANE_WIDTH = 4;
const CORNER_RADIUS = 9;
const ARROW_LENGTH = 7;
const DASHES = { query: [6, 2], key: [1.5, 2] };

const xAtHeight = (from, to, y) => from.x + ((to.x - from.x) * (y - from.y)) / (to.y - from.y);
const overlaps = (box, left, right) => leftOf(box) - CLEARANCE < right && left < rightOf(box) + CLEARANCE;

function meetsBox(band, from, to) {
  const ends = [xAtHeight(from, to, band.top), xAtHeight(from, to, band.bottom)];
  return band.boxes.some(box => overlaps(box, Math.min(...ends), Math.max(...ends)));
}

/** Returns the x near `wanted` at which an edge can cross a band. It goes a little further for a lane of its own. */
function takeLane(band, wanted, width) {
  band.lanes ??= [];
  const cost = x => Math.abs(x - wanted) + 25 * band.lanes.filter(lane => Math.abs(lane - x) < LANE_WIDTH).length;
  let best = null;
  for (let x = 2; x < width; x += 2) {
    const isFree = !band.boxes.some(box => overlaps(box, x, x));
    if (isFree && (best === null || cost(x) < cost(best))) best = x;
  }
  band.lanes.push(best ?? wanted);
  return best ?? wanted;
}

/** Returns the corners of a line from an upper point to a lower one, which avoids the boxes of the bands between. */
function detours(upper, lower, bands, width) {
  const blocking = bands.filter(band => meetsBox(band, upper, lower));
  if (!blocking.length) return [];
  const band = blocking[Math.floor(blocking.length / 2)];
  const x = takeLane(band, xAtHeight(upper, lower, (band.top + band.bottom) / 2), width);
  const entry = { x, y: band.top - 3 };
  const exit = { x, y: band.bottom + 3 };
  const index = bands.indexOf(band);
  const above = detours(upper, entry, bands.slice(0, index), width);
  const below = detours(exit, lower, bands.slice(index + 1), width);
  return [...above, entry, exit, ...below];
}

/** Spreads the ends of the routes along the side of each box, in the order of their other ends so that few cross. */
function spreadEnds(routes, side, otherSide) {
  for (const [box, meeting] of grouped(routes, route => route[side])) {
    meeting.sort((a, b) => a[otherSide].x - b[otherSide].x);
    const room = box.width - 14;
    const step = Math.min(16, room / meeting.length);
    const slack = (room - step * (meeting.length - 1)) / 2;
    const centre = clamp(mean(meeting.map(route => route[otherSide].x)), box.x - slack, box.x + slack);
    meeting.forEach((route, rank) => {
      route[`${side}X`] = centre + step * (rank - (meeting.length - 1) / 2);
    });
  }
}

/** Returns each edge's corners from its source to its target. Both must be among `boxes`, in different bands. */
function routeEdges(edges, boxes, bands, width) {
  const routes = edges.map(edge => {
    const [upper, lower] = [boxes.get(edge.source), boxes.get(edge.target)].sort((a, b) => a.band - b.band);
    return { edge, upper, lower };
  });
  spreadEnds(routes, "upper", "lower");
  spreadEnds(routes, "lower", "upper");
  // Short edges choose their lanes first, so that long ones pass outside them.
  const span = route => route.lower.band - route.upper.band;
  routes.sort((a, b) => span(a) - span(b));
  return new Map(routes.map(({ edge, upper, lower, upperX, lowerX }) => {
    const start = { x: upperX, y: bands[upper.band].bottom + ARROW_LENGTH };
    const end = { x: lowerX, y: bands[lower.band].top - 2 };
    const between = detours(start, end, bands.slice(upper.band + 1, lower.band), width);
    const corners = [{ x: upperX, y: bottomOf(upper) }, start, ...between, end, { x: lowerX, y: topOf(lower) }];
    return [edge, upper.id === edge.source ? corners : corners.reverse()];
  }));
}

/** Returns an SVG path through some points, with its corners rounded. */
function roundedPath(points) {
  const near = (corner, neighbour) => {
    const share = Math.min(0.5, CORNER_RADIUS / Math.hypot(neighbour.x - corner.x, neighbour.y - corner.y));
    return `${corner.x + share * (neighbour.x - corner.x)} ${corner.y + share * (neighbour.y - corner.y)}`;
  };
  const bends = points.slice(1, -1).map((corner, index) =>
    `L${near(corner, points[index])}Q${corner.x} ${corner.y} ${near(corner, points[index + 2])}`);
  return `M${points[0].x} ${points[0].y}${bends.join("")}L${points.at(-1).x} ${points.at(-1).y}`;
}

function drawEdge(edge, corners, { isLit, opacity }) {
  const colour = edge.onRoute ? INK : TONES[edge.tone];
  const thickness = 1 + 3 * edge.size + (edge.onRoute ? 1.5 : 0);
  const tip = corners.at(-1);
  const back = Math.sign(corners.at(-2).y - tip.y) * ARROW_LENGTH;
  const halfWidth = 2.5 + thickness / 2;
  const line = make("path", {
    class: "line",
    d: roundedPath([...corners.slice(0, -1), { x: tip.x, y: tip.y + back / 2 }]),
    fill: "none",
    stroke: colour,
    "stroke-width": thickness,
    "stroke-dasharray": DASHES[edge.via]?.map(length => length * (1 + thickness / 4)).join(" ") ?? null,
  });
  const arrow = make("path", { d: `M${tip.x} ${tip.y}l${halfWidth} ${back}h${-2 * halfWidth}z`, fill: colour });
  const input = edge.via ? `, by its ${edge.via}` : "";
  const tooltip = make("title", {}, `From ${nameOf(edge.source)} to ${nameOf(edge.target)}${input}\n${edge.text}`);
  return make("g", { class: isLit ? "edge chosen" : "edge", opacity: isLit ? 1 : opacity }, tooltip, line, arrow);
}

/** Returns the edges that join boxes of a layout. Those that aren't `lit` have an `opacity`. The first lie on top. */
function drawEdges(edges, lit, { bands, width }, opacity) {
  const boxes = new Map(bands.flatMap(band => band.boxes).map(box => [box.id, box]));
  const joinsBands = ({ source, target }) =>
    boxes.has(source) && boxes.has(target) && boxes.get(source).band !== boxes.get(target).band;
  const shown = edges.filter(joinsBands);
  const routes = routeEdges(shown, boxes, bands, width);
  return shown.reverse().map(edge => drawEdge(edge, routes.get(edge), { isLit: lit.has(edge), opacity }));
}
