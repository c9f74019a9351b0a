// For each tomogram, the histogram of its peaks with the two fitted populations and the cut-off.

function drawPeaks(element, { middles, widths, counts, picked, background, particles, cutOff }) {
  const bars = (name, y, color) => ({ name, type: "bar", x: middles, y, width: widths, marker: { color } });
  const curve = (name, y, color) => ({ name, x: middles, y, mode: "lines", line: { color, width: 1.5 } });
  const layout = { ...chartLayout("score", "peaks"), barmode: "overlay", showlegend: true };
  Object.assign(layout.yaxis, { type: "log", dtick: 1, range: [-0.4, Math.log10(Math.max(10, ...counts)) + 0.2] });
  if (cutOff !== null) {
    const label = { text: " cut-off", textposition: "end", textangle: 0, xanchor: "left", yanchor: "top" };
    layout.shapes = [{ type: "line", x0: cutOff, x1: cutOff, yref: "paper", y0: 0, y1: 1, line: { dash: "dash", width: 1.5 }, label }];
  }
  const traces = [
    bars("peaks", counts, "#c5ccd4"),
    bars("picks", picked, "#7cc49a"),
    curve("fitted background", background, "#5f6c7b"),
    curve("fitted particles", particles, "#17663a"),
  ];
  return Plotly.newPlot(element, traces, layout, CHART_CONFIG);
}

const histograms = JSON.parse(document.getElementById("data").textContent);
const charts = [...document.querySelectorAll(".chart")];
const drawing = Promise.all(charts.map((element, index) => drawPeaks(element, histograms[index])));
