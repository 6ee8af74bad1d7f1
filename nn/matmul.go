package nn

import (
	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/internal/core"
	"github.com/safednn/safednn/internal/errs"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/tensor"
)

// MatMul multiplies the matrices on the last two axes of a and b, as torch.matmul does. The axes before those broadcast,
// and a vector stands for one row as a and for one column as b. The operands have one float dtype and any strides,
// so a transpose is a Permute and costs nothing. The result is channels-first. It never uses TF32.
func MatMul(q cudnn.Queue, a, b *tensor.Tensor) *tensor.Tensor {
	c, full := checkMatMul(q, a, b)
	y := validatedOutput(c, op.Out, nil, withoutVectorAxes(full, a, b))
	if failed(y) {
		return y
	}
	return unlessFailed(q, nil, y, multiply(q, withVectorAxes(y, a, b), asLeft(a), asRight(b)))
}

// MatMulBackward returns the gradients of the operands of [MatMul], each summed over the axes along which it was broadcast.
func MatMulBackward(q cudnn.Queue, dy, a, b *tensor.Tensor) (da, db *tensor.Tensor) {
	c, full := checkMatMul(q, a, b)
	matching(c, op.DY, dy, withoutVectorAxes(full, a, b))
	left := c.New(op.DX, desc(a).Like(a.DType(), op.ChannelsFirst))
	db = public(c.New(op.DW, desc(b).Like(b.DType(), op.ChannelsFirst)))
	da = public(c.EndWith(left))
	if failed(da) {
		return da, da
	}
	dy = withVectorAxes(dy, a, b)
	err := multiplyAndSum(q, asLeft(da), dy, transposed(asRight(b)))
	if err == nil && b.Rank() == 2 {
		err = sumOuterProducts(q, db, asLeft(a), dy)
	} else if err == nil {
		err = multiplyAndSum(q, asRight(db), transposed(asLeft(a)), dy)
	}
	if err != nil {
		db.Free()
		db = unlessFailed(q, nil, da, err)
		return db, db
	}
	return da, db
}

// checkMatMul begins a call that only validates. It describes the result as if a vector were a matrix.
func checkMatMul(q cudnn.Queue, a, b *tensor.Tensor) (*core.Call, op.Desc) {
	c := core.Begin(q, op.MatMul, "matmul", "")
	first, second := float(c, op.A, a), float(c, op.B, b)
	switch {
	case !c.OK():
	case first.Rank == 0 || second.Rank == 0:
		c.Failf(errs.ErrShape, "the inputs are %v and %v, but each needs an axis: multiply by a scalar with nn.Mul", first.Dims(), second.Dims())
	case first.DType != second.DType:
		c.Failf(errs.ErrDType, "the inputs %v and %v are %v and %v: convert one with tensor.Cast", first.Dims(), second.Dims(), first.DType, second.DType)
	case a.Dim(-1) != asRight(b).Dim(-2):
		c.Failf(errs.ErrShape, "input %v has %d columns, but the second input %v has %d rows: they must match, so Permute one that is transposed",
			first.Dims(), a.Dim(-1), second.Dims(), asRight(b).Dim(-2))
	}
	if !c.OK() {
		return c, op.Desc{}
	}
	rank := max(first.Rank, second.Rank, 2)
	shape, other := ranked(*first, rank).Shape, ranked(*desc(asRight(b)), rank).Shape
	shape[rank-1] = other[rank-1]
	for axis, n := range other[:rank-2] {
		if shape[axis] == 1 {
			shape[axis] = n
		} else if n != 1 && n != shape[axis] {
			c.Failf(errs.ErrShape, "the inputs %v and %v do not broadcast: %d meets %d, but before the last two axes sizes must match or be 1",
				first.Dims(), second.Dims(), shape[axis], n)
		}
	}
	full, e := op.NewDesc(first.DType, op.ChannelsFirst, shape[:rank])
	c.Fail(e)
	return c, full
}

func withAxis(t *tensor.Tensor, axis int) *tensor.Tensor {
	return public(raw(t).View(desc(t).Insert(axis), 0))
}

// asLeft makes a vector a row.
func asLeft(t *tensor.Tensor) *tensor.Tensor {
	if t.Rank() == 1 {
		return withAxis(t, 0)
	}
	return t
}

// asRight makes a vector a column.
func asRight(t *tensor.Tensor) *tensor.Tensor {
	if t.Rank() == 1 {
		return withAxis(t, 1)
	}
	return t
}

