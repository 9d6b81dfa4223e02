// Values shaded onto a text or a picture, with the scale that says what a shade means.

const DEEPEST_ON_TEXT = 0.7;
const DEEPEST_ON_PICTURE = 0.85;

/** Returns the largest absolute value, to divide by. It is 1 if all are zero or null. */
const scaleOf = values => values.reduce((largest, value) => Math.max(largest, Math.abs(value ?? 0)), 0) || 1;
const colourOfSign = value => (value > 0 ? HELPS : HINDERS);
const placeOfPatch = patch => ({ x: patch % data.grid[1], y: Math.floor(patch / data.grid[1]) });
const valueInWords = value => (value === null ? "not measured" : String(value || "about 0"));

/** Returns the values that are drawn. A picture's class token isn't, and would leave all its patches pale. */
const drawnValues = values => (data.grid ? values.slice(-data.grid[0] * data.grid[1]) : values);

/** Returns a bar of the shades, between the values at its ends. Without a `colour`, it runs through both signs. */
function drawScale(scale, colour, deepest) {
  const stops = colour ? ["white", tint(colour, deepest)] : [tint(HINDERS, deepest), "white", tint(HELPS, deepest)];
  const bar = make("span", { class: "bar", style: `background: linear-gradient(to right, ${stops})` });
  const [low, high] = colour ? ["0", String(scale)] : [`hinders by ${scale}`, `helps by ${scale}`];
  return make("small", { class: "scale" }, low, bar, high);
}

/** Returns examples with their values shaded onto them, on one scale: in one `colour`, or else by their signs. */
function shadedExamples(rows, colour, scale = scaleOf(rows.flatMap(row => drawnValues(row.values)))) {
  const deepest = data.grid ? DEEPEST_ON_PICTURE : DEEPEST_ON_TEXT;
  const fill = value => tint(colour ?? colourOfSign(value), (deepest * Math.abs(value ?? 0)) / scale);
  const shade = data.grid ? shadedPatches : shadedText;
  return [rows.map(row => shade(row, data.examples[row.example], fill)), drawScale(scale, colour, deepest)];
}

function shadedText({ values, marked, caption }, { tokens }, fill) {
  const spans = tokens.map((token, index) => make("span", {
    title: valueInWords(values[index]),
    class: index === marked ? "attends" : null,
    style: `background: ${fill(values[index])}`,
  }, withLineBreaksShown(token)));
  return make("p", {}, caption ? make("small", {}, `${caption} `) : null, spans);
}

/** Returns a picture with shapes over it, whose unit of length is a patch. Grey leaves all colour to them. */
function pictureUnder(picture, shapes, look = "greyed") {
  const [down, across] = data.grid;
  const image = { href: picture, width: across, height: down, preserveAspectRatio: "none", class: look };
  return make("svg", { viewBox: `0 0 ${across} ${down}` }, make("image", image), shapes);
}

/** The patches are an image's last positions. Those before them, such as the class token, go in the caption. */
function shadedPatches({ values, marked, caption }, { tokens, picture }, fill) {
  const [down, across] = data.grid;
  const firstPatch = values.length - down * across;
  const patches = values.slice(firstPatch).map((value, patch) => make("rect", {
    ...placeOfPatch(patch),
    width: 1,
    height: 1,
    fill: fill(value),
    stroke: firstPatch + patch === marked ? INK : null,
    "stroke-width": 0.15,
  }, make("title", {}, `${tokens[firstPatch + patch]}: ${valueInWords(value)}`)));
  const others = values.slice(0, firstPatch)
    .map((value, index) => ` At the ${tokens[index]} token: ${valueInWords(value)}.`);
  return make("span", { class: "picture" }, pictureUnder(picture, patches), make("small", {}, caption ?? "", others));
}
