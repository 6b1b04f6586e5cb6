// Draws the charts of the page with Chart.js. Each figure element holds the description of its chart
// as JSON, which is called `spec` here. chart.rs defines its fields.

const COLOURS = ["#3b82f6", "#f28e2b", "#2fa36b", "#e15759", "#9b6fd0", "#17b0c4", "#c9a227", "#e377c2", "#9c755f", "#8a949e"];
const PHASE_COLOURS = { load: "#8a949e", fill: "#9b6fd0", "warm-up": "#c9a227", prefill: "#e15759", decode: "#2fa36b" };

const seriesColour = (index) => COLOURS[index % COLOURS.length];
// Reads a colour variable of page.css, which depends on whether the page is light or dark.
const themeColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);
const formatNumber = (value) => Number(value.toPrecision(4)).toLocaleString("en");
// A sideways chart has a named row for each point, and the point's value is its `x`.
const isSideways = (spec) => spec.kind === "bars" || spec.kind === "verdicts";

// Draws the bands of the phases, and in a chart of verdicts the line at the ratio 1.
function drawBackground(spec, { ctx, scales, chartArea: area }) {
  ctx.save();
  ctx.globalAlpha = 0.2;
  for (const [start, end, phase] of spec.phases) {
    const left = scales.x.getPixelForValue(start);
    const right = scales.x.getPixelForValue(end);
    ctx.fillStyle = PHASE_COLOURS[phase];
    ctx.fillRect(left, area.top, right - left, area.height);
  }
  ctx.globalAlpha = 1;
  ctx.fillStyle = themeColour("--soft");
  if (spec.kind === "verdicts") ctx.fillRect(scales.x.getPixelForValue(1), area.top, 1, area.height);
  ctx.restore();
}

// Draws each point's confidence interval as a whisker: a thin line with a cap at each end.
function drawWhiskers(spec, chart) {
  const { ctx, scales, chartArea: area } = chart;
  const valueScale = isSideways(spec) ? scales.x : scales.y;
  ctx.save();
  ctx.beginPath();
  ctx.rect(area.left, area.top, area.width, area.height);
  ctx.clip();
  for (const [seriesIndex, series] of spec.series.entries()) {
    for (const [pointIndex, point] of series.points.entries()) {
      if (!point.interval) continue;
      const { x, y } = chart.getDatasetMeta(seriesIndex).data[pointIndex];
      // Fills a stretch along the value's axis, centred on the point. All sizes are in pixels.
      const fill = (start, length, thickness) => {
        if (isSideways(spec)) ctx.fillRect(start, y - thickness / 2, length, thickness);
        else ctx.fillRect(x - thickness / 2, start, thickness, length);
      };
      const [low, high] = point.interval.map((value) => valueScale.getPixelForValue(value));
      ctx.fillStyle = spec.kind === "bars" ? themeColour("--text") : seriesColour(seriesIndex);
      fill(low, high - low, 1.5);
      fill(low, 1.5, 8);
      fill(high, 1.5, 8);
    }
  }
  ctx.restore();
}

// Replaces a figure's legend, which is HTML below the canvas, and names the phases as well as the series.
function drawLegend(spec, figure) {
  figure.querySelector(".legend")?.remove();
  if (isSideways(spec)) return;
  const legend = figure.appendChild(document.createElement("div"));
  legend.className = "legend";
  const addItem = (name, colour) => {
    const item = legend.appendChild(document.createElement("span"));
    item.appendChild(document.createElement("i")).style.background = colour;
    item.append(name);
  };
  for (const [index, series] of spec.series.entries()) addItem(series.name, seriesColour(index));
  const phases = new Set(spec.phases.map(([_start, _end, phase]) => phase));
  // The two extra hex digits make the colour translucent, like the bands.
  for (const phase of phases) addItem(phase, `${PHASE_COLOURS[phase]}55`);
}

// Breaks a label into at most three lines of `width` characters. A longer label loses its middle.
function wrap(text, width) {
  const wholeWords = `\\S.{0,${width - 1}}(?=\\s|$)`;
  const partOfLongWord = `\\S{${width}}`;
  const lines = text.match(new RegExp(`${wholeWords}|${partOfLongWord}`, "g")) ?? [""];
  if (lines.length <= 3) return lines;
  return [lines[0], lines[1], `…${text.slice(1 - width)}`];
}

