package op

// Kind is a family of operations. Its comment says what it computes, and its row of the table lists its operands.
type Kind uint8

const (
	// Map computes Out = Fn(A, B, C) element by element, or adds it to Out with Accumulate.
	// The operands have one shape and any strides (zero to broadcast) and dtypes. Out may be the same view as an input.
	// [Instruction.Number] is the type in which it computes. Conversion to an integer truncates and saturates, and NaN
	// gives 0. Conversion to Bool gives true for all but 0.
	Map Kind = iota + 1

	// Reduce computes Out = S0 * the sum of Fn(A, B, C), or adds it to Out with Accumulate. A, B and C are as in Map.
	// Out is a float tensor of the same rank and any strides, with size 1 on the axes that are summed.
	Reduce

	// Random fills Out (float, any strides) from r = Philox(Seed, i, 0), where i is the logical row-major index.
	// With u = (r[0]+0.5)/2^32 and v = (r[1]+0.5)/2^32, computed in float64, Fn Uniform gives S0 + (S1-S0)*u
	// and Fn Normal gives S0 + S1*sqrt(-2 ln u)*cos(2 pi v). With State, as in Dropout, r = Philox(seed, i, count).
	Random

	// Dropout zeroes elements of X with probability S0 < 1 and scales the rest by 1/(1-S0), giving Y. State is
	// int64 [2]: a seed and a call count, which it only reads. The element at logical index i is kept if
	// Philox(seed, i/4, count)[i%4] >= S0 * 2^32. Any strides.
	Dropout

	// Scan looks for NaN and infinities in X (float, any strides). With Index, an int64 [1], it stores the lowest
	// logical index of one there, or -1. Without, it reports one as [BadData].
	Scan

	// ConvForward computes Y = Fn(conv(X, W) + Bias + Residual); Fn is Identity or ReLU.
	//
	// In all three convolution kinds X is [N C spatial], W is [K C/Groups kernel] and Y is [N K spatial], with one
	// to three spatial axes and one float dtype. Y at o meets X at o*Stride - Pad + tap*Dilation, and is zero
	// outside X; the sizes need not agree with PadEnd. Each is dense in either layout. Bias, a dense vector over the
	// output's channels, and Residual, of the output's shape in either layout, are optional, and Residual may be the
	// output's own view. With Accumulate the result is added to the output, and there is no Residual or ReLU.
	// ConvForward alone may have a prologue: see [Key.HasPrologue].
	ConvForward
	// ConvData is the transpose of ConvForward in X: it writes X from Y and W, with the same extras.
	ConvData
	// ConvWeight is the transpose of ConvForward in W: it writes W from X and Y. It has no Bias or ReLU.
	ConvWeight

	// BatchNorm computes Y = Fn((X - mean) * invstd * W + Bias + Residual); Fn is Identity or ReLU.
	// X is [N C] with up to three spatial axes. It and the operands of its shape have one float dtype and are each
	// dense in either layout; Y may be the same view as X or Residual. W, Bias and Residual are optional.
	// W, Bias, DW, DBias, RunningMean and RunningVar are dense [C], each of X's dtype or its Accumulator.
	// S0 is epsilon and S1 the momentum.
	//
	// Without Training the statistics are RunningMean and RunningVar. With it they are the batch's (at least two
	// values per channel), accurate even when the mean is 10,000 times the deviation. They are stored in Mean and
	// InvStd (optional, dense [C], Accumulator) and blended into RunningMean and RunningVar (optional, unbiased).
	// State, an optional int64 count of batches, is incremented, and with Cumulative the momentum is 1/count.
	// An empty X changes only State. A channel whose new running statistics would not be finite keeps both the old ones,
	// and is reported as [BadData].
	//
	// With Gradient it reads DY, X, W, and Mean and InvStd (Training) or the running statistics, and writes those of
	// DX, DW, DBias and DResidual that are present. Accumulate applies to DX, AccumulateDW to DW and AccumulateDB to
	// DBias. With ReLU, DY counts only where Y > 0; if Y is absent there was no residual, and it is recomputed with Bias.
	// DX or DResidual may be the same view as DY.
	//
	// Signs can stand in for Y there, at a sixteenth of its size. It is dense uint8, and bit i%8 of byte i/8 is set where
	// the element at offset i in X's layout has Y > 0. A forward pass can write it
	// if each of its large operands [Desc.HasHalfVectors].
	//
	// In training a convolution may supply Sums: see [Key.HasSums]. With Deferred there is no Y, Residual or ReLU. It
	// writes Scale and Shift instead, dense float32 [C] and [2C]. Shift has a centre and an offset for each channel, and
	// (X - centre)*Scale + offset is the result, which a large mean then costs no accuracy. A Pool can read those with
	// X, and a norm in training with its Residual. That tensor [Desc.HasHalfVectors]. In a backward pass
	// they take the place of DX, and have a row for DY and one for X. A convolution can read either: see [Key.FinishesNorm].
	BatchNorm

	// GroupNorm normalizes X over each sample's Groups groups of channels, then applies the optional W and Bias.
	// Operands and S0 are as in BatchNorm, with no Residual, ReLU or running statistics; Mean and InvStd are [N Groups].
	// With Gradient it writes those of DX, DW and DBias that are present.
	// With an epilogue, Y may have any strides.
	GroupNorm

	// LayerNorm normalizes X over the axes from Axis on, or with OneAxis over that one, then applies the optional W and
	// Bias. They and their gradients are dense, of the shape of those axes and of X's dtype or its Accumulator. The other
	// operands have X's shape, its float dtype and any strides, and Y may be the same view as X. S0 is epsilon.
	// With Gradient it finds the statistics again, and writes those of DX, DW and DBias that are present.
	LayerNorm

	// Pool computes Y from X ([N C] and one to three spatial axes, one float dtype, any strides) as PyTorch does;
	// Fn is Max or Average. Y's shape already reflects ceil_mode. It reads Window (Pad equals PadEnd), Adaptive and
	// CountPadding. With Gradient it writes DX from DY, and for Max reads X; the first maximum takes the gradient.
	//
	// A Max that [Key.HasSmallWindows] may write Index, uint8 of Y's shape: which tap of its window, in row-major order,
	// each maximum is. The gradient then reads that in place of X. With Index it may also have a deferred norm's Scale and
	// Shift, and then pools that result, with Rectified its ReLU, rounded to X's dtype.
	Pool

	// Resample computes Y from X (as in Pool) with one of the resampling Fns. Nearest and Linear are PyTorch's
	// interpolate given an output size, and Linear reads AlignCorners. Reflect, Replicate and Circular pad by Window.Pad.
	// With Gradient it writes DX from DY.
	Resample

	// Interpolate is the general form of Resample's Nearest and Linear, and also has Cubic. No spatial axis is empty.
	// S0 to S2 are the steps: each axis's inputs for one output. Output i lies at (i+S4)*step - S4.
	// Nearest adds S3 and rounds down or, if S3 is 0, rounds down i*step in float32, as PyTorch does. Cubic has the
	// coefficient S3. With Antialias a step, then at most inputs/(outputs-0.5), widens the filter if it is above 1.
	// The weights are made to sum to 1, and those past the ends go to the last input or, with ExcludeOutside, to none.
	Interpolate

	// MatMul computes Out, the products of the matrices on the last two axes of A and B. The three have one float dtype,
	// the same leading axes and any strides.
	MatMul

	// Product multiplies X out over the axes on which Y has size 1 (one float dtype, any strides).
	// With Gradient it writes DX from X and DY.
	Product

	// TopK orders X (numbers, any strides) along Axis, and writes the first few values to Y and their positions to the
	// int64 Index. Either may be absent. Fn is Max (falling) or Min (rising), which put NaN first, or Ascending, which
	// puts it last. Equal values keep their order.
	TopK

	// Gather copies elements of X (any dtype) to Y, from the places on Axis that the integers in Index give. Index has Y's
	// shape or, with Slices, that of the axes of Y that replace Axis. All have any strides. A negative index counts from
	// the end. One out of range gives zero and is reported as [BadData]. With Gradient it writes the float DX from DY.
	Gather

	// Suppress is non-maximum suppression of each list along the last axis of Scores. Boxes has a further axis of two
	// opposite corners or, with Centred, a centre and sizes. Both have one float dtype, and compute in its Accumulator.
	// In the order of a TopK with Max, a box is kept if it scores above S1 (unless that is NaN), and has an IoU above S0
	// with no kept box of its class in the optional Classes. Kept gets their positions while there is room, and then -1;
	// Count gets how many it holds. Both are int64.
	Suppress

	// Softmax computes Y from X (one float dtype, any strides) along Axis; it reads Logarithm.
	// With Gradient it writes DX from Y and DY.
	Softmax

	// CrossEntropy takes logits X ([N C] and any further axes) and integer labels Index (X's shape without C), both
	// with any strides. It writes the loss to Y (one element, Accumulator) and, if DX is present, its gradient.
	// The loss is a sum or, with Averaged, PyTorch's mean. W, optional and dense [C], weights classes. Labels equal to
	// S0 are ignored, and S1 is the label smoothing. Any other label outside [0, C) is ignored and reported as [BadData].
	// DY, optional, is one value of Y's dtype, by which DX is multiplied before it is rounded.
	CrossEntropy

	// Embedding copies rows of W (dense [V D]) to Y (dense, Index's shape and D) by the integers in Index (any strides).
	// An index outside [0, V) gives zeros and is reported as [BadData]. With Gradient it adds the rows of DY (any
	// strides) to DW (dense), except those whose index is S0 or out of range.
	Embedding

	// ScaleGrads multiplies every Item.Grad by S0, and stores zeros if that is 0. With State, a float64 sum of
	// squares, the factor is min(1, S0 / (sqrt(State) + 1e-6)), and a gradient that is not finite stays so.
	ScaleGrads
	// SumSquares writes the sum of the squares of every Item.Grad to State (one float64), or adds it with Accumulate.
	SumSquares
	// SGD is PyTorch's update of every item, and increments its Step. State is one float64, the learning rate.
	// S0 is the weight decay, S1 the momentum and S2 the dampening. It reads Nesterov.
	// Index, one int64, is the verdict of its guard: unless that is 0, nothing changes.
	// W, optional, is one float32: the scale of the loss, by which it divides each gradient.
	SGD
	// Adam is like SGD. S0 is the weight decay, S1 and S2 the betas and S3 epsilon. It reads Decoupled.
	Adam
	// GuardSGD takes what SGD does, and writes only Index: 1 if the update would leave a weight or a moment that is not
	// finite, or if a [BadData] stands, and otherwise 0. With Accumulate a 1 stays, and ends it. It reports the first such
	// element as BadData, with its item's number as the Position and one of the causes such as [BadGradient] as the Limit.
	GuardSGD
	// GuardAdam is the same for Adam.
	GuardAdam
	// MovingAverage sets every Item.First to S0 times itself plus 1-S0 times the weight, or where Step is 0 to the weight,
	// and increments Step. The weight is Master if there is one, and otherwise Value. Index is as for [SGD].
	MovingAverage

	// Excite computes Y ([N K], and spatial axes of size 1) from the means of X's planes, through the layer W and Bias,
	// the function Fn and the layer SecondW and SecondBias. It is the gate of a squeeze-and-excitation block.
	// Only the graph's passes make it and Expand, where the table takes them: for a half type, channels-last, and an
	// epilogue with no inputs. The results of Fn and of the second layer are rounded, and those before them need not be.
	// X may also be float32.
	Excite
	// Expand computes Y from X through the 1×1 convolution W and Bias, the function Fn, and the depthwise convolution
	// SecondW and SecondBias, which reads Window. W may be absent, and then so are Bias and Fn. Mean is optional: see
	// [Key.MeanShares]. The mean of each of its planes is that of Y's, after the epilogue, and nothing more is promised.
	Expand
	// FeedForward computes Y, of X's shape, through the same two layers and Fn at each position, and adds the optional
	// Residual. With NormW and NormBias it begins with a layer norm over the channels, whose epsilon is S0. It rounds as
	// Excite does. Y may be the same view as X or Residual. Among GPUs only sm_90 runs it.
	FeedForward

	// External is work that a back end records but does not lower: a transfer, a user's kernel or a graph.
	External
)

