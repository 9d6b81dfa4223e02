// Values shaded onto a text or a picture, with the scale that says what a shade means.

const DEEPEST_ON_TEXT = 0.7;
const DEEPEST_ON_PICTURE = 0.85;
const WORDS_BESIDE_FOLD = 5;
const FEWEST_FOLDED_WORDS = 10;

/** Returns the largest absolute value, to divide by. It is 1 if all are zero or null. */
const scaleOf = values => values.reduce((largest, value) => Math.max(largest, Math.abs(value ?? 0)), 0) || 1;
const colourOfSign = value => (value > 0 ? HELPS : HINDERS);
const placeOfPatch = patch => ({ x: patch % data.grid[1], y: Math.floor(patch / data.grid[1]) });
const valueInWords = value => (value ? String(value) : "about 0");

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
function shadedExamples(rows, colour) {
  const scale = scaleOf(rows.flatMap(row => drawnValues(row.values)));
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

// ---- The prompt of a graph, shaded by what swapping each of its parts did

/** Returns the attributes by which a part of the prompt opens its node. */
const opensNode = node => ({ "data-word": node, onclick: () => chooseInDrawing(node) });

const isSwapped = ({ node }) => items[node]?.figure !== undefined;
const textOf = words => withLineBreaksShown(words.map(word => word.text).join(""));

function shadedWord(word) {
  const item = items[word.node];
  const attributes = { ...opensNode(word.node), title: item.facts[0], style: `background: ${shadeOf(item)}` };
  return make("span", attributes, textOf([word]));
}

/** Returns a run of words that weren't swapped. The middle of a long one is folded away, until it is asked for. */
function unswappedWords(words) {
  const span = make("span", { class: "unswapped", title: "Not swapped", tabindex: -1 }, textOf(words));
  const nFolded = words.length - 2 * WORDS_BESIDE_FOLD;
  if (nFolded < FEWEST_FOLDED_WORDS) return span;
  const onclick = () => {
    span.textContent = textOf(words);
    span.focus();
  };
  const unfold = make("button", { class: "link", onclick }, `[${nFolded} tokens]`);
  span.replaceChildren(textOf(words.slice(0, WORDS_BESIDE_FOLD)), " ", unfold, textOf(words.slice(-WORDS_BESIDE_FOLD)));
  return span;
}

function shadedWords() {
  if (!data.words.some(isSwapped)) return [textOf(data.words)];
  const runs = [];
  for (const word of data.words) {
    const continuesRun = runs.length && !isSwapped(word) && !isSwapped(runs.at(-1)[0]);
    if (continuesRun) runs.at(-1).push(word);
    else runs.push([word]);
  }
  return runs.map(run => (isSwapped(run[0]) ? shadedWord(run[0]) : unswappedWords(run)));
}

/** Returns an SVG path that covers some patches. */
const areaOf = patches => patches.map(placeOfPatch).map(({ x, y }) => `M${x} ${y}h1v1h-1z`).join("");

/** Returns an SVG path along those sides of a region's patches that face no other patch of it. */
function outlineOf(patches) {
  const places = patches.map(placeOfPatch);
  const isOutside = (x, y) => !places.some(place => place.x === x && place.y === y);
  return places.flatMap(({ x, y }) => [
    isOutside(x, y - 1) ? `M${x} ${y}h1` : "",
    isOutside(x, y + 1) ? `M${x} ${y + 1}h1` : "",
    isOutside(x - 1, y) ? `M${x} ${y}v1` : "",
    isOutside(x + 1, y) ? `M${x + 1} ${y}v1` : "",
  ]).join("");
}

/** Returns where a region's figure goes: at the patch with the most of the region around it, above all sideways. */
function middleOf(patches) {
  const places = patches.map(placeOfPatch);
  const nearness = (a, b) => Math.exp(-(((a.x - b.x) / 2) ** 2) - (a.y - b.y) ** 2);
  const { x, y } = cheapest(places, place => -sum(places.map(other => nearness(place, other))));
  return { x: clamp(x + 0.5, data.grid[1] / 9, (8 * data.grid[1]) / 9), y: y + 0.5 };
}

/** Returns the photo twice: as it is, with its regions outlined, and with each region shaded and given its figure. */
function shadedRegions() {
  const { picture } = data.examples[data.shown];
  const fontSize = data.grid[1] / 13;
  const outlines = colour => data.words.map(({ patches }) =>
    make("path", { d: outlineOf(patches), fill: "none", stroke: colour, "stroke-width": fontSize / 12 }));
  const regions = data.words.map(({ node, patches }) => {
    const item = items[node];
    const fill = isShaded(item) ? tint(TONES[item.tone], 0.1 + 0.65 * item.size) : "transparent";
    const tooltip = make("title", {}, `${item.name}\n${item.facts[0]}`);
    return make("path", { ...opensNode(node), d: areaOf(patches), fill }, tooltip);
  });
  const halo = { stroke: "white", "stroke-width": fontSize / 4, "paint-order": "stroke" };
  const figures = data.words.map(({ node, patches }) => make("text",
    { ...middleOf(patches), ...halo, "text-anchor": "middle", "dominant-baseline": "central", "font-size": fontSize },
    items[node].figure ?? ""));
  return [pictureUnder(picture, outlines("white"), null), pictureUnder(picture, [regions, outlines(SLATE), figures])];
}

/** Returns a small square picture with all but one region veiled, for that region's box. */
function regionThumbnail(patches, place) {
  const others = [...Array(data.grid[0] * data.grid[1]).keys()].filter(patch => !patches.includes(patch));
  const veil = make("path", { d: areaOf(others), fill: "white", opacity: 0.85 });
  const thumbnail = pictureUnder(data.examples[data.shown].picture, veil, null);
  for (const [name, value] of Object.entries(place)) thumbnail.setAttribute(name, value);
  return thumbnail;
}

/** Draws the prompt. A long one scrolls, and starts at the word that matters most. */
function drawPrompt(element) {
  if (data.grid) {
    const { picture } = data.examples[data.shown];
    element.append(...(data.words.length ? shadedRegions() : [make("img", { src: picture, alt: "the input" })]));
    return;
  }
  element.append(...shadedWords());
  const heaviest = cheapest([...element.querySelectorAll("[data-word]")], span => -items[span.dataset.word].size);
  if (heaviest) element.scrollTop = heaviest.offsetTop - (element.clientHeight - heaviest.offsetHeight) / 2;
}
