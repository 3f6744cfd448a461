// A layered, top-down layout: break cycles, rank, order to avoid crossings, place, then route the edges.

const GAP = { across: 22, down: 26, line: 14, port: 16 };
const LABEL_HEIGHT = 16;
const LOOP_WIDTH = 26;
const SWEEPS = 12;

const mean = (numbers) => numbers.reduce((sum, number) => sum + number, 0) / numbers.length;

/**
 * `nodes` are `{id, width, height}`, the entry first; `edges` are `{source, target, labelWidth}`.
 * Gives the size of the whole, each node with its top left corner, and each edge with an SVG path.
 */
export function layout(nodes, edges) {
  const boxes = new Map(
    nodes.map((node) => [node.id, { ...node, room: node.width, above: [], below: [], rank: 0 }]),
  );
  const loops = edges.filter((edge) => edge.source === edge.target);
  for (const loop of loops) boxes.get(loop.source).room += 2 * (LOOP_WIDTH + loop.labelWidth);
  const links = rank(
    boxes,
    edges.filter((edge) => edge.source !== edge.target),
  );
  const layers = layer(boxes, links);
  order(layers);
  return {
    width: placeAcross(layers, links),
    height: placeDown(layers),
    nodes: [...boxes.values()].map((box) => ({
      ...box,
      x: box.x - box.width / 2,
      y: box.y - box.height / 2,
    })),
    edges: [...links.map(route), ...loops.map((loop) => routeLoop(loop, boxes.get(loop.source)))],
  };
}

/** In reverse postorder, only the edges that close a cycle point backwards. Those are laid out turned round. */
function rank(boxes, edges) {
  const leaving = Map.groupBy(edges, (edge) => edge.source);
  const [seen, finished] = [new Set(), []];
  const visit = (id) => {
    if (seen.has(id)) return;
    seen.add(id);
    for (const edge of leaving.get(id) ?? []) visit(edge.target);
    finished.push(id);
  };
  for (const id of boxes.keys()) visit(id);
  const turn = new Map(finished.reverse().map((id, place) => [id, place]));

  const links = new Map();
  for (const edge of edges) {
    const isBack = turn.get(edge.source) > turn.get(edge.target);
    const [top, bottom] = isBack ? [edge.target, edge.source] : [edge.source, edge.target];
    const key = JSON.stringify([top, bottom]);
    const link = links.get(key) ?? {
      top: boxes.get(top),
      bottom: boxes.get(bottom),
      edges: [],
      labelWidth: 0,
    };
    links.set(key, link);
    link.edges.push(edge);
    link.labelWidth += edge.labelWidth;
    link[isBack ? "pointsUp" : "pointsDown"] = true;
  }
  const sorted = [...links.values()].sort((a, b) => turn.get(a.top.id) - turn.get(b.top.id));
  for (const { top, bottom, labelWidth } of sorted)
    bottom.rank = Math.max(bottom.rank, top.rank + (labelWidth ? 2 : 1));
  return sorted;
}

/** An edge that spans layers gets a waypoint in each, so that nodes make room for it and for its label. */
function layer(boxes, links) {
  const layers = [];
  const add = (box) => (layers[box.rank] ??= []).push(box);
  boxes.forEach(add);
  for (const link of links) {
    link.chain = [link.top];
    for (let rank = link.top.rank + 1; rank < link.bottom.rank; rank++) {
      const room = rank === link.top.rank + 1 ? link.labelWidth : 0;
      const waypoint = { rank, room, width: 0, height: room ? LABEL_HEIGHT : 0, above: [], below: [] };
      add(waypoint);
      link.chain.push(waypoint);
    }
    link.chain.push(link.bottom);
    link.chain.slice(1).forEach((box, i) => {
      box.above.push(link.chain[i]);
      link.chain[i].below.push(box);
    });
  }
  return layers;
}

/** Sweep down and up, sorting each layer by where its neighbours are, and keep the order with fewest crossings. */
function order(layers) {
  const number = (boxes) => boxes.forEach((box, place) => (box.place = place));
  layers.forEach(number);
  let best = { crossings: Infinity };
  for (let sweep = 0; sweep < SWEEPS && best.crossings > 0; sweep++) {
    const side = sweep % 2 ? "below" : "above";
    for (const boxes of sweep % 2 ? layers.toReversed() : layers) {
      for (const box of boxes)
        box.pull = box[side].length ? mean(box[side].map((other) => other.place)) : box.place;
      number(boxes.sort((a, b) => a.pull - b.pull));
    }
    const crossings = layers.reduce((sum, boxes) => sum + crossingsBelow(boxes), 0);
    if (crossings < best.crossings) best = { crossings, layers: layers.map((boxes) => [...boxes]) };
  }
  layers.splice(0, layers.length, ...best.layers);
}