// withoutVectorAxes drops the axes of a product that only asLeft and asRight gave it.
func withoutVectorAxes(full op.Desc, a, b *tensor.Tensor) op.Desc {
	if full.Present() && a.Rank() == 1 {
		full = withoutAxis(&full, full.Rank-2)
	}
	if full.Present() && b.Rank() == 1 {
		full = withoutAxis(&full, full.Rank-1)
	}
	return full
}

// withVectorAxes undoes withoutVectorAxes.
func withVectorAxes(y, a, b *tensor.Tensor) *tensor.Tensor {
	if b.Rank() == 1 {
		y = withAxis(y, y.Rank())
	}
	if a.Rank() == 1 {
		y = withAxis(y, y.Rank()-1)
	}
	return y
}

func transposed(t *tensor.Tensor) *tensor.Tensor {
	d := desc(t).Swap(t.Rank()-2, t.Rank()-1)
	return public(raw(t).View(d, 0))
}

// batchedLike returns a matrix operand, stretched to the leading axes of another.
func batchedLike(d, other *op.Desc) op.Desc {
	shape := *other
	copy(shape.Shape[other.Rank-2:], d.Shape[d.Rank-2:d.Rank])
	wide, _ := d.Broadcast(&shape)
	return wide
}

// withoutBatchOfOne gives a single, large, half-precision matrix just its two axes. Its product is then planned and tuned.
func withoutBatchOfOne(t *tensor.Tensor) *tensor.Tensor {
	const large = 1 << 16
	d := desc(t)
	if d.DType.Size() != 2 || d.Len() < large || d.Len() != t.Dim(-2)*t.Dim(-1) {
		return t
	}
	matrix := op.Dense(d.DType, op.ChannelsFirst, t.Dim(-2), t.Dim(-1))
	matrix.Align = d.Align
	copy(matrix.Strides[:], d.Strides[d.Rank-2:d.Rank])
	return public(raw(t).View(matrix, 0))
}

// multiply writes the product of checked matrices to the dense y. A plain weight is a convolution's, as in [Linear].
func multiply(q cudnn.Queue, y, a, b *tensor.Tensor) error {
	b = withoutBatchOfOne(b)
	if b.Rank() == 2 && a.IsContiguous(tensor.ChannelsFirst) && a.Len() > 0 && b.Len() > 0 {
		if weight := transposed(b); weight.IsContiguous(tensor.ChannelsFirst) {
			return rowProduct(core.Begin(q, op.ConvForward, "matmul", ""), a, weight, y).Run()
		}
		if b.IsContiguous(tensor.ChannelsFirst) {
			c := core.Begin(q, op.ConvData, "matmul", "")
			c.Set(op.Transposed, true)
			return rowProduct(c, y, b, a).Run()
		}
	}
	c := core.Begin(q, op.MatMul, "matmul", "")
	left, right, out := c.Use(op.A, raw(a)), c.Use(op.B, raw(b)), c.Use(op.Out, raw(y))
	if c.OK() {
		*left, *right = batchedLike(left, out), batchedLike(right, out)
	}
	return c.Run()
}

// multiplyAndSum is multiply for a y that may lack leading axes of the product, over which that is then summed.
func multiplyAndSum(q cudnn.Queue, y, a, b *tensor.Tensor) error {
	c, full := checkMatMul(q, a, b)
	if sums := ranked(*desc(y), full.Rank); c.OK() && sums.SameShape(&full) {
		if err := c.End(); err != nil {
			return err
		}
		return multiply(q, public(raw(y).View(sums, 0)), a, b)
	}
	terms := validatedOutput(c, op.Out, nil, full)
	defer terms.Free()
	if failed(terms) {
		return terms.Err()
	}
	if err := multiply(q, terms, a, b); err != nil {
		return err
	}
	c = core.Begin(q, op.Reduce, "matmul", "")
	c.Scalars[0] = 1
	c.Use(op.A, raw(terms))
	c.Operands[op.Out] = ranked(*c.Use(op.Out, raw(y)), full.Rank)
	return c.Run()
}

// sumOuterProducts writes the gradient of a plain weight, with no matrix for each sample in between.
func sumOuterProducts(q cudnn.Queue, db, a, dy *tensor.Tensor) error {
	if a.Len() == 0 || dy.Len() == 0 {
		return tensor.Fill(q, db, 0)
	}
	a, copied := rows(q, a)
	defer copied.Free()
	dy, copied = rows(q, dy)
	defer copied.Free()
	c := core.Begin(q, op.ConvWeight, "matmul", "")
	c.Set(op.Transposed, true)
	return rowProduct(c, dy, db, a).Run()
}
