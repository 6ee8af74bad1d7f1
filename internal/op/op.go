// Package op describes an operation as a plain value: a comparable [Key], which selects the plan,
// and the arguments of one call. The comments on the kinds are the contract that both back ends implement.
//
// Back ends may assume that an operation is valid, but not that it is non-empty, and that each operand
// is aligned to its element size and no more than Desc.Align says. Half types compute in float32.
// Every kind but the convolutions gives the same bits each time that it runs.
package op

import (
	"context"
	"hash/maphash"
	"math/bits"
)

// Slot is an operand's role.
type Slot uint8

// The operand slots. A kind's comment says which it uses; the rest are absent.
const (
	X Slot = iota
	W
	Y
	Bias
	Residual
	DX
	DW
	DY
	DBias
	DResidual
	RunningMean
	RunningVar
	Mean
	InvStd
	Index
	State
	Signs
	Sums // of each channel: see [Key.HasSums]
	Factor
	Term // of a norm's last step: see [Key.FinishesNorm]
	Finished
	FinishedSigns
	Scale // of a prologue: see [Key.HasPrologue]
	Shift
	Own   // gets a convolution's own result, before its [Epilogue]
	Extra // the first of the inputs of an [Epilogue]

	Slots = Extra + MaxExtras // the number of slots
)

// MaxExtras is the most inputs that an [Epilogue] adds to an operation.
const MaxExtras = 4

// The slots of [Map] and [Reduce].
const (
	A   = X
	B   = W
	C   = Bias
	Out = Y
)

// Flag is a set of switches.
type Flag uint32

// The switches. A kind's comment says which it reads.
const (
	Accumulate     Flag = 1 << iota // add to the output
	AccumulateDW                    // add to DW, in a kind with several gradients
	AccumulateDB                    // add to DBias, likewise
	Gradient                        // the backward pass of the kind
	Check                           // recompute samples of the result: see [Sample]
	Deterministic                   // only plans that give the same bits every time
	TF32                            // float32 products may be rounded to TF32
	Transposed                      // the caller sees a transposed convolution; it changes only reports
	Training                        // batch statistics
	Cumulative                      // running statistics are a plain average
	Adaptive                        // pooling windows follow from the two shapes
	CountPadding                    // an average divides by the window with its padding
	AlignCorners                    // PyTorch's align_corners
	Logarithm                       // log-softmax
	Averaged                        // a loss is a mean, not a sum
	Nesterov                        // Nesterov momentum
	Decoupled                       // AdamW's weight decay
	OneAxis                         // a layer norm is over Axis alone
	Antialias                       // a filter widens where an axis shrinks
	ExcludeOutside                  // a filter ignores what lies past the input
	Slices                          // a gather's index takes whole slices
	Centred                         // a box is its centre and sizes
	InPlace                         // a convolution's Residual is its OwnOutput; the planner sets it
	WideGrads                       // an update's gradients have the dtype Accumulator(ItemType)
	Beside                          // in a graph, later work need not wait for this External, until one with Rejoins
	Rejoins                         // in a graph, this External waits for those with Beside
	Deferred                        // a batch norm leaves its result to the reader
	OnlyNorm                        // a convolution only finishes its norm
	OnlySums                        // a convolution has stored its result, and what its Sums add is left
	Rectified                       // a prologue ends with a ReLU
)

// Window is the geometry of a convolution, a pooling or a padding. It always has three spatial axes:
// an operand with fewer uses the last ones (see [Desc.Volume]), and the others keep the values of [Unit].
type Window struct {
	Kernel, Stride, Dilation, Pad, PadEnd [3]int
}

// Unit is the window that changes nothing.
var Unit = Window{Kernel: [3]int{1, 1, 1}, Stride: [3]int{1, 1, 1}, Dilation: [3]int{1, 1, 1}}

// Key is all that selects a plan.
type Key struct {
	Operands [Slots]Desc
	Epilogue Epilogue
	Window
	Groups int
	Axis   int
	Items  int // len(Op.List)
	Flags  Flag
	Kind   Kind
	Fn     Fn
	// ItemType is the dtype of Item.Value and, without WideGrads, of Item.Grad.
	ItemType DType
}

var hashSeed = maphash.MakeSeed()

// Hash is equal for equal keys, within a process. It is quicker than a map's own, as it skips absent operands.
func (k *Key) Hash() uint64 {
	hash := maphash.Comparable(hashSeed, k.Epilogue)
	mix := func(a, b int) {
		high, low := bits.Mul64(hash^uint64(a), 0x9e3779b97f4a7c15^uint64(b))
		hash = high ^ low
	}
	for s := range k.Operands {
		if d := &k.Operands[s]; d.Present() {
			mix(s<<8|d.Rank, int(d.DType)<<8|int(d.Align))
			for axis := range d.Rank {
				mix(d.Shape[axis], d.Strides[axis])
			}
		}
	}
	for i := range k.Kernel {
		mix(k.Kernel[i], k.Stride[i]<<32^k.Dilation[i])
		mix(k.Pad[i], k.PadEnd[i])
	}
	mix(k.Groups, k.Axis)
	mix(k.Items<<32|int(k.Flags), int(k.Kind)<<16|int(k.Fn)<<8|int(k.ItemType))
	return hash
}

// GradType returns the dtype of Item.Grad.
func (k *Key) GradType() DType {
	if k.Has(WideGrads) {
		return Accumulator(k.ItemType)
	}
	return k.ItemType
}

// Has reports whether a flag is set.
func (k *Key) Has(f Flag) bool { return k.Flags&f != 0 }

// Set turns a flag on or off.
func (k *Key) Set(f Flag, on bool) { k.Flags = k.Flags.with(f, on) }