function crossingsBelow(boxes) {
  const ends = boxes.flatMap((box) => box.below.map((other) => other.place).sort((a, b) => a - b));
  return ends.reduce((sum, end, i) => sum + ends.slice(0, i).filter((earlier) => earlier > end).length, 0);
}

function placeAcross(layers, links) {
  const all = layers.flat();
  for (const box of all) box.x = 0;
  for (let sweep = 0; sweep <= SWEEPS; sweep++) {
    const side = sweep % 2 ? "below" : "above";
    for (const boxes of sweep % 2 ? layers.toReversed() : layers) {
      spread(
        boxes,
        boxes.map((box) => (box[side].length ? mean(box[side].map((other) => other.x)) : box.x)),
      );
    }
  }
  for (const link of [...links, ...links]) straighten(link.chain.slice(1, -1), layers);
  const left = Math.min(...all.map((box) => box.x - box.room / 2));
  for (const box of all) box.x -= left;
  return Math.max(...all.map((box) => box.x + box.room / 2));
}

function placeDown(layers) {
  let y = 0;
  for (const boxes of layers) {
    const height = Math.max(...boxes.map((box) => box.height));
    for (const box of boxes) Object.assign(box, { y: y + height / 2, layerTop: y, layerBottom: y + height });
    // Edges that go far sideways need more height to stay apart.
    const reach = Math.max(0, ...boxes.flatMap((box) => box.below.map((other) => Math.abs(other.x - box.x))));
    y += height + GAP.down + Math.min(reach / 6, GAP.down);
  }
  return layers.at(-1)[0].layerBottom;
}

const distance = (a, b) => (a.room + b.room) / 2 + (a.room || b.room ? GAP.across : GAP.line);

/** Line up a long edge's waypoints, if there is a place where all of them have room. */
function straighten(waypoints, layers) {
  let [least, most] = [-Infinity, Infinity];
  for (const waypoint of waypoints) {
    const boxes = layers[waypoint.rank];
    const [left, right] = [-1, 1].map((side) => boxes[boxes.indexOf(waypoint) + side]);
    if (left) least = Math.max(least, left.x + distance(left, waypoint));
    if (right) most = Math.min(most, right.x - distance(waypoint, right));
  }
  const x = Math.min(Math.max(mean(waypoints.map((waypoint) => waypoint.x)), least), most);
  if (least <= most) for (const waypoint of waypoints) waypoint.x = x;
}

/** Put each box as near to its wish as it can be without overlap: neighbours that collide move as one group. */
function spread(boxes, wishes) {
  const groups = [];
  let offset = 0;
  boxes.forEach((box, i) => {
    if (i > 0) offset += distance(boxes[i - 1], box);
    let group = [{ box, offset, shift: wishes[i] - offset }];
    while (groups.length && shiftOf(groups.at(-1)) > shiftOf(group)) group = [...groups.pop(), ...group];
    groups.push(group);
  });
  for (const group of groups) {
    const shift = shiftOf(group);
    for (const member of group) member.box.x = shift + member.offset;
  }
}

const shiftOf = (group) => mean(group.map((member) => member.shift));

/** Where an edge meets a box: the edges on one side fan out in the order of their other ends. */
function port(box, side, other) {
  const others = box[side].toSorted((a, b) => a.x - b.x);
  const step = Math.min(GAP.port, (box.width * 0.6) / others.length);
  return box.x + (others.indexOf(other) - (others.length - 1) / 2) * step;
}

function route({ chain, top, bottom, edges, pointsUp, pointsDown }) {
  let x = port(top, "below", chain[1]);
  let path = `M${x},${top.y + top.height / 2} V${top.layerBottom + 4}`;
  chain.slice(1).forEach((box, i) => {
    const nextX = box === bottom ? port(box, "above", chain[i]) : box.x;
    const middle = (chain[i].layerBottom + box.layerTop) / 2;
    path += ` C${x},${middle + 3} ${nextX},${middle - 3} ${nextX},${box.layerTop - 4}`;
    path += ` V${box === bottom ? box.y - box.height / 2 : box.layerBottom + 4}`;
    x = nextX;
  });
  return { edges, path, pointsUp, pointsDown, label: { x: chain[1].x, y: chain[1].y } };
}

function routeLoop(edge, box) {
  const [x, reach] = [box.x + box.width / 2, LOOP_WIDTH * 1.2];
  const path = `M${x},${box.y - 8} c${reach},-12 ${reach},28 0,16`;
  return {
    edges: [edge],
    path,
    pointsDown: true,
    label: { x: x + LOOP_WIDTH + edge.labelWidth / 2, y: box.y },
  };
}
