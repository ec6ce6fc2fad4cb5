/** @import { Limiter, Upstream, Client, Use, Value } from "./view.d.ts" */
const [select] = document.getElementsByTagName("select");
const [fault, main] = document.querySelectorAll("#fault, main");

/** Strings become text nodes, never markup.
 * @type {(tag: string, children: (Node | string)[], attributes?: object) => Element} */
const make = (tag, children, attributes = {}) => {
  const space = /^(svg|path|text)$/.test(tag) ? "2000/svg" : "1999/xhtml";
  const element = document.createElementNS("http://www.w3.org/" + space, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
};

/** @type {(value: Value, unit?: string) => string} */
const show = (value, unit = "/s") => value === null ? "none" : +value.toPrecision(3) + unit;
/** @type {(s: number) => string} */
const time = (s) =>
  s < 1
    ? show(s * 1e3, " ms")
    : s < 120
    ? show(s, " s")
    : s < 7200
    ? show(s / 60, " min")
    : show(s / 3600, " h");

/** @type {(title: string, head: string[], rows: string[][]) => Element | string} */
const table = (title, head, rows) => {
  const lines = [head, ...rows].map((row, i) =>
    make("tr", row.map((cell) => make(i ? "td" : "th", [cell])))
  );
  return rows.length ? make("table", [make("caption", [title]), ...lines]) : "";
};

/** @type {(points: Value[][], series: [number, string, string][], unit: (n: number) => string) => Element} */
const chart = (points, series, unit) => {
  // A ceiling far above the traffic must not flatten it.
  const most = Math.max(...points.map((point) => point[series[0][0]] ?? 0)) || 1;
  const values = series.flatMap(([i]) => points.map((point) => point[i] ?? 0));
  const top = Math.max(...values.filter((value) => value < 3 * most)) * 1.1 || 1;
  const axes = [0, 1, 2].flatMap((i) => [
    make("path", [], { d: `M60 ${130 - 60 * i}h480`, stroke: "#8883" }),
    make("text", [unit(top * i / 2)], { y: 134 - 60 * i }),
    make("text", [["5 min ago", "", "now"][i]], { x: 60 + 228 * i, y: 146 }),
  ]);
  const lines = series.map(([i, , stroke]) => {
    let d = "", last = Infinity;
    for (const { 0: ago, [i]: value } of points) {
      if (ago === null || value === null) last = Infinity;
      else {
        d += `${last - ago > 12 ? "M" : "L"}${540 - 1.6 * ago} ${130 - 120 * value / top}h0`;
        last = ago;
      }
    }
    return make("path", [], { d, stroke, "stroke-dasharray": i == 3 ? "5" : "" });
  });
  const legend = series.map(([i, name, color]) => {
    const value = points[points.length - 1][i];
    return make("b", [`${name} ${value === null ? "none" : unit(value)}`], {
      style: "color:" + color,
    });
  });
  const svg = make("svg", [...axes, ...lines], { viewBox: "0 0 545 150" });
  return make("figure", [make("figcaption", legend), svg]);
};

/** @type {(it: Upstream) => (Element | string)[]} */
const upstream = (it) => [
  make("h3", [`Cluster ${it.cluster}: ${it.state}`]),
  make("p", [
    `${it.in_flight} in flight, ${it.queued} queued.`,
    it.unrelieved ? ` Over a target, and nothing is held back: ${it.unrelieved}.` : "",
  ]),
  make(
    "div",
    it.history.length
      ? [
        chart(it.history, [[1, "demand", "#e08214"], [2, "admitted", "#2b83d6"], [
          3,
          "ceiling",
          "#888",
        ]], show),
        chart(it.history, [[4, "p95", "#96c"]], time),
      ]
      : [],
  ),
  table(
    "Why the ceiling moved",
    ["Ago", "From", "To", "Why"],
    it.changes.map((c) => [time(c.ago), show(c.from), show(c.to), c.reason]),
  ),
];

/** @type {(it: Limiter) => (Element | string)[]} */
const limiter = (it) => {
  const ranks = [it, it.last_hour, it.last_day][select.selectedIndex];
  const head = ["In flight", "Requests", "Rejected"];
  /** @type {(use: Use) => string[]} */
  const cells = (use) => [show(use.in_flight, ""), show(use.requests), show(use.rejected)];
  /** @type {(title: string, all: Client[]) => Element | string} */
  const clients = (title, all) =>
    table(
      title,
      ["Digest", "Key or source", ...head],
      all.map((c) => [c.digest, c.key ?? c.source, ...cells(c)]),
    );
  return [
    make("h2", [`Limiter ${it.name}${it.shadow ? ", in shadow mode" : ""}`]),
    it.fleet ? `Fleet of ${it.fleet.replicas}. Redis: ${it.fleet.problem ?? "connected"}.` : "",
    table(
      "Orders in force",
      ["Order", "Client", "Ends in"],
      it.orders.map((o) => [
        o.kind === "block" ? o.kind : `${o.kind} ${o.amount} ${o.limit}`,
        o.digest,
        time(o.ends_in),
      ]),
    ),
    ...it.upstreams.flatMap(upstream),
    make("div", [
      clients("Heaviest clients", ranks.heaviest),
      clients("Most rejected", ranks.most_rejected),
      table(
        "Endpoints",
        ["Endpoint", "Upstream", ...head],
        ranks.endpoints.map((e) => [e.template, e.cluster, ...cells(e)]),
      ),
    ]),
  ];
};

const refresh = async () => {
  try {
    const response = await fetch("?history", { signal: AbortSignal.timeout(5000) });
    /** @type {{limiters: Limiter[]}} */
    const { limiters } = await response.json();
    // Redrawing would drop a digest that is being copied.
    if (!getSelection()?.toString()) main.replaceChildren(...limiters.flatMap(limiter));
    fault.textContent = limiters.length ? "" : "No limiter shares this filter's vm_id.";
  } catch {
    fault.textContent = "The proxy does not answer, so these figures are old.";
  }
};
select.onchange = refresh;
setInterval(refresh, 2000);
refresh();
