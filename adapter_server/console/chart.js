// A small line chart, with a line for each series.

import { element, formatTime } from "./dom.js";

const [WIDTH, HEIGHT] = [260, 110];
const [LEFT, RIGHT, TOP, BOTTOM] = [52, WIDTH - 6, 8, HEIGHT - 18];
const STYLES = 4;

export const seriesClass = (at) => `series-${at % STYLES}`;

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// Each of `series` is a name and its points. A point is a time in seconds, and a value.
export function chart(title, series, [first, last], written) {
  const values = series.flatMap(([, points]) => points.map(([, value]) => value));
  const low = Math.min(0, ...values);
  const high = Math.max(...values) > low ? Math.max(...values) : low + 1;
  const x = (time) => (last > first ? LEFT + ((RIGHT - LEFT) * (time - first)) / (last - first) : (LEFT + RIGHT) / 2);
  const y = (value) => BOTTOM - ((BOTTOM - TOP) * (value - low)) / (high - low);
  const format = { hour: "2-digit", minute: "2-digit", ...(last - first > 43200 && { weekday: "short" }) };
  const clock = (time) => new Date(1000 * time).toLocaleString([], format);
  const scale = [low, high].flatMap((value) => [
    shape("line", { x1: LEFT, x2: RIGHT, y1: y(value), y2: y(value) }),
    shape("text", { x: LEFT - 5, y: y(value) + 3, "text-anchor": "end" }, written(value)),
  ]);
  const ends = last > first ? [[first, "start"], [last, "end"]] : [[first, "middle"]];
  const times = ends.map(([time, anchor]) => shape("text", { x: x(time), y: HEIGHT - 3, "text-anchor": anchor }, clock(time)));
  const lines = series.map(([name, points], at) =>
    shape(
      "g",
      { class: seriesClass(at) },
      shape("polyline", { points: points.map(([time, value]) => `${x(time)},${y(value)}`).join(" ") }),
      ...points.map(([time, value]) => shape("circle", { cx: x(time), cy: y(value), r: 2.5 }, shape("title", {}, `${name}, ${formatTime(time)}: ${written(value)}`))),
    ),
  );
  const latest = series.filter(([, points]) => points.length).map(([name, points]) => `${name} is last at ${written(points.at(-1)[1])}`);
  const picture = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${title}. ${latest.join(". ")}.` }, ...scale, ...times, ...lines);
  return element("figure", {}, element("figcaption", { className: "quiet" }, title), picture);
}
