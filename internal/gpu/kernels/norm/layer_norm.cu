// op.LayerNorm, or its GRADIENT. A team takes a row, in packs of V. Each lane keeps its HELD packs in registers, so that
// the row is read once; if HELD is 0 the row is too long for that, and each pass reads it again.
// With SUMS, which needs HELD, a block takes rows in turn and sums the parameters' gradients on the way.
// The weight has the type TW and its gradient TDW. The bias and its gradient have the type TB.
#include "index.cuh"
#if !GRADIENT
#include "epilogue.cuh"
#endif

typedef Acc<T> Number;

// Matrix is an operand as rows of packs. A parameter has the same row everywhere.
template <class E> struct Matrix {
  E* data;
  Walk rows, columns;

  DEVICE Pack<E, V>* at(Index row_start, Index pack) const {
    return (Pack<E, V>*)(data + (row_start + (V > 1 ? pack * V : columns(pack))));
  }
};

// Statistics are a row's. The mean is in two parts, as one Number cannot hold it if it is far larger than the deviation.
struct alignas(16) Statistics {
  Number mean, residue, invstd, unused;

  DEVICE Number normalize(T x) const { return (widen(x) - mean - residue) * invstd; }
};

struct Pair {
  Number a, b;
};

struct Params {
  uint64 rows, packs;
  double eps, share;  // the latter is one over the length of a row
  Matrix<T> x, out, dy;
  Matrix<TW> weight;
  Matrix<TB> bias;
  Statistics* statistics;  // if not null, it gets those of each row
  Pair* partials;          // with SUMS: [length blocks]
#if !GRADIENT
  fused::Epilogue epilogue;  // if it has steps, out has no gaps
#endif
};

// team_sum adds by shuffles if the team lies within a warp.
DEVICE Pair team_sum(const Team& team, Pair v) {
  if (team.lanes * team.gap > 32) return team.reduce(v, [](Pair p, Pair q) { return Pair{p.a + q.a, p.b + q.b}; });
#pragma unroll
  for (uint32 step = 1; step < 32; step *= 2) {
    if (step >= team.lanes) break;
    v.a += __shfl_xor_sync(0xffffffffu, v.a, step * team.gap);
    v.b += __shfl_xor_sync(0xffffffffu, v.b, step * team.gap);
  }
  return v;
}

// Lane is one thread's share of a row.
struct Lane {
  Team team;
  Index row, packs;  // a lane past the last row has no packs

  // each calls visit with the number of a pack within the lane, and within the row.
  template <class Visit> DEVICE void each(Visit visit) const {
#if HELD
#pragma unroll
    for (int k = 0; k < HELD; k++)
      if (team.lane + k * team.lanes < packs) visit(k, team.lane + k * team.lanes);
#else
#pragma unroll 4
    for (Index i = team.lane; i < packs; i += team.lanes) visit(0, i);
#endif
  }
};

// Input is a lane's packs of an operand. One that is absent has a fixed value everywhere.
template <class E> struct Input {
  const Matrix<E>& matrix;
  Index start;
  Pack<E, V> missing, held[HELD ? HELD : 1];

  DEVICE Input(const Matrix<E>& m, const Lane& lane, Index row_start, float fixed = 0) : matrix(m), start(row_start) {
#pragma unroll
    for (int j = 0; j < V; j++) missing.v[j] = narrow<E>(fixed);
#pragma unroll
    for (int k = 0; k < HELD; k++) held[k] = missing;
    if (HELD && matrix.data) lane.each([&](int k, Index i) { held[k] = load_pack(matrix.at(start, i)); });
  }

  DEVICE Pack<E, V> operator()(int k, Index i) const { return HELD ? held[k] : matrix.data ? load_pack(matrix.at(start, i)) : missing; }
};

DEVICE Statistics measure(const Params& p, const Lane& lane, const Input<T>& x) {
  Number sum = 0;
  lane.each([&](int k, Index i) {
    const Pack<T, V> values = x(k, i);
#pragma unroll
    for (int j = 0; j < V; j++) sum += widen(values.v[j]);
  });
  const Number share = p.share, mean = team_sum(lane.team, {sum, 0}).a * share;
  Pair sums = {};
  lane.each([&](int k, Index i) {
    const Pack<T, V> values = x(k, i);
#pragma unroll
    for (int j = 0; j < V; j++) {
      const Number distance = widen(values.v[j]) - mean;
      sums.a += distance, sums.b += distance * distance;
    }
  });
  sums = team_sum(lane.team, sums);
  const Number residue = sums.a * share;
  return {mean, residue, rsqrt(relu(sums.b * share - residue * residue) + (Number)p.eps), 0};
}

#if !GRADIENT
extern "C" __global__ void __launch_bounds__(THREADS) safednn_layer_norm(const GRID_CONSTANT Params p) {
  await_previous();
  const Index row = Team::number();
  const Lane lane = {Team::mine(), row, row < p.rows ? (Index)p.packs : 0};
  const Input<T> x(p.x, lane, p.x.rows(row));
  const Index out_start = p.out.rows(row);
  const Input<TW> weight(p.weight, lane, 0, 1);
  const Input<TB> bias(p.bias, lane, 0);
  const Statistics s = measure(p, lane, x);
  lane.each([&](int k, Index i) {
    Pack<T, V> values = x(k, i);
    const Pack<TW, V> w = weight(k, i);
    const Pack<TB, V> b = bias(k, i);
    Pack<T, V>* to = p.out.at(out_start, i);
    const auto inputs = p.epilogue.load<V>((T*)to - p.out.data);
#pragma unroll
    for (int j = 0; j < V; j++) values.v[j] = narrow<T>(s.normalize(values.v[j]) * widen(w.v[j]) + widen(b.v[j]));
    store_pack(to, p.epilogue.apply(inputs, values));
  });
}
#else
// Columns is a lane's share of the parameters' gradients.
typedef Pair Columns[SUMS ? HELD : 1][V];

