// Reads what `page/tables.py` put into the page: JSON, gzipped and in base64.

export async function unpack(script) {
  const text = atob(script.textContent);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return JSON.parse(await new Response(stream).text());
}

// Returns a function that unpacks a device's payload under `root` once, and gives null for a device that has none.
export function payloadsIn(root, make = (data) => data) {
  const scripts = [...root.querySelectorAll("script")];
  const unpacked = new Map();
  return (device) => {
    const script = scripts.find(({ dataset }) => !device || !dataset.device || dataset.device === device);
    if (!unpacked.has(script)) unpacked.set(script, script ? unpack(script).then(make) : null);
    return unpacked.get(script);
  };
}
