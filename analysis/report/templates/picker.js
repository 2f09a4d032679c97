(() => {
  const data = JSON.parse(document.getElementById("picker-data").textContent);
  const size = data.tokens.length;
  const margin = { left: 190, top: 60 };
  const labels = { size: 24, room: 138 };
  let pointed = null;
  const pick = (name) => document.getElementById(`pick-${name}`);
  const bytes = (text) => Uint8Array.from(atob(text), (c) => c.charCodeAt(0));
  for (const { observed, predicted, fitted } of Object.values(data.conditions)) {
    for (const packed of [observed, predicted, ...fitted].filter(Boolean)) {
      packed.cells = bytes(packed.cells);
      packed.tops = new Float32Array(bytes(packed.tops).buffer);
    }
  }
  const positions = data.tokens.map((_, position) => position);

  function fill(name, options) {
    const kept = Math.min(Math.max(pick(name).selectedIndex, 0), options.length - 1);
    pick(name).replaceChildren(...options.map((text) => new Option(text)));
    pick(name).selectedIndex = kept;
  }

  // Each map is a function of (query, key); null marks a cell that the role does not score.
  function current() {
    const condition = data.conditions[pick("condition").value];
    const prompt = pick("prompt").selectedIndex;
    const reader = ({ cells, tops, queries = positions }, count, index) => (query, key) => {
      const row = (prompt * count + index) * queries.length + queries.indexOf(query);
      return (cells[row * size + key] / 255) * tops[row];
    };
    const head = [data.heads.length, pick("head").selectedIndex];
    const observed = reader(condition.observed, ...head);
    const shares = reader(condition.predicted, data.roles.length, pick("role").selectedIndex);
    const scored = positions.map((query) => positions.some((key) => shares(query, key) > 0));
    const fitted = condition.fitted[pick("role").selectedIndex];
    // A role says how a row is shared out, and not what a ReLU row adds up to.
    const totals = positions.map((query) =>
      data.normalised ? 1 : positions.reduce((sum, key) => sum + observed(query, key), 0));
    const role = fitted ? reader(fitted, ...head) : (query, key) => totals[query] * shares(query, key);
    const largest = (queries) => Math.max(0, ...queries.map((query) =>
      Math.max(...positions.map((key) => observed(query, key)))));
    const darkest = (fitted && largest(fitted.queries)) || (!data.normalised && largest(positions)) || 1;
    const known = (query, key) => (fitted ? shares(query, key) > 0 : scored[query]);
    const values = condition.values[prompt];
    return {
      labels: data.tokens.map((name, i) =>
        values && values[i].length === 1 ? `${name} ${values[i][0].toFixed(2).padStart(5)}` : name),
      darkest,
      digits: Math.max(2, 1 - Math.floor(Math.log10(darkest))),
      fitted: Boolean(fitted),
      observed,
      predicted: (query, key) => (known(query, key) ? role(query, key) : null),
      difference: (query, key) => (known(query, key) ? observed(query, key) - role(query, key) : null),
    };
  }

  function colour(value, darkest, signed) {
    if (value === null) return "#eceef1";
    const full = !signed ? [24, 32, 84] : value > 0 ? [169, 55, 59] : [35, 105, 189];
    return `rgb(${full.map((part) => 255 + (part - 255) * Math.min(1, Math.abs(value) / darkest))})`;
  }

  const cellSize = (canvas) => (canvas.width - margin.left - 10) / size;

  function paint(name, view) {
    const canvas = document.getElementById(`map-${name}`);
    const pen = canvas.getContext("2d");
    const cell = cellSize(canvas);
    pen.clearRect(0, 0, canvas.width, canvas.height);
    for (let query = 0; query < size; query++) {
      for (let key = 0; key < size; key++) {
        pen.fillStyle = colour(view[name](query, key), view.darkest, name === "difference");
        pen.fillRect(margin.left + key * cell, margin.top + query * cell, cell + 0.5, cell + 0.5);
      }
    }
    pen.strokeStyle = "#9aa5b1";
    pen.strokeRect(margin.left, margin.top, size * cell, size * cell);
    pen.fillStyle = "#1f2933";
    pen.textBaseline = "middle";
    pen.textAlign = "center";
    pen.font = "40px sans-serif";
    const side = size * cell;
    const title = {
      predicted: view.fitted ? "predicted, as fitted to this head" : name,
      observed: `observed in ${pick("head").value}`,
      difference: "observed − predicted",
    }[name];
    pen.fillText(title, margin.left + side / 2, 28);
    const upright = (text, x, y, room) => {
      pen.save();
      pen.translate(x, y);
      pen.rotate(-Math.PI / 2);
      pen.fillText(text, 0, 0, room);
      pen.restore();
    };
    const foot = margin.top + side + labels.room + 30;
    pen.font = "32px sans-serif";
    upright("query", 18, margin.top + side / 2, side);
    pen.fillText("key", margin.left + side / 2, foot);
    paintScale(pen, foot + 40, side, view, name === "difference");
    pen.textAlign = "right";
    pen.font = `${labels.size}px monospace`;
    for (let i = size - 1; i >= 0; i -= Math.ceil(labels.size / cell)) {
      pen.fillText(view.labels[i], margin.left - 8, margin.top + (i + 0.5) * cell, labels.room);
      upright(view.labels[i], margin.left + (i + 0.5) * cell, margin.top + side + 8, labels.room);
    }
  }

  function paintScale(pen, top, side, view, signed) {
    const [left, width, low] = [margin.left + side / 6, (2 * side) / 3, signed ? -view.darkest : 0];
    const at = (share) => low + share * (view.darkest - low);
    for (const share of [0, 0.5, 1]) {
      pen.fillText(at(share).toFixed(view.digits), left + share * width, top + 58);
    }
    pen.save();
    for (let x = 0; x < width; x += 4) {
      pen.fillStyle = colour(at(x / width), view.darkest, signed);
      pen.fillRect(left + x, top, Math.min(5, width - x), 28);
    }
    pen.strokeRect(left, top, width, 28);
    pen.restore();
  }

  function draw() {
    fill("prompt", data.conditions[pick("condition").value].prompts);
    const view = current();
    for (const name of ["predicted", "observed", "difference"]) paint(name, view);
    read(view);
  }

  function read(view) {
    if (!pointed) return;
    const { query, key } = pointed;
    const predicted = view.predicted(query, key)?.toFixed(view.digits) ?? "nothing";
    pick("cell").textContent = `${view.labels[query]} → ${view.labels[key]} in ${pick("head").value}: ` +
      `observed ${view.observed(query, key).toFixed(view.digits)}, predicted ${predicted}`;
  }

  function point(event) {
    const scale = event.target.width / event.target.clientWidth;
    const key = Math.floor((event.offsetX * scale - margin.left) / cellSize(event.target));
    const query = Math.floor((event.offsetY * scale - margin.top) / cellSize(event.target));
    if (Math.min(key, query) < 0 || Math.max(key, query) >= size) return;
    pointed = { query, key };
    read(current());
  }

  fill("condition", Object.keys(data.conditions));
  fill("head", data.heads);
  fill("role", data.roles);
  for (const [name, value] of Object.entries(data.start)) pick(name).value = value;
  // A mean over prompts washes out attention that depends on content, so start at one prompt.
  fill("prompt", data.conditions[pick("condition").value].prompts);
  if (data.by_content[pick("role").selectedIndex]) pick("prompt").selectedIndex = 1;
  for (const select of document.querySelectorAll(".controls select")) select.onchange = draw;
  for (const canvas of document.querySelectorAll(".maps canvas")) canvas.onmousemove = point;
  for (const button of document.querySelectorAll("button[data-pick]")) {
    button.onclick = () => {
      const select = pick(button.dataset.pick);
      select.selectedIndex = (select.selectedIndex + Number(button.dataset.step) + select.length) % select.length;
      draw();
    };
  }
  // A browser may put the controls back as they were, without saying that they changed.
  addEventListener("pageshow", draw);
  draw();
})();
