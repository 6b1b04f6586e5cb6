const COLOURS = ["#3b82f6", "#f28e2b", "#2fa36b", "#e15759", "#9b6fd0", "#17b0c4", "#c9a227", "#e377c2", "#9c755f", "#8a949e"];
const PHASES = { load: "#8a949e", fill: "#9b6fd0", "warm-up": "#c9a227", prefill: "#e15759", decode: "#2fa36b" };
const colour = (index) => COLOURS[index % COLOURS.length];
const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);
const number = (value) => Number(value.toPrecision(4)).toLocaleString("en");

// Whiskers, and the bands of phases.
const overlay = (spec, isSideways) => ({
  id: "overlay",
  beforeDatasetsDraw({ ctx, scales, chartArea: area }) {
    ctx.save();
    ctx.globalAlpha = 0.2;
    for (const [start, end, phase] of spec.phases) {
      const [left, right] = [start, end].map((time) => scales.x.getPixelForValue(time));
      ctx.fillStyle = PHASES[phase];
      ctx.fillRect(left, area.top, right - left, area.height);
    }
    ctx.globalAlpha = 1;
    ctx.fillStyle = theme("--soft");
    if (spec.kind === "verdicts") ctx.fillRect(scales.x.getPixelForValue(1), area.top, 1, area.height);
    ctx.restore();
  },
  afterDatasetsDraw(chart) {
    const { ctx, scales, chartArea: area } = chart;
    ctx.save();
    ctx.beginPath();
    ctx.rect(area.left, area.top, area.width, area.height);
    ctx.clip();
    spec.series.forEach((series, index) => series.points.forEach((point, place) => {
      if (!point.interval) return;
      const { x, y } = chart.getDatasetMeta(index).data[place];
      const [from, to] = point.interval.map((value) => scales[isSideways ? "x" : "y"].getPixelForValue(value));
      ctx.fillStyle = spec.kind === "bars" ? theme("--text") : colour(index);
      const boxes = [[from, -0.75, to - from, 1.5], [from, -4, 1.5, 8], [to, -4, 1.5, 8]];
      for (const [along, across, length, width] of boxes) {
        if (isSideways) ctx.fillRect(along, y + across, length, width);
        else ctx.fillRect(x + across, along, width, length);
      }
    }));
    ctx.restore();
  },
});

function legend(figure, items) {
  const box = figure.appendChild(document.createElement("div"));
  box.className = "legend";
  for (const [name, paint] of items) {
    const item = box.appendChild(document.createElement("span"));
    item.appendChild(document.createElement("i")).style.background = paint;
    item.append(name);
  }
}

// Lines that fit beside a bar.
function wrap(text, width) {
  const lines = text.match(new RegExp(`\\S.{0,${width - 1}}(?=\\s|$)|\\S{${width}}`, "g")) ?? [""];
  return lines.length > 3 ? [...lines.slice(0, 2), `…${text.slice(1 - width)}`] : lines;
}

function draw(figure) {
  const spec = JSON.parse(figure.querySelector("script").textContent);
  const isSideways = ["bars", "verdicts"].includes(spec.kind);
  const points = spec.series.flatMap((series) => series.points);
  const labels = isSideways ? points.map((point) => wrap(point.label, Math.floor(figure.clientWidth / 17))) : undefined;
  const rowHeight = isSideways ? 14 + 14 * Math.max(...labels.map((lines) => lines.length)) : 0;
  figure.querySelector(".plot").style.height = `${isSideways ? 60 + rowHeight * points.length : 280}px`;

  const decades = (scale) => { scale.ticks = scale.ticks.filter(({ value }) => Number.isInteger(Math.log10(value))); };
  const axis = (text, more) => ({
    ...(spec.kind === "roofline" ? { type: "logarithmic", afterBuildTicks: decades } : { type: "linear", beginAtZero: true }),
    title: { display: true, text }, ticks: { maxTicksLimit: 7, maxRotation: 0 }, ...more,
  });
  const ends = points.flatMap((point) => point.interval ?? [point.x]).concat(0.97, 1.03);
  const verdictRange = { beginAtZero: false, suggestedMin: Math.min(...ends), suggestedMax: Math.min(3, Math.max(...ends)) };
  const dataset = (series, index) => {
    const isRoof = spec.kind === "roofline" && series.points.length > 1;
    return {
      label: series.name, borderColor: colour(index), backgroundColor: colour(index), borderWidth: 2, maxBarThickness: 22,
      data: series.points.map((point) => (isSideways ? point.x : point)),
      showLine: isRoof || ["lines", "time"].includes(spec.kind),
      pointRadius: isRoof || spec.kind === "time" ? 0 : spec.kind === "lines" ? 3 : 5,
    };
  };
  const describe = ({ datasetIndex, dataIndex }) => {
    const { name, points: { [dataIndex]: point } } = spec.series[datasetIndex];
    const range = point.interval ? ` (${point.interval.map(number).join(" to ")})` : "";
    return [`${name}: ${number(isSideways ? point.x : point.y)}${range}`, isSideways ? "" : point.label].filter(Boolean);
  };
  new Chart(figure.querySelector("canvas"), {
    type: { bars: "bar", verdicts: "line" }[spec.kind] ?? "scatter",
    data: { labels, datasets: spec.series.map(dataset) },
    plugins: [overlay(spec, isSideways)],
    options: {
      animation: false, maintainAspectRatio: false, indexAxis: isSideways ? "y" : "x",
      scales: {
        x: axis(spec.x, spec.kind === "verdicts" ? verdictRange : {}),
        y: isSideways ? { type: "category", offset: true, grid: { display: false }, ticks: { autoSkip: false } } : axis(spec.y, { grace: "8%" }),
      },
      plugins: { legend: { display: false }, tooltip: { callbacks: { label: describe } } },
    },
  });
  figure.querySelector(".legend")?.remove();
  const phases = [...new Set(spec.phases.map(([, , phase]) => phase))].map((phase) => [phase, `${PHASES[phase]}55`]);
  if (!isSideways) legend(figure, spec.series.map((series, index) => [series.name, colour(index)]).concat(phases));
}

function drawAll() {
  Object.values(Chart.instances).forEach((chart) => chart.destroy());
  Object.assign(Chart.defaults, { color: theme("--soft"), borderColor: theme("--rule") });
  document.querySelectorAll("figure").forEach(draw);
}

drawAll();
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