DEVICE void differentiate(const Params& p, Index row, Columns& columns) {
  const Lane lane = {Team::mine(), row, row < p.rows ? (Index)p.packs : 0};
  const Input<T> x(p.x, lane, p.x.rows(row)), dy(p.dy, lane, p.dy.rows(row));
  const Input<TW> weight(p.weight, lane, 0, 1);
  const Index out_start = p.out.rows(row);
  const Statistics s = measure(p, lane, x);
  if (p.statistics && row < p.rows && lane.team.lane == 0) p.statistics[row] = s;
  if (!SUMS && !p.out.data) return;
  Pair sums = {};
  lane.each([&](int k, Index i) {
    const Pack<T, V> values = x(k, i), g = dy(k, i);
    const Pack<TW, V> w = weight(k, i);
#pragma unroll
    for (int j = 0; j < V; j++) {
      const Number weighted = widen(g.v[j]) * widen(w.v[j]), normal = s.normalize(values.v[j]);
      sums.a += weighted, sums.b += weighted * normal;
      if (SUMS) columns[k][j].a += widen(g.v[j]) * normal, columns[k][j].b += widen(g.v[j]);
    }
  });
  if (!p.out.data) return;
  sums = team_sum(lane.team, sums);
  const Number offset = sums.a * (Number)p.share, slope = sums.b * (Number)p.share;
  lane.each([&](int k, Index i) {
    Pack<T, V> values = x(k, i);
    const Pack<T, V> g = dy(k, i);
    const Pack<TW, V> w = weight(k, i);
#pragma unroll
    for (int j = 0; j < V; j++)
      values.v[j] = narrow<T>((widen(g.v[j]) * widen(w.v[j]) - offset - slope * s.normalize(values.v[j])) * s.invstd);
    store_pack(p.out.at(out_start, i), values);
  });
}

// store_columns adds up the block's teams, which lie along z, as its share of the partial sums.
DEVICE void store_columns(const Params& p, const Columns& columns) {
  __shared__ Pair held[V][THREADS + 1];
  const uint32 lanes = blockDim.y, teams = blockDim.z;
#pragma unroll
  for (int k = 0; k < HELD; k++) {
    __syncthreads();
#pragma unroll
    for (int j = 0; j < V; j++) held[j][Team::thread()] = columns[k][j];
    __syncthreads();
    for (uint32 i = Team::thread(); i < lanes * V && k * lanes + i / V < p.packs; i += lanes * teams) {
      Pair total = {};
#pragma unroll 4
      for (uint32 team = 0; team < teams; team++) {
        const Pair part = held[i % V][team * lanes + i / V];
        total.a += part.a, total.b += part.b;
      }
      p.partials[(uint64)(k * lanes * V + i) * gridDim.x + blockIdx.x] = total;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) safednn_layer_norm_gradient(const GRID_CONSTANT Params p) {
  await_previous();
  Columns columns = {};
  if constexpr (SUMS) {
#pragma unroll 1
    for (uint64 first = (uint64)blockIdx.x * blockDim.z; first < p.rows; first += (uint64)gridDim.x * blockDim.z)
      differentiate(p, first + threadIdx.z, columns);
    store_columns(p, columns);
  } else {
    differentiate(p, Team::number(), columns);
  }
}

struct Sums {
  uint64 rows, packs, shares;
  uint64 add_weight, add_bias;
  Matrix<T> x, dy;
  const Statistics* statistics;
  Pair* partials;  // [length shares]
  TDW* dweight;
  TB* dbias;
};

// Without SUMS, a team sums a pack of columns for the parameters' gradients. The blocks along y take turns at the rows.
extern "C" __global__ void __launch_bounds__(THREADS) safednn_layer_norm_sums(const GRID_CONSTANT Sums p) {
  await_previous();
  const Team team = Team::mine();
  const Index pack = Team::number(), rows = pack < p.packs ? p.rows : 0;
  Pair sums[V] = {};
#pragma unroll 4
  for (Index row = blockIdx.y * team.lanes + team.lane; row < rows; row += gridDim.y * team.lanes) {
    const Pack<T, V> values = load_pack(p.x.at(p.x.rows(row), pack)), g = load_pack(p.dy.at(p.dy.rows(row), pack));
    const Statistics s = p.statistics[row];
#pragma unroll
    for (int j = 0; j < V; j++) sums[j].a += widen(g.v[j]) * s.normalize(values.v[j]), sums[j].b += widen(g.v[j]);
  }
#pragma unroll
  for (int j = 0; j < V; j++) {
    const Pair total = team_sum(team, sums[j]);
    if (pack < p.packs && team.lane == 0) p.partials[(pack * V + j) * p.shares + blockIdx.y] = total;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) safednn_layer_norm_finish(const GRID_CONSTANT Sums p) {
  await_previous();
  const Team team = Team::mine();
  const Index column = Team::number();
  const bool valid = column < p.packs * V;
  Pair total = {};
#pragma unroll 4
  for (uint32 i = team.lane; valid && i < p.shares; i += team.lanes) {
    const Pair part = p.partials[column * p.shares + i];
    total.a += part.a, total.b += part.b;
  }
  total = team_sum(team, total);
  if (!valid || team.lane != 0) return;
  if (p.dweight) p.dweight[column] = narrow<TDW>(p.add_weight ? widen(p.dweight[column]) + total.a : total.a);
  if (p.dbias) p.dbias[column] = narrow<TB>(p.add_bias ? widen(p.dbias[column]) + total.b : total.b);
}
#endif
