// Package batchnorm is batch normalization of [N C] up to [N C D H W], with its gradients, a fused residual and ReLU,
// and folding into a convolution. Meanings and defaults are PyTorch's: a batch is normalized by its biased variance,
// and the running variance is unbiased.
//
// A [Layer] is for model code. It has no mode: [Layer.Forward] is inference, and [Layer.Train] is training.
// [Forward] and [Backward] are for frameworks: they write to the caller's tensors, and once a shape has its plan they
// make no Go allocation, given a [Config] that is built once.
//
// # Operands
//
// The input and the operands of its shape have one float dtype. Each is dense, in either layout and at any offset.
// Vectors over the channels have the input's dtype, or float32 with a half type. The output may be the input or the
// residual, and the gradient of either may be dy; no other output may overlap an operand.
//
// # Errors
//
// Every call is checked before anything runs, so a refused one changes nothing, the running statistics included.
// The order is: nil, freed and misplaced operands; dtypes; the settings; the input's shape; the other shapes; strides;
// overlap. The error is a [*cudnn.Error] with all the parameters, and a case for "safednn replay".
package batchnorm
