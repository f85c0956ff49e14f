"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const FRAGMENTATION = 6;
const MAP_ROWS = 24;
const RED = "#cf222e";
const CONFIG = { responsive: true, displayModeBar: false };
const FONT = { family: "system-ui, sans-serif", size: 12 };

const sum = (values) => values.reduce((total, value) => total + value, 0);
const colour = (category) =>
  getComputedStyle(document.documentElement).getPropertyValue(`--category-${category}`);

// Plotly reads tags and templates in its labels, and these come from the user's code.
const asText = (name) => name.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);

function unitFor(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return { name: ["bytes", "KiB", "MiB", "GiB"][power], bytes: 1024 ** power };
}

function formatBytes(bytes) {
  const unit = unitFor(bytes);
  return `${(bytes / unit.bytes).toFixed(unit.bytes > 1 ? 2 : 0)} ${unit.name}`;
}

function drawTimeline() {
  const { samples } = data;
  const highest = Math.max(...samples.map((sample) => sum(sample.bytes)));
  // A small job would be a flat line under its card's capacity.
  const inView = (bytes) => bytes > 0 && bytes < 4 * highest;
  const limits = [["capacity", data.capacity], ["budget for reserved memory", data.budget]];
  const top = Math.max(highest, ...limits.map(([, bytes]) => bytes).filter(inView));
  const unit = unitFor(top);
  const traces = data.categories.map((name, category) => ({
    name: category === FRAGMENTATION ? "reserved, not in use" : name,
    x: samples.map((sample) => sample.allocation),
    y: samples.map((sample) => sample.bytes[category] / unit.bytes),
    stackgroup: "memory",
    mode: "lines",
    line: { width: 0, color: colour(category) },
    fillcolor: colour(category),
    hovertemplate: `%{y:.2f} ${unit.name}`,
  }));

  const allocated = (sample) => sum(sample.bytes.slice(0, FRAGMENTATION));
  const peak = samples.reduce((best, next) => (allocated(next) > allocated(best) ? next : best));
  const annotations = [{
    x: peak.allocation, y: allocated(peak) / unit.bytes, ax: -90, ay: 24, arrowhead: 2,
    text: `peak: ${formatBytes(allocated(peak))} allocated`, bgcolor: "white", borderpad: 3,
  }];
  const shapes = [];
  limits.filter(([, bytes]) => bytes > 0).forEach(([name, bytes], index) => {
    const place = inView(bytes) ? { y: bytes / unit.bytes } : { y: 0.95, yref: "paper" };
    annotations.push({
      ...place, xref: "paper", x: index, xanchor: index ? "right" : "left", yanchor: "bottom",
      showarrow: false, font: { color: RED }, bgcolor: "white",
      text: `${name}: ${formatBytes(bytes)}${inView(bytes) ? "" : ", far above this chart"}`,
    });
    if (!inView(bytes)) return;
    shapes.push({
      type: "line", xref: "paper", x0: 0, x1: 1, y0: place.y, y1: place.y,
      line: { color: RED, dash: "dash", width: 1.5 },
    });
  });

  const starts = samples.filter((sample, i) => i === 0 || sample.step !== samples[i - 1].step);
  const ticks = starts.filter((_, i) => i % Math.ceil(starts.length / 12) === 0);
  return Plotly.newPlot("timeline", traces, {
    height: 360, font: FONT, margin: { l: 64, r: 24, t: 8, b: 40 }, annotations, shapes,
    hovermode: "x unified",
    legend: { orientation: "h", traceorder: "normal", y: 1, yanchor: "bottom" },
    xaxis: {
      title: { text: "allocations, in order" }, ticks: "outside", showgrid: false,
      tickvals: ticks.map((sample) => sample.allocation),
      ticktext: ticks.map((sample) => `step ${sample.step}`),
    },
    yaxis: { range: [0, 1.1 * top / unit.bytes], ticksuffix: ` ${unit.name}` },
  }, CONFIG);
}

function drawSegments() {
  const rowBytes = Math.ceil(sum(data.segments.map((segment) => segment.size)) / MAP_ROWS);
  const unit = unitFor(rowBytes);
  const newTrace = (name, category) => ({
    name, type: "bar", orientation: "h", base: [], x: [], y: [], hovertext: [], hoverinfo: "text",
    width: 0.85, marker: { color: colour(category) },
  });
  const traces = data.categories.slice(0, FRAGMENTATION).map(newTrace);
  const free = newTrace("not in use", FRAGMENTATION);
  const edges = {
    name: "start of a segment", mode: "markers", x: [], y: [], hoverinfo: "skip",
    marker: { symbol: "line-ns-open", size: 8, color: "#1c2128", line: { width: 1 } },
  };
  const place = (trace, start, size, text) => {
    for (let at = start; at < start + size;) {
      const length = Math.min(start + size - at, rowBytes - at % rowBytes);
      trace.y.push(Math.floor(at / rowBytes));
      trace.base.push(at % rowBytes / unit.bytes);
      trace.x.push(length / unit.bytes);
      trace.hovertext.push(text);
      at += length;
    }
  };
  let start = 0;
  for (const segment of data.segments) {
    const within = `in a segment of ${formatBytes(segment.size)}`;
    let filled = 0;
    const addGapUpTo = (end) =>
      place(free, start + filled, end - filled, `${formatBytes(end - filled)} not in use ${within}`);
    for (const [offset, size, category, ...names] of segment.blocks.sort((a, b) => a[0] - b[0])) {
      addGapUpTo(offset);
      const heading = `${formatBytes(size)} of ${data.categories[category]} ${within}`;
      const owners = names.map((index) => asText(data.names[index])).filter(Boolean);
      place(traces[category], start + offset, size, [heading, ...owners].join("<br>"));
      filled = offset + size;
    }
    addGapUpTo(segment.size);
    // The marks of smaller segments would hide their blocks.
    if (segment.size > rowBytes / 200) {
      edges.x.push(start % rowBytes / unit.bytes);
      edges.y.push(Math.floor(start / rowBytes));
    }
    start += segment.size;
  }
  return Plotly.newPlot("segments", [...traces, free, edges], {
    height: 380, font: FONT, margin: { l: 8, r: 24, t: 8, b: 28 }, barmode: "overlay",
    hovermode: "closest", legend: { orientation: "h", y: 1, yanchor: "bottom" },
    xaxis: { range: [0, rowBytes / unit.bytes], ticksuffix: ` ${unit.name}`, zeroline: false },
    yaxis: { visible: false, range: [MAP_ROWS - 0.5, -0.5] },
  }, CONFIG);
}

Promise.all([drawTimeline(), drawSegments()]).then(() => document.body.classList.add("drawn"));