func (flags Flag) with(f Flag, on bool) Flag {
	if on {
		return flags | f
	}
	return flags &^ f
}

// Args are the values of one call.
type Args struct {
	Ptr     [Slots]uintptr
	Scalars [6]float64 // S0 to S5 in the kinds' comments
	Seed    uint64
	Tag     int64  // for [BadData], if the operation reports any
	Title   string // the operator as users know it, such as "conv2d"
	Name    string // the layer's name or the caller's label
	Site    Site
	Fused   []Origin // the calls that the graph's passes merged into this one, itself included; or nil
	// Strand, from 1, suggests that a graph run the operation beside its neighbours of other strands.
	Strand uint8
}

// MaxStrands is the highest [Args.Strand].
const MaxStrands = 6

// Origin is a call as its caller knows it.
type Origin struct {
	Title, Name string
	Site        Site
}

// Op is one call.
type Op struct {
	Key
	Args
	List []Item
	// Caller, if it is set, ends the call's waits, and its work on the CPU. It is no part of a captured operation.
	Caller context.Context
}

// Context returns the Caller, or one that never ends. The Op may be nil.
func (o *Op) Context() context.Context {
	if o == nil || o.Caller == nil {
		return context.Background()
	}
	return o.Caller
}

// NoteInPlace sets a convolution's flag [InPlace] from its addresses.
func (o *Op) NoteInPlace() {
	if o.Kind.IsConv() {
		o.Set(InPlace, o.Operands[Residual].Present() && o.Ptr[Residual] == o.Ptr[o.OwnOutput()])
	}
}

// MaxItems is the longest list that one operation takes. It fits CUDA's 4 KiB of kernel parameters.
const MaxItems = 64

// Item is one parameter in a list operation. Its arrays hold Len elements each, in one order.
// Master, First and Second have the dtype Accumulator(ItemType); those not in use are zero.
type Item struct {
	Value, Grad   uintptr
	Master        uintptr // if set, it is updated and Value gets it rounded; where it does not round to Value, Value is read instead
	First, Second uintptr // momentum, or Adam's two moments
	Step          uintptr // one int64: the updates made so far
	Len           int
	Name          string // for reports
}

// BadData is a stream's report of a value that an operation refused. The first one stays until the
// next wait, and while it stands the guards stop [SGD] and [Adam]. Kernels write it, so its layout is fixed.
type BadData struct {
	Tag      int64 // identifies the operation; zero while there is no report, and written last
	Position int64 // of the element, in logical row-major order
	Value    int64 // the label or index; for a value that is not finite, its bits as a float64
	Limit    int64 // the number of classes or rows
}

// Sample is one output value beside its recomputation in float64. Kernels write it, so its layout is fixed.
//
// A convolution or [BatchNorm] with the flag Check changes none of its operands, which hold the result of an
// earlier run. It writes Axis samples to the operand Index, a dense float64 [Axis 4].
// The earlier run of an accumulating operation is given Residual (for a batch norm: nothing) as the old output.
//
// For a convolution, sample i is of the output element at [SamplePosition](i, Axis, n, Seed).
// Scale is the root of the sum of the squares of all terms, bias and residual included.
//
// For a batch norm, Axis is a multiple of [SamplesPerChannel], and group g takes the channel
// SamplePosition(g, Axis/SamplesPerChannel, C, Seed). Its statistics and sums are recomputed from X and DY.
// Its first two samples are of Mean and InvStd in a training forward pass, and of DW and DBias in a backward pass
// (all zero where that operand is absent). The others are of Y, or of DX, at SamplePosition(i, SamplesPerChannel-2,
// values per channel, Seed+g). A wrong bit in Signs makes Got NaN.
// Scale is the size against which rounding errors in that value should be judged.
//
// Want leaves out an [Epilogue]. To fetch its inputs, a [Scan] with the flag Check takes Axis samples as its State,
// and writes the element of X at each one's Position to Index, a dense float64 [Axis].
type Sample struct {
	Position  float64 // in logical row-major order
	Got, Want float64
	Scale     float64
}

// SamplesPerChannel is the number of samples that a batch norm's check takes from one channel.
const SamplesPerChannel = 256

// SamplePosition returns where sample i of count falls among n elements. All are covered if count >= n.
// Otherwise a sixteenth are the first elements, a sixteenth the last, and the rest fall at random,
// one in each of equal strata, so that a contiguous block of two strata is never missed.
func SamplePosition(i, count, n int, seed uint64) int {
	edge := count / 16
	switch {
	case count >= n:
		return i % n
	case i < edge:
		return i
	case i < 2*edge:
		return n - 1 - (i - edge)
	}
	stratum, strata := i-2*edge, count-2*edge
	start, end := stratum*n/strata, (stratum+1)*n/strata
	r := Philox(seed, uint64(i), 0)
	return start + int((uint64(r[1])<<32|uint64(r[0]))%uint64(end-start))
}

// Philox returns block (low, high) of the Philox4x32-10 generator of Salmon et al., 2011.
func Philox(seed, low, high uint64) [4]uint32 {
	c := [4]uint32{uint32(low), uint32(low >> 32), uint32(high), uint32(high >> 32)}
	k0, k1 := uint32(seed), uint32(seed>>32)
	for range 10 {
		p0, p1 := 0xD2511F53*uint64(c[0]), 0xCD9E8D57*uint64(c[2])
		c = [4]uint32{uint32(p1>>32) ^ c[1] ^ k0, uint32(p1), uint32(p0>>32) ^ c[3] ^ k1, uint32(p0)}
		k0, k1 = k0+0x9E3779B9, k1+0xBB67AE85
	}
	return c
}
