package plan

import (
	"fmt"
	"slices"

	"github.com/safednn/safednn/internal/op"
)

const (
	// MaxElements is the most that an operand may have for cuDNN. Past it most engines refuse, and the rest are slow.
	MaxElements = 1<<31 - 1
	maxPieces   = 256
)

// Split cuts a convolution into pieces that run one after another.
type Split struct {
	Axis int `json:"axis"` // of Y: 0 for the batch, 1 for the groups, or a spatial one
	Size int `json:"size"` // samples, groups or outputs in a piece
}

// Largest returns the elements of a convolution's largest operand.
func Largest(k *op.Key) int {
	return max(k.Operands[op.X].Len(), k.Operands[op.Y].Len(), k.Operands[op.W].Len())
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }

func extent(k *op.Key, axis int) int {
	if axis == 1 {
		return k.Groups
	}
	return k.Operands[op.Y].Shape[axis]
}

// ChooseSplit returns the fewest pieces that cuDNN can index, and that leave room within the limit for their own
// copies and for an engine's. A piece that is still too large is split again, along the next axis.
func ChooseSplit(k *op.Key, limit int64) (Split, bool) {
	var copies int64
	for _, s := range []op.Slot{op.X, op.Y} {
		d := &k.Operands[s]
		copies += int64(d.Bytes() / max(d.Shape[1], 1) * ceilDiv(d.Shape[1], 8) * 8)
	}
	for axis := range k.Operands[op.Y].Rank {
		n := extent(k, axis)
		if n < 2 || k.Products() == 0 {
			continue
		}
		share := max(limit/int64(2+min(axis, 1)), 1)
		pieces := max(2, ceilDiv(Largest(k), MaxElements/4*3), int(copies/share)+1)
		return Split{axis, ceilDiv(n, min(pieces, n))}, pieces <= maxPieces
	}
	return Split{}, false
}

// piece returns the key and operands of the part from start on, with the operands' own strides.
func (s Split) piece(k *op.Key, start int) (op.Key, operands) {
	part, on, n := *k, operandsOf(k), min(s.Size, extent(k, s.Axis)-start)
	out := k.Kind.Output()
	// cut narrows an operand, and what is added to it.
	cut := func(slot op.Slot, axis, start, n int) {
		on[slot] = on[slot].narrow(axis, start, n)
		if slot == out && on[op.Residual].Present() {
			on[op.Residual] = on[op.Residual].narrow(axis, start, n)
		}
		for _, vectors := range []op.Slot{op.Scale, op.Shift} {
			if slot == op.X && on[vectors].Present() {
				on[vectors] = on[vectors].narrow(axis, start, n)
			}
		}
		if slot == out && axis == 1 && on[op.Bias].Present() {
			on[op.Bias] = on[op.Bias].narrow(0, start, n)
		}
	}
	switch s.Axis {
	case 0:
		cut(op.X, 0, start, n)
		cut(op.Y, 0, start, n)
	case 1:
		in, filters := on[op.X].Shape[1]/k.Groups, on[op.Y].Shape[1]/k.Groups
		cut(op.X, 1, start*in, n*in)
		cut(op.Y, 1, start*filters, n*filters)
		cut(op.W, 0, start*filters, n*filters)
		part.Groups = n
	default:
		axis, size := s.Axis+3-on[op.Y].Rank, on[op.X].Shape[s.Axis]
		stride, reach, end := k.Stride[axis], span(k, axis), start+n
		at := func(output int) int { return output*stride - k.Pad[axis] }
		from, to := at(start), at(end-1)+reach
		if k.Kind == op.ConvData {
			// The pieces of X are written, so they must not overlap: each reads every output that reaches it.
			to = at(end)
			if end == extent(k, s.Axis) {
				to = size
			}
			start = max(0, start-(reach-1)/stride)
		}
		from, to = min(max(from, 0), size), min(max(to, 0), size)
		part.Pad[axis], part.PadEnd[axis] = max(from-at(start), 0), max(at(end-1)+reach-to, 0)
		cut(op.X, s.Axis, from, to-from)
		cut(op.Y, s.Axis, start, end-start)
	}
	return part, on
}

// Assemble joins the pieces of k, which leave its epilogue to a last step.
// solve returns the plan of each distinct piece, given the bytes already taken.
func (b *Builder) Assemble(k *op.Key, s Split, solve func(piece *op.Key, taken int64) (*Plan, error)) (*Plan, error) {
	a, out := assembly{kernels: b.Kernels}, k.Kind.Output()
	var total view // where the pieces of one weight gradient are summed, in full precision
	if w := &k.Operands[op.W]; k.Kind == op.ConvWeight && s.Axis != 1 {
		total = a.reserve(w.Like(op.Accumulator(w.DType), w.Layout()))
	}
	var solved []*Plan
	a.finishNorm(*k)
	base, bare := a.used, new(new(k.AfterNorm()).WithoutSums()).WithoutEpilogue()
	for start := 0; start < extent(k, s.Axis) && a.err == nil; start += s.Size {
		a.used = base
		part, on := s.piece(&bare, start)
		on[out].at.Slot = operandOf(k, k.OwnOutput()).at.Slot
		on.readFinished(k)
		target := on[out]
		if target.Len() == 0 {
			continue
		}
		for slot, v := range on {
			if v.Present() && (!part.Fits(op.Slot(slot), &v.Desc) || op.Slot(slot) == out && total.Present()) {
				on[slot] = a.reserve(v.Like(v.DType, op.ChannelsLast))
				if op.Slot(slot) != out {
					a.copy(on[slot], v)
				}
			}
		}
		staged := on[out] != target
		part = on.describe(part)
		part.Set(op.Accumulate, k.Has(op.Accumulate) && !staged)
		part.Set(op.InPlace, k.Has(op.InPlace) && !staged)

		i := slices.IndexFunc(solved, func(c *Plan) bool { return c.Key == part })
		if i < 0 {
			c, err := solve(&part, a.used)
			if err != nil {
				a.err = err
				break
			}
			i, solved = len(solved), append(solved, c)
		}
		a.embed(solved[i].Code.Steps(), solved[i].Workspace, &on)
		if total.Present() {
			a.sum(total, op.Identity, start > 0, on[out])
		} else if staged {
			a.sum(target, op.Identity, k.Has(op.Accumulate), on[out])
		}
	}
	if total.Present() {
		a.sum(operandOf(k, out), op.Identity, k.Has(op.Accumulate), total)
	}
	a.epilogue(k)
	a.sums(*k)
	if a.err != nil {
		b.Discard(solved...)
		return nil, a.err
	}
	whole := a.finish(k, fmt.Sprintf("%s: %s", s.Describe(k), solved[0].Name), Recipe{Split: &s})
	for _, c := range solved {
		whole.Recipe.Pieces = append(whole.Recipe.Pieces, c.Recipe)
		whole.Engines, whole.frees = append(whole.Engines, c.Engines...), append(whole.frees, c.frees...)
	}
	return whole, nil
}

// Describe returns the start of the plan's name.
func (s Split) Describe(k *op.Key) string {
	along := [...]string{"the batch", "the groups", "axis 2", "axis 3", "axis 4"}[s.Axis]
	return fmt.Sprintf("%d pieces along %s", ceilDiv(extent(k, s.Axis), s.Size), along)
}
