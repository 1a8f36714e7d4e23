// Text from a capture reaches the page only as text nodes, through element(), `textContent` or D3's text().

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Adds an SVG element to a D3 selection, and returns its own selection.
export function shape(parent, tag, attributes) {
  const made = parent.append(tag);
  for (const [name, value] of Object.entries(attributes)) made.attr(name, value);
  return made;
}

export function swatch(colour) {
  return element("span", { className: "swatch", style: `background:${colour}` });
}

// Sets what stands between backticks in one of the page's own sentences as code.
export function withCode(sentence) {
  return sentence.split("`").map((part, index) => (index % 2 ? element("code", {}, part) : part));
}

export function hint(...words) {
  return element("span", { className: "hint" }, ...words);
}
