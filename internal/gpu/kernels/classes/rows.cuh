// Operands of the type T as rows along one axis. A team takes a row, and reads it again from the cache for each pass.
#pragma once
#include "index.cuh"

typedef Acc<T> Number;

struct Row {
  T* data;
  Index stride;

  DEVICE Number operator[](Index i) const { return widen(data[i * stride]); }
  DEVICE void set(Index i, Number v) const { data[i * stride] = narrow<T>(v); }
};

struct Rows {
  T* data;
  uint64 stride;
  Walk walk;

  DEVICE Row operator[](Index row) const { return {data + walk(row), (Index)stride}; }
};

// for_lane visits a lane's share of a row of n elements.
template <class Visit> DEVICE void for_lane(const Team& team, Index n, Visit visit) {
#pragma unroll 4
  for (Index i = team.lane; i < n; i += team.lanes) visit(i);
}

DEVICE Number row_maximum(const Team& team, const Row& x, Index n) {
  Number top = minus_infinity<Number>();
  for_lane(team, n, [&](Index i) { top = greatest(top, x[i]); });
  return team.reduce(top, [](Number a, Number b) { return greatest(a, b); });
}

// shifted is x less its row's maximum. A maximum of +Inf gives 0 like any other.
DEVICE Number shifted(Number x, Number top) { return x == top && top > 0 ? 0 : x - top; }

// total_exponentials adds up the lanes' sums. It is NaN if +Inf comes twice, as there is then no limit.
DEVICE Number total_exponentials(const Team& team, Number sum, Number top) {
  sum = team.sum(sum);
  return sum > 1 ? sum + (top - top) : sum;
}

DEVICE Number row_exponentials(const Team& team, const Row& x, Index n, Number top) {
  Number sum = 0;
  for_lane(team, n, [&](Index i) { sum += exp(shifted(x[i], top)); });
  return total_exponentials(team, sum, top);
}
