package cpu

import (
	"iter"
	"math"

	"github.com/safednn/safednn/internal/cpu/simd"
	"github.com/safednn/safednn/internal/op"
)

// moments describes a set of values.
type moments struct {
	count, mean float64
	squares     float64 // the sum of the squared distances from the mean
}

// momentsOf overwrites the values.
func momentsOf(values []float64) moments {
	mean := simd.Sum(values) / float64(len(values))
	simd.Affine(values, values, 1, -mean)
	simd.Multiply(values, values, values)
	return moments{float64(len(values)), mean, simd.Sum(values)}
}

// merge adds another set by the formula of Chan et al., which never subtracts two large sums.
func (m *moments) merge(other moments) {
	count, delta := m.count+other.count, other.mean-m.mean
	m.squares += other.squares + m.count*other.count/count*delta*delta
	m.mean += delta * (other.count / count)
	m.count = count
}

// cell is the part of X that has one mean and one weight: a channel of a batch norm,
// or a channel of one sample of a group norm.
type cell struct {
	moments
	invStd, weight, bias float64
	dBias, dWeight       float64 // the sums of dy, and of dy times the normalized x
	offset, slope        float64 // what the statistics take from dx: a constant, and a multiple of the normalized x
}

func (c *cell) normalize(x float64) float64 { return (x - c.mean) * c.invStd }
func (c *cell) forward(x float64) float64   { return c.normalize(x)*c.weight + c.bias }

// take gives the cell the statistics of a set of values.
func (c *cell) take(m moments, epsilon float64) {
	c.moments, c.invStd = m, 1/math.Sqrt(m.squares/m.count+epsilon)
}

// norm is a batch norm or a group norm.
type norm struct {
	*op.Op
	x      *tensor
	open   *tensor // in a backward pass, positive where the ReLU was open; absent if X has to tell
	cells  []cell
	cellOf *tensor // X's shape, with the numbers of the cells as its offsets
	within axes    // the axes that stay in a cell
	group  int     // how many consecutive cells share their statistics
	live   bool    // whether the statistics come from X
}

// newNorm returns a norm with its parameters and statistics in place, or nil if there is no room for them.
// An empty X has no cells.
func newNorm(o *op.Op, s *scratch) *norm {
	x := operand(o, op.X)
	n := &norm{Op: o, x: x, cellOf: &tensor{}, within: allAxes &^ 0b10, group: 1, live: o.Has(op.Training)}
	n.open = operand(o, op.Y)
	if o.Has(op.Gradient) && o.Operands[op.Signs].Present() {
		values, ok := take[uint8](s, x.Len())
		if !ok {
			return nil
		}
		n.open = unpackSigns(operand(o, op.Signs), x, values)
	}
	channels := x.Shape[1]
	cells := channels
	n.cellOf.Strides[1] = 1
	if o.Kind == op.GroupNorm {
		n.within, n.group, n.live = allAxes&^0b11, max(channels/o.Groups, 1), true
		n.cellOf.Strides[0], cells = channels, x.Shape[0]*channels
	}
	if x.Len() == 0 {
		return n
	}
	var ok bool
	if n.cells, ok = take[cell](s, cells); !ok {
		return nil
	}
	w, bias := operand(o, op.W), operand(o, op.Bias)
	for i := range n.cells {
		n.cells[i].weight, n.cells[i].bias = w.getOr(i%channels, 1), bias.get(i%channels)
	}
	switch {
	case !n.live:
		mean, variance := operand(o, op.RunningMean), operand(o, op.RunningVar)
		for i := range n.cells {
			n.cells[i].mean, n.cells[i].invStd = mean.get(i), 1/math.Sqrt(variance.get(i)+o.Scalars[0])
		}
	case o.Has(op.Gradient) && (!o.Has(op.Check) || o.HasSums()):
		mean, invStd := operand(o, op.Mean), operand(o, op.InvStd)
		for i := range n.cells {
			n.cells[i].mean, n.cells[i].invStd = mean.get(i/n.group), invStd.get(i/n.group)
		}
	case o.HasSums():
		n.measureFromSums()
	default:
		n.measure()
	}
	return n
}

// measure gives each cell the statistics of its group.
func (n *norm) measure() {
	eachSlice(n.within, func(at offsets, rows iter.Seq[*row], buf *buffers) {
		var all moments
		for r := range rows {
			all.merge(momentsOf(load(buf[0][:], r[0])))
		}
		n.cells[at[1]].moments = all
	}, n.x, n.cellOf)
	for first := 0; first < len(n.cells); first += n.group {
		var all moments
		group := n.cells[first:][:n.group]
		for i := range group {
			all.merge(group[i].moments)
		}
		for i := range group {
			group[i].take(all, n.Scalars[0])
		}
	}
}

func normalize(o *op.Op, s *scratch) (refused *op.BadData) {
	n := newNorm(o, s)
	if n == nil {
		return nil
	}
	if n.live {
		refused = n.saveStatistics()
	}
	scaled := scalingOf(o)
	if o.Has(op.Deferred) {
		for i, c := range n.cells {
			scaled.put(i, c.invStd*c.weight, c.mean, c.bias)
		}
		return refused
	}
	eachRow(func(r *row, buf *buffers) {
		values, cells := load(buf[0][:], r[1]), n.cells
		at, step := r[2].at, r[2].step
		for i, x := range values {
			values[i] = cells[at+i*step].forward(x)
		}
		if r[3].present() {
			for i, v := range load(buf[1][:], r[3]) {
				values[i] += scaled.apply(v, at+i*step)
			}
		}
		activate(o.Fn, values)
		store(r[0], values, false)
	}, operand(o, op.Y), n.x, n.cellOf, operand(o, op.Residual))
	packSigns(operand(o, op.Signs), operand(o, op.Y))
	return refused
}

