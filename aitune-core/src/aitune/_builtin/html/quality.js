const scoreText = (score) => (score === null ? "" : String(Number(score.toPrecision(4))));
const intervalText = (interval) => (interval ? interval.map(scoreText).join(" to ") : "");

function qualityTable({ metric, trials }) {
  const titles = ["Whole call", "Status", metric, "95% interval", "Samples", "Speed-up"];
  return table(titles, trials.map((trial, index) => [
    [key(styleOf(index)), breakable(trial.candidate), el("div", { class: "soft" }, trial.reason)],
    el("span", { class: LOOKS[trial.status] || "" }, trial.status),
    scoreText(trial.score),
    intervalText(trial.interval),
    trial.samples ? whole(trial.samples) : "",
    trial.speedup ? times(trial.speedup) : "",
  ]));
}

function qualityChart({ metric, at_least, trials }) {
  const series = trials.map((trial, index) => ({
    style: styleOf(index),
    points: trial.score === null || !trial.speedup ? [] : [{
      x: trial.score,
      y: trial.speedup,
      label: trial.status === "selected" && "selected",
      title: `${trial.candidate}: ${scoreText(trial.score)}, ${times(trial.speedup)}`,
    }],
  }));
  const axes = { xTitle: `${metric} (dashed is the budget)`, yTitle: "speed-up of the whole call (dashed is eager)" };
  return scatter({ title: "Speed against quality", series, ...axes, xScale: zoomed, level: 1, bound: at_least });
}

function worstSample(pictures) {
  const figures = pictures.map((png, index) => {
    const name = ["eager", "tuned"][index];
    const image = el("img", { src: `data:image/png;base64,${png}`, alt: `The worst sample, ${name}` });
    return el("figure", {}, image, el("figcaption", { class: "soft" }, name));
  });
  return pictures.length > 0 && el("div", {}, el("h3", {}, "The worst sample"), el("div", { class: "pictures" }, figures));
}

if (data.quality) {
  const { metric, score, samples, interval, at_least, message, trials } = data.quality;
  const evidence = interval ? ` on ${whole(samples)} samples (95%: ${intervalText(interval)})` : "";
  fill(byId("quality"), {}, [
    el("h2", {}, "Quality"),
    score !== null && el("p", {}, `${metric} is ${scoreText(score)}${evidence}, for at least ${scoreText(at_least)}.`),
    message && el("p", { class: "soft" }, message),
    trials.length > 0 && [
      qualityTable(data.quality),
      el("div", { class: "charts" }, qualityChart(data.quality), worstSample(data.pictures)),
    ],
  ]).hidden = false;
}
