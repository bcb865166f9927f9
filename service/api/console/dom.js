// Builds elements, and updates the page in place. Strings become text nodes, never markup.

function filled(element, [first, ...rest]) {
  const hasAttributes = first?.constructor === Object;
  for (const [name, value] of Object.entries(hasAttributes ? first : {})) {
    if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  const children = (hasAttributes ? rest : [first, ...rest]).flat(Infinity);
  element.append(...children.filter((child) => child != null && child !== false && child !== ""));
  return element;
}

// h("a", { href }, "text"). The attributes may be left out, and null and false are skipped.
export const h = (tag, ...parts) => filled(document.createElement(tag), parts);
export const svg = (tag, ...parts) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), parts);

const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
const isInUse = (node) =>
  node.contains(document.activeElement) || getSelection().containsNode(node, true);

// Gives `target` the children of `source`, and reuses its own nodes where it can. So the selection,
// the focus, typed text and scrolling outlast a refresh. Items of a list need a `data-key`.
export function patch(target, source) {
  const spare = new Map();
  for (const node of target.childNodes) {
    if (!spare.has(keyOf(node))) spare.set(keyOf(node), []);
    spare.get(keyOf(node)).push(node);
  }
  const wanted = [...source.childNodes].map((fresh) => {
    const old = spare.get(keyOf(fresh))?.shift();
    if (old) update(old, fresh);
    return old ?? fresh;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  let next = target.firstChild;
  for (const node of wanted) {
    // Moving a node clears its selection and focus, so the others move instead.
    if (node === next || (node.parentNode === target && isInUse(node))) next = node.nextSibling;
    else target.insertBefore(node, next);
  }
}

function update(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  patch(old, fresh);
}
