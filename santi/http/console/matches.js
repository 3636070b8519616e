// Locates a search query's terms in text, by the rules of the server's `plain` search.

const MAX_HIGHLIGHTS = 1000;
const WORD = /[\p{L}\p{N}]+/gu;
const WORD_CHARACTER = "[\\p{Script=Latin}\\p{N}]"; // Some other scripts match at any character.

/** The length is unchanged, so that offsets stay valid. */
const removeAccents = (text) =>
  text.replace(/(?![\0-\x7f])\p{Script=Latin}/gu, (letter) => letter.normalize("NFD")[0]);

/** Return the `[start, end]` offsets of each match. */
export function findMatches(text, query) {
  const patterns = (removeAccents(query).match(/"[^"]*"|[^\s"]+/g) ?? [])
    .map((term) => term.match(WORD)?.join("[^\\p{L}\\p{N}]*"))
    .filter(Boolean);
  if (!patterns.length) return [];
  const wordStart = `(?:(?<!${WORD_CHARACTER})|(?!${WORD_CHARACTER}))`;
  const pattern = new RegExp(`${wordStart}(?:${patterns.join("|")})`, "giu");
  return [...removeAccents(text).matchAll(pattern)]
    .map((match) => [match.index, match.index + match[0].length]);
}

/** Highlight and unfold the matches in `element`, and return the first one's `Range`, if any. */
export function revealMatches(element, query) {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  const nodes = [];
  while (walker.nextNode()) {
    const isLabel = walker.currentNode.parentElement.closest(".meta, .state, summary, button");
    if (!isLabel) nodes.push(walker.currentNode);
  }
  let [nodeIndex, nodeOffset] = [0, 0];
  function locateOffset(offset) { // Offsets must not decrease between calls.
    while (offset > nodeOffset + nodes[nodeIndex].length) nodeOffset += nodes[nodeIndex++].length + 1;
    return [nodes[nodeIndex], offset - nodeOffset];
  }
  const text = nodes.map((node) => node.data).join("\n");
  const ranges = findMatches(text, query).slice(0, MAX_HIGHLIGHTS).map(([start, end]) => {
    const range = new Range();
    range.setStart(...locateOffset(start));
    range.setEnd(...locateOffset(end));
    range.startContainer.parentElement.closest("details")?.setAttribute("open", "");
    return range;
  });
  // A highlight adds no element, so it does not disturb the nodes that Preact manages.
  // Firefox has highlights only from version 140.
  CSS.highlights?.set("match", new Highlight(...ranges));
  return ranges[0];
}