// Returns the height of a sideways chart in pixels: room for its axis, and a padded row per label.
function sidewaysHeight(labels) {
  const lineHeight = 14;
  const mostLines = Math.max(...labels.map((lines) => lines.length));
  return 60 + labels.length * lineHeight * (mostLines + 1);
}

function valueAxis(spec, title) {
  const axis = { title: { display: true, text: title }, ticks: { maxTicksLimit: 7, maxRotation: 0 } };
  if (spec.kind !== "roofline") return { type: "linear", beginAtZero: true, ...axis };
  const keepPowersOfTen = (scale) => {
    scale.ticks = scale.ticks.filter((tick) => Number.isInteger(Math.log10(tick.value)));
  };
  return { type: "logarithmic", afterBuildTicks: keepPowersOfTen, ...axis };
}

function xAxis(spec, points) {
  const axis = valueAxis(spec, spec.x);
  if (spec.kind !== "verdicts") return axis;
  // The axis always shows 3% on both sides of 1. An interval does not stretch it beyond a ratio of 3.
  const ends = points.flatMap((point) => point.interval ?? [point.x]).concat(0.97, 1.03);
  return { ...axis, beginAtZero: false, suggestedMin: Math.min(...ends), suggestedMax: Math.min(3, Math.max(...ends)) };
}

function yAxis(spec) {
  if (isSideways(spec)) return { type: "category", offset: true, grid: { display: false }, ticks: { autoSkip: false } };
  return { ...valueAxis(spec, spec.y), grace: "8%" };
}

function dataset(spec, series, index) {
  const isRoof = spec.kind === "roofline" && series.points.length > 1;
  let pointRadius = 5;
  if (isRoof || spec.kind === "time") pointRadius = 0;
  else if (spec.kind === "lines") pointRadius = 3;
  return {
    label: series.name,
    borderColor: seriesColour(index),
    backgroundColor: seriesColour(index),
    borderWidth: 2,
    maxBarThickness: 22,
    data: isSideways(spec) ? series.points.map((point) => point.x) : [...series.points],
    showLine: isRoof || spec.kind === "lines" || spec.kind === "time",
    pointRadius,
  };
}

function tooltipLines(spec, { datasetIndex, dataIndex }) {
  const series = spec.series[datasetIndex];
  const point = series.points[dataIndex];
  let value = formatNumber(isSideways(spec) ? point.x : point.y);
  if (point.interval) value += ` (${point.interval.map(formatNumber).join(" to ")})`;
  const lines = [`${series.name}: ${value}`];
  // A sideways chart already shows the label beside the point.
  if (!isSideways(spec) && point.label) lines.push(point.label);
  return lines;
}

function draw(figure) {
  const spec = JSON.parse(figure.querySelector("script").textContent);
  const points = spec.series.flatMap((series) => series.points);
  let labels;
  let height = 280;
  if (isSideways(spec)) {
    // One character for every 17 pixels leaves more than half of the width for the bars.
    const labelWidth = Math.floor(figure.clientWidth / 17);
    labels = points.map((point) => wrap(point.label, labelWidth));
    height = sidewaysHeight(labels);
  }
  figure.querySelector(".plot").style.height = `${height}px`;

  const overlay = {
    id: "overlay",
    beforeDatasetsDraw: (chart) => drawBackground(spec, chart),
    afterDatasetsDraw: (chart) => drawWhiskers(spec, chart),
  };
  new Chart(figure.querySelector("canvas"), {
    type: { bars: "bar", verdicts: "line" }[spec.kind] ?? "scatter",
    data: { labels, datasets: spec.series.map((series, index) => dataset(spec, series, index)) },
    plugins: [overlay],
    options: {
      animation: false,
      maintainAspectRatio: false,
      indexAxis: isSideways(spec) ? "y" : "x",
      scales: { x: xAxis(spec, points), y: yAxis(spec) },
      plugins: {
        legend: { display: false },
        tooltip: { callbacks: { label: (item) => tooltipLines(spec, item) } },
      },
    },
  });
  drawLegend(spec, figure);
}

// A canvas does not follow the page's style, so all charts are drawn again when the theme changes.
function drawAll() {
  for (const chart of Object.values(Chart.instances)) chart.destroy();
  Chart.defaults.color = themeColour("--soft");
  Chart.defaults.borderColor = themeColour("--rule");
  for (const figure of document.querySelectorAll("figure")) draw(figure);
}

drawAll();
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
