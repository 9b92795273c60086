// Builds and updates elements. A string child always becomes a text node, never markup.

export const getElement = (id) => document.getElementById(id);

function fillElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

/** Return an HTML element. Falsy children are omitted. */
export function html(tag, attributes, ...children) {
  return fillElement(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  return fillElement(element, attributes, children);
}

function updateNode(node, expected) {
  if (node.nodeName !== expected.nodeName) {
    node.replaceWith(expected);
  } else if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== expected.data) node.data = expected.data;
  } else {
    for (const name of node.getAttributeNames()) {
      if (!expected.hasAttribute(name)) node.removeAttribute(name);
    }
    for (const { name, value } of expected.attributes) {
      if (node.getAttribute(name) !== value) node.setAttribute(name, value);
    }
    updateChildren(node, ...expected.childNodes);
  }
}

/** Update `parent` in place, so that focus, selection and scrolling survive a refresh. */
export function updateChildren(parent, ...children) {
  const expected = [...fillElement(new DocumentFragment(), {}, children).childNodes];
  const existing = [...parent.childNodes];
  expected.forEach((child, index) => {
    if (existing[index]) updateNode(existing[index], child);
    else parent.append(child);
  });
  for (const child of existing.slice(expected.length)) child.remove();
}
