// The operands of a convolution that takes the last step of a batch norm: see op.Key.FinishesNorm. T is the element type.
#pragma once
#include "common.cuh"

struct Finishing {
  const float *scale, *shift;
  const T* term;
  T* result;
  uint8* signs;
};
