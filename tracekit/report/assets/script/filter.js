// Which rows of a table match what the reader typed. A row matches only by text that the table then shows.

// A word such as "model.py:7" is looked for in the rows' stacks too, and the frames that have it are shown.
const FILE_OR_LINE = /\w\.\w+:\d+$|\w\.py$/;

// A number must match whole, so that "Layer_1" does not find Layer_10, nor "64" a size of 1.64 GiB.
function patternOf(word) {
  const literal = word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  const before = /^\d/.test(word) ? "(?<!\\d[.,]?)" : "";
  const after = /\d$/.test(word) && !/\d\.\d+$/.test(word) ? "(?![.,]?\\d)" : "";
  return new RegExp(before + literal + after, "i");
}

// A row matches by its own text and the names of the rows above it. A match keeps all the rows under it.
function matchingRows(rows, words, textOf) {
  const patterns = words.map(patternOf);
  const places = words.filter((word) => FILE_OR_LINE.test(word)).map(patternOf);
  const isAllIn = (text) => patterns.every((pattern) => pattern.test(text));
  const search = (siblings, above) =>
    siblings.flatMap((row) => {
      const text = `${above}\n${textOf(row)}`;
      if (isAllIn(text)) return [{ ...row, matches: true }];
      const matchingFrames = (row.frames ?? []).filter((frame) => places.some((place) => place.test(frame.text)));
      if (isAllIn([text, ...matchingFrames.map((frame) => frame.text)].join("\n"))) {
        return [{ ...row, matches: true, matchingFrames }];
      }
      const children = search(row.children ?? [], `${above}\n${row.cells[0]}`);
      return children.length ? [{ ...row, children, leadsToMatch: true }] : [];
    });
  return search(rows, "");
}

// Keeps the rows that hold the words as typed, such as "layer 2", or if none does, those that hold every word.
export function filteredRows(rows, typed, textOf) {
  const words = typed.split(/\s+/).filter(Boolean);
  if (!words.length) return rows;
  const byPhrase = matchingRows(rows, [words.join(" ")], textOf);
  return byPhrase.length ? byPhrase : matchingRows(rows, words, textOf);
}

export function matchesIn(rows) {
  return rows.flatMap((row) => (row.matches ? [row] : matchesIn(row.children ?? [])));
}