func (n *norm) saveStatistics() (refused *op.BadData) {
	state, momentum := operand(n.Op, op.State).memory, n.Scalars[1]
	batches := get[int64](state, 0) + 1
	set(state, 0, batches)
	if n.Has(op.Cumulative) {
		momentum = 1 / float64(batches)
	}
	if n.x.Len() == 0 {
		return nil
	}
	mean, invStd := operand(n.Op, op.Mean), operand(n.Op, op.InvStd)
	runningMean, runningVar := operand(n.Op, op.RunningMean), operand(n.Op, op.RunningVar)
	for i := range len(n.cells) / n.group {
		c := &n.cells[i*n.group]
		set(mean.memory, i, c.mean)
		set(invStd.memory, i, c.invStd)
		newMean := (1-momentum)*runningMean.get(i) + momentum*c.mean
		newVar := (1-momentum)*runningVar.get(i) + momentum*c.squares/(c.count-1)
		badMean := runningMean.present() && !op.Fits(runningMean.DType, newMean)
		switch {
		case !badMean && (!runningVar.present() || op.Fits(runningVar.DType, newVar)):
			set(runningMean.memory, i, newMean)
			set(runningVar.memory, i, newVar)
		case refused == nil:
			refused = &op.BadData{Position: int64(i), Value: op.ReportedBits(choose(badMean, newMean, newVar))}
		}
	}
	return refused
}

// upstream returns the tensors that inputs reads.
func (n *norm) upstream() []*tensor {
	return []*tensor{n.x, n.cellOf, operand(n.Op, op.DY), n.open}
}

// inputs returns a row of X, and of the gradient that passes the activation.
func (n *norm) inputs(r *row, buf *buffers) (x, dy []float64) {
	x, dy = load(buf[0][:], r[0]), load(buf[1][:], r[2])
	switch {
	case n.Fn != op.ReLU:
	case r[3].present():
		for i, y := range load(buf[2][:], r[3]) {
			dy[i] = choose(y > 0, dy[i], 0)
		}
	default:
		cells, at, step := n.cells, r[1].at, r[1].step
		for i, v := range x {
			dy[i] = choose(cells[at+i*step].forward(v) > 0, dy[i], 0)
		}
	}
	return x, dy
}

// sumGradients fills in the rest of each cell.
func (n *norm) sumGradients() {
	eachSlice(n.within, func(at offsets, rows iter.Seq[*row], buf *buffers) {
		c := &n.cells[at[1]]
		if n.HasSums() {
			plain, weighted := n.givenSums(at[1])
			c.dBias, c.dWeight = plain, (weighted-c.mean*plain)*c.invStd
			return
		}
		for r := range rows {
			x, dy := n.inputs(r, buf)
			var dBias, dWeight float64
			for i, g := range dy {
				dBias += g
				dWeight += g * c.normalize(x[i])
			}
			c.dBias, c.dWeight = c.dBias+dBias, c.dWeight+dWeight
		}
	}, n.upstream()...)
	for first := 0; n.live && first < len(n.cells); first += n.group {
		var offset, slope float64
		group, count := n.cells[first:][:n.group], float64(n.x.Len()/len(n.cells)*n.group)
		for _, c := range group {
			offset += c.weight * c.dBias / count
			slope += c.weight * c.dWeight / count
		}
		for i := range group {
			group[i].offset, group[i].slope = offset, slope
		}
	}
}

// backward returns dx. Fixed statistics take nothing from it, even where x is not finite.
func (c *cell) backward(x, dy float64, live bool) float64 {
	if !live {
		return dy * c.weight * c.invStd
	}
	return (dy*c.weight - c.offset - c.slope*c.normalize(x)) * c.invStd
}

func normalizeGradient(o *op.Op, s *scratch) {
	n := newNorm(o, s)
	if n == nil {
		return
	}
	if n.x.Len() > 0 {
		n.sumGradients()
	}
	dw, db, channels := operand(o, op.DW), operand(o, op.DBias), n.x.Shape[1]
	for channel := range channels {
		var dWeight, dBias float64
		for i := channel; i < len(n.cells); i += channels {
			dWeight, dBias = dWeight+n.cells[i].dWeight, dBias+n.cells[i].dBias
		}
		dw.put(channel, dWeight, o.Has(op.AccumulateDW))
		db.put(channel, dBias, o.Has(op.AccumulateDB))
	}
	if o.Has(op.Deferred) {
		n.deferGradient()
	}
	dx, dResidual := operand(o, op.DX), operand(o, op.DResidual)
	if !dx.present() && !dResidual.present() {
		return
	}
	eachRow(func(r *row, buf *buffers) {
		x, dy := n.inputs(r, buf)
		cells, at, step, live := n.cells, r[1].at, r[1].step, n.live
		for i, g := range dy {
			x[i] = cells[at+i*step].backward(x[i], g, live)
		}
		store(r[4], x, o.Has(op.Accumulate))
		store(r[5], dy, false)
	}, append(n.upstream(), dx, dResidual)...)
}
