// Package conv is convolution in one, two and three dimensions, plain and transposed, with its gradients.
// Shapes, defaults and initial weights are PyTorch's.
//
// A [Layer] is for model code: it owns its parameters, makes its output in the caller's scope, and on failure returns
// a tensor that carries the error. [Forward] and [Backward] are for frameworks: they write to the caller's tensors,
// and once a shape has its plan they make no Go allocation, given a [Config] that is built once.
//
// # Operands
//
// The input is [N C spatial]. All operands have one float dtype and are on the queue's device. Each is dense, in
// either layout and at any offset; other views are refused, never copied. The batch may be empty. An output may
// overlap no other operand, except that it may be the residual.
//
// # Errors
//
// Every call is checked before anything runs, so a refused one changes nothing. The order is: nil, freed and
// misplaced operands; dtypes; the weight's shape and the settings; the input's shape; the other shapes; strides;
// overlap. The error is a [*cudnn.Error] with all the parameters, and a case for "safednn replay".
package conv
