// Reading Prometheus' text format.

const SAMPLE = /^([\w:]+)(?:\{(.*)\})? (\S+)/s;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/gs;

export class Scrape {
  #samples = new Map(); // name -> [{labels, value}]; label values stay escaped

  constructor(text) {
    for (const line of text.split("\n")) {
      const [, name, inBraces = "", value] = SAMPLE.exec(line) ?? [];
      if (!name) continue;
      const labels = Object.fromEntries([...inBraces.matchAll(LABEL)].map((match) => match.slice(1)));
      if (!this.#samples.has(name)) this.#samples.set(name, []);
      this.#samples.get(name).push({ id: inBraces, labels, value: Number(value) });
    }
  }

  all(name) {
    return this.#samples.get(name) ?? [];
  }

  /** What each series of a counter has gained. One that fell has started again from zero. */
  since(earlier, name) {
    const before = new Map(earlier.all(name).map(({ id, value }) => [id, value]));
    return this.all(name).map(({ id, labels, value }) => {
      const gain = value - (before.get(id) ?? 0);
      return { labels, value: gain < 0 ? value : gain };
    });
  }
}

export const total = (samples) => samples.reduce((sum, sample) => sum + sample.value, 0);

/** From a histogram's buckets, interpolated as Prometheus does. Null if they are empty. */
export function quantile(buckets, share) {
  const counts = new Map();
  for (const { labels, value } of buckets) {
    const bound = labels.le === "+Inf" ? Infinity : Number(labels.le);
    counts.set(bound, (counts.get(bound) ?? 0) + value);
  }
  const rank = share * (counts.get(Infinity) ?? 0);
  if (!rank) return null;
  let [low, below] = [0, 0];
  for (const [high, count] of [...counts].sort(([a], [b]) => a - b)) {
    if (count >= rank) return high === Infinity ? low : low + ((high - low) * (rank - below)) / (count - below);
    [low, below] = [high, count];
  }
}
