// op.Softmax, its LOGARITHM, or the GRADIENT of either. If HELD is not 0, the rows of a forward pass are whole packs of V,
// and each lane keeps that many in registers.
#include "rows.cuh"

struct Params {
  uint64 rows, length;
  Rows in, out, dy;  // the GRADIENT's input is y
};

extern "C" __global__ void __launch_bounds__(THREADS) safednn_softmax(const GRID_CONSTANT Params p) {
  await_previous();
  const Team team = Team::mine();
  const Index row = Team::number(), n = row < p.rows ? p.length : 0;
  const Row in = p.in[row], out = p.out[row];
#if GRADIENT
  const Row dy = p.dy[row];
  Number sum = 0;
  for_lane(team, n, [&](Index i) { sum += LOGARITHM ? dy[i] : dy[i] * in[i]; });
  sum = team.sum(sum);
  for_lane(team, n, [&](Index i) { out.set(i, LOGARITHM ? dy[i] - exp(in[i]) * sum : in[i] * (dy[i] - sum)); });
#elif HELD
  Number values[HELD * V], top = minus_infinity<Number>(), sum = 0;
  const auto start = [&](int pack) { return (team.lane + pack * team.lanes) * V; };
#pragma unroll
  for (int pack = 0; pack < HELD; pack++) {
    const Pack<T, V> x = load_pack((const Pack<T, V>*)(n == 0 ? p.in.data : in.data + least<Index>(start(pack), n - V)));
#pragma unroll
    for (int j = 0; j < V; j++) values[pack * V + j] = widen(x.v[j]), top = greatest(top, widen(x.v[j]));
  }
  top = team.reduce(top, [](Number a, Number b) { return greatest(a, b); });
#pragma unroll
  for (int i = 0; i < HELD * V; i++) {
    const Number distance = shifted(values[i], top), power = exp(distance);
    values[i] = LOGARITHM ? distance : power;
    if (start(i / V) < n) sum += power;
  }
  sum = total_exponentials(team, sum, top);
  const Number norm = LOGARITHM ? log(sum) : 1 / sum;
#pragma unroll
  for (int pack = 0; pack < HELD; pack++) {
    Pack<T, V> y;
#pragma unroll
    for (int j = 0; j < V; j++) y.v[j] = narrow<T>(LOGARITHM ? values[pack * V + j] - norm : values[pack * V + j] * norm);
    if (start(pack) < n) store_pack((Pack<T, V>*)(out.data + start(pack)), y);
  }
#else
  const Number top = row_maximum(team, in, n), sum = row_exponentials(team, in, n, top);
  const Number norm = LOGARITHM ? log(sum) : 1 / sum;
  for_lane(team, n, [&](Index i) { out.set(i, LOGARITHM ? shifted(in[i], top) - norm : exp(shifted(in[i], top)) * norm); });
#endif
}
