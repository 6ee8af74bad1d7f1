// The function between the two layers of an op.Excite or an op.Expand. ACTIVATION is its formula, and T the element type.
#pragma once
#include "epilogue.cuh"

namespace fused {

DEVICE T activate(float a) {
  typedef float N;
  typedef T Stored;
  return narrow<T>((N)(ACTIVATION));
}

}  // namespace fused
