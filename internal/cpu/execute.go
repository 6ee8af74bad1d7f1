package cpu

import (
	"runtime"

	"github.com/safednn/safednn/internal/op"
)

// Execute runs a valid operation on host memory. If bad.Tag is zero and the operation refuses a value,
// it fills in bad, with tag as its Tag.
//
// The caller keeps the operands alive, and off goroutine stacks, which move. Calls may run at once,
// and give the same bits whatever the scheduling or GOMAXPROCS.
func Execute(o *op.Op, bad *op.BadData, tag int64) { execute(o, bad, tag, new(scratch)) }

func execute(o *op.Op, bad *op.BadData, tag int64, s *scratch) {
	if len(o.List) == 0 && o.Idle() {
		return
	}
	var refused *op.BadData
	switch o.Kind {
	case op.Map:
		mapElements(o)
	case op.Reduce:
		reduce(o)
	case op.Random:
		random(o)
	case op.Dropout:
		dropout(o)
	case op.Scan:
		if o.Has(op.Check) {
			readAtSamples(o)
		} else {
			refused = scan(o)
		}
	case op.ConvForward, op.ConvData, op.ConvWeight:
		bare, ok := bareConv(o, s)
		switch {
		case !ok:
			return
		case o.Has(op.Check):
			checkConv(bare)
			if o.FinishesNorm() {
				checkFinished(o)
			}
		case !o.Has(op.OnlySums | op.OnlyNorm):
			convolve(bare)
		}
		if o.HasSums() && !o.Has(op.Check|op.OnlyNorm) {
			sumOutput(o)
		}
		runtime.KeepAlive(s)
	case op.BatchNorm, op.GroupNorm:
		switch {
		case o.Has(op.Check):
			checkBatchNorm(o, s)
		case o.Has(op.Gradient):
			normalizeGradient(o, s)
		default:
			refused = normalize(o, s)
		}
	case op.LayerNorm:
		layerNorm(o, s)
	case op.Pool:
		slide(o, s, poolReach)
	case op.Resample:
		slide(o, s, resampleReach)
	case op.Interpolate:
		interpolate(o, s)
	case op.MatMul:
		matMul(o)
	case op.Product:
		multiplyOut(o)
	case op.TopK:
		topK(o, s)
	case op.Gather:
		if o.Has(op.Gradient) {
			gatherGradient(o, s)
		} else {
			refused = gatherElements(o)
		}
	case op.Suppress:
		if o.Operands[op.Boxes].DType == op.Float64 {
			suppress[float64](o, s)
		} else {
			suppress[float32](o, s)
		}
	case op.Softmax:
		softmax(o)
	case op.CrossEntropy:
		refused = crossEntropy(o)
	case op.Embedding:
		if o.Has(op.Gradient) {
			embedGradient(o, s)
		} else {
			refused = embed(o)
		}
	case op.ScaleGrads:
		scaleGrads(o)
	case op.SumSquares:
		sumSquares(o)
	case op.SGD:
		optimize(o, sgd)
	case op.Adam:
		optimize(o, adam)
	case op.GuardSGD:
		refused = guard(o, sgd, bad.Tag != 0)
	case op.MovingAverage:
		movingAverage(o)
	case op.GuardAdam:
		refused = guard(o, adam, bad.Tag != 0)
	case op.Excite:
		excite(o, s)
	case op.FeedForward:
		feedForward(o, s)
	case op.Expand:
		expand(o, s) // with its epilogue, which comes before the means
		return
	case op.External: // its submitter does the work
	}
	if o.Epilogue.Present() && o.Kind != op.Map && !o.Has(op.Check) {
		applyEpilogue(o)
	}
	if refused != nil && bad.Tag == 0 {
		*bad = *refused
		bad.Tag = tag
	}
}
