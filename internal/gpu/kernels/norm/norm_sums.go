package norm

import (
	"slices"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

// LongestSum is the most terms that a thread may add in float32, above which it loses accuracy.
const LongestSum = 512

// Sums is what a convolution's kernel needs to add up its output itself: the host's half of jit/sums.cuh, which shows how.
type Sums struct {
	Fields jit.Fields // of a sums::Operands
	norm   norm
}

// BeginSums reserves that many partial sums for each channel of a convolution's output. With none, Finish adds no step.
func BeginSums(b *jit.Builder, k *op.Key, shares int) Sums {
	n := ofOutput(b, k)
	n.channels, n.shares = n.key.Operands[op.X].Shape[1], shares
	n.partials = n.reservePairs(n.channels * shares)
	return Sums{norm: n, Fields: jit.Fields{"partials", n.partials, "shares", shares,
		"factor", jit.OptionalOperand(k, op.Factor), "signs", jit.OptionalOperand(k, op.Signs)}}
}

// Finish adds the step that turns the partial sums into the operand [op.Sums].
func (s Sums) Finish() {
	if n := &s.norm; n.shares > 0 {
		n.merge("totals", n.channels, n.shares, n.types())
	}
}

// GivesSums reports whether a lowering of a convolution writes its [op.Sums].
func GivesSums(l jit.Lowered) bool { return slices.Contains(l.Kernels, "safednn_norm_totals") }

// SumOutput lowers what a convolution's [op.Sums] add to it, as a pass over the result that it has stored.
func SumOutput(b *jit.Builder, k *op.Key) {
	n := ofOutput(b, k)
	n.normTiling = tileNorm(n.key, 1, n.key.Operands[op.X].Shape[1], b.Info.Multiprocessors)
	n.partials = n.reservePairs(n.channels * n.shares)
	b.Redirect(map[op.Slot]driver.Arg{op.X: jit.Operand(k.Kind.Output()), op.DY: jit.Operand(op.Factor)}, func() {
		n.pass("output", jit.Defines{"T": n.dtype, "GATED": n.has(op.Signs)})
	})
	Sums{norm: n}.Finish()
}

// ofOutput returns the norm whose X is a convolution's output.
func ofOutput(b *jit.Builder, k *op.Key) norm {
	seen := &op.Key{Kind: op.BatchNorm}
	seen.Operands[op.X], seen.Operands[op.Signs], seen.Operands[op.Sums] = k.Operands[k.Kind.Output()], k.Operands[op.Signs], k.Operands[op.Sums]
	return norm{Builder: b, key: seen, dtype: seen.Operands[op.X].DType, dy: op.DY}
}
