// A flame graph of a tree from `treeOf`, with its root at the top. A box is as wide as its weight.

import { element } from "./dom.js";
import { FORMATS, formatBytes, formatShare } from "./format.js";

// Boxes narrower than this share of the graph would be under two pixels, and are left as a gap.
const LEAST_SHARE = 0.002;

// A box has the colour of the category that it holds most of.
function mainColour({ groups }) {
  const sizeOf = (members) => d3.sum(members, ({ size }) => size);
  const sizes = d3.rollup(groups, sizeOf, ({ colour }) => colour);
  return d3.greatest(sizes.keys(), (colour) => sizes.get(colour)) ?? "var(--muted)";
}

// A style says how a node is coloured and worded: by its size in one run, or by its change between two.
export const BY_SIZE = {
  colourOf: mainColour,
  figureOf: ({ size }) => formatBytes(size),
  remarkOf: ({ size, children }, root) => {
    const share = `${formatShare(size / (root.size || 1))} of ${formatBytes(root.size)}`;
    // Only categories have a colour. Those right under a frame are what that line allocated itself, as in the table.
    const own = d3.sum(children, (child) => (child.colour ? child.size : 0));
    return own && own < size ? `${share}; ${formatBytes(own)} by itself, and the rest by what it calls` : share;
  },
};
export const BY_CHANGE = {
  colourOf: ({ size }) => ["var(--better)", "var(--muted)", "var(--worse)"][Math.sign(size) + 1],
  figureOf: ({ size }) => FORMATS.bytes_change(size),
  remarkOf: ({ groups, size }) => {
    const after = d3.sum(groups, (group) => (group.isAfter ? group.size : 0));
    return `from ${formatBytes(after - size)} in A to ${formatBytes(after)} in B`;
  },
};

export class Flame {
  #boxes = element("div", { className: "boxes" });
  #caption = element("p", { className: "hint" });
  #style;
  #keys;
  #root = null;
  #drawn = [];

  // The address has the names down to the box that fills the width, as its "drill".
  constructor(parent, style, keys) {
    [this.#style, this.#keys] = [style, keys];
    this.#boxes.onkeydown = (event) => this.#press(event);
    parent.append(element("div", { className: "scroll" }, this.#boxes), this.#caption);
  }

  // Draws the tree, and returns the node that fills the width.
  show(name, groups, children) {
    const [size, weight] = ["size", "weight"].map((figure) => d3.sum(children, (child) => child[figure]));
    this.#root = { name, groups, size, weight, children };
    const hadFocus = this.#boxes.contains(document.activeElement);
    const above = [this.#root];
    for (const name of this.#keys.list("drill")) {
      const child = above.at(-1).children.find((node) => node.name === name);
      if (!child?.weight) break;
      above.push(child);
    }
    this.#drawn = [];
    const zoomed = above.reduce((parent, node) => this.#add(node, parent, 0, 1), null);
    this.#addChildren(zoomed);
    this.#boxes.style.setProperty("--rows", 1 + Math.max(...this.#drawn.map(({ path }) => path.length)));
    this.#boxes.replaceChildren(...this.#drawn.map(({ button }) => button));
    this.#caption.textContent =
      "A box includes those under it. Click one to see only that, and the top one to see all again.";
    zoomed.button.tabIndex = 0;
    if (hadFocus) zoomed.button.focus({ preventScroll: true });
    return zoomed.node;
  }

  #addChildren(parent) {
    let left = parent.left;
    for (const node of parent.node.children) {
      const width = (parent.width * node.weight) / (parent.node.weight || 1);
      if (width >= LEAST_SHARE) this.#addChildren(this.#add(node, parent, left, width));
      left += width;
    }
  }

  #add(node, parent, left, width) {
    const path = parent ? [...parent.path, node.name] : [];
    const figure = this.#style.figureOf(node);
    const title = `${node.name}: ${figure}, ${this.#style.remarkOf(node, this.#root)}`;
    const describe = () => {
      this.#caption.textContent = title;
    };
    const onclick = () => this.#keys.change({ drill: path });
    const button = element(
      "button",
      { className: node.own ? "own" : "", title, tabIndex: -1, onclick, onfocus: describe, onpointerenter: describe },
      element("span", {}, `${node.name}  ${figure}`),
    );
    const tint = this.#style.colourOf(node);
    button.style = `left:${100 * left}%;width:${100 * width}%;--row:${path.length};--tint:${tint}`;
    const box = { node, parent, path, left, width, button };
    this.#drawn.push(box);
    return box;
  }

  // The graph is one stop for Tab, and the arrows move within it.
  #press(event) {
    const box = this.#drawn.find(({ button }) => button === event.target);
    const level = this.#drawn.filter(({ path }) => path.length === box.path.length);
    const neighbours = {
      ArrowUp: box.parent,
      ArrowDown: this.#drawn.find(({ parent }) => parent === box),
      ArrowLeft: level[level.indexOf(box) - 1],
      ArrowRight: level[level.indexOf(box) + 1],
    };
    if (!(event.key in neighbours) || event.altKey || event.metaKey) return;
    event.preventDefault();
    const next = neighbours[event.key] ?? box;
    box.button.tabIndex = -1;
    next.button.tabIndex = 0;
    next.button.focus();
  }
}