// Fn selects the function within a kind. Those of Map and Reduce are rows of a table: see [Function].
type Fn uint8

// The functions of the remaining kinds.
const (
	Uniform Fn = iota + firstOfOtherKinds
	Normal
	Max
	Average
	Nearest
	Linear
	Reflect
	Replicate
	Circular
	Cubic
	Min
	Ascending
)

// IsConv reports whether k is one of the three convolution passes.
func (k Kind) IsConv() bool { return k >= ConvForward && k <= ConvWeight }

// Output returns the slot of the main result of a forward pass.
func (k Kind) Output() Slot {
	switch k {
	case ConvData:
		return X
	case ConvWeight:
		return W
	default:
		return Y
	}
}

// Terms returns the length of the longest sum behind one output of a convolution.
func (k *Key) Terms() int {
	w, y := &k.Operands[W], &k.Operands[Y]
	switch k.Kind {
	case ConvData:
		return w.Len() / max(w.Shape[1]*k.Groups, 1)
	case ConvWeight:
		return y.Len() / max(y.Shape[1], 1)
	default:
		return w.Len() / max(w.Shape[0], 1)
	}
}

// Products returns the number of multiplications in a convolution.
func (k *Key) Products() float64 {
	w := &k.Operands[W]
	return float64(k.Operands[Y].Len()) * float64(w.Len()/max(w.Shape[0], 1))
}
