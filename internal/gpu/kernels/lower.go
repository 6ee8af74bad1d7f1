package kernels

import (
	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/op"
)

// Lower returns the general lowering of any valid operation.
func (l *Library) Lower(k *op.Key) (Lowered, error) {
	b := l.newBuilder("direct kernel")
	b.lower(k)
	return b.finish()
}

func (b *builder) lower(k *op.Key) {
	switch k.Kind {
	case op.ConvForward, op.ConvData, op.ConvWeight:
		b.conv(k)
	case op.BatchNorm:
		b.batchNorm(k)
	case op.GroupNorm:
		b.groupNorm(k)
	case op.Map:
		b.mapElements(k)
	case op.Reduce:
		b.reduce(k, scalar(0))
	case op.Random:
		b.random(k)
	case op.Dropout:
		b.dropout(k)
	case op.Scan:
		b.scan(k, op.X, 0, 0.0, optionalOperand(k, op.Index))
	case op.Pool:
		b.pool(k)
	case op.Resample:
		b.resample(k)
	case op.Softmax:
		b.softmax(k)
	case op.CrossEntropy:
		b.crossEntropy(k)
	case op.Embedding:
		b.embedding(k)
	case op.ScaleGrads, op.SumSquares, op.SGD, op.Adam:
		b.list(k)
	default:
		b.fail("no kernel runs operations of kind %d", k.Kind)
	}
}

// Specialized lists kernels for one exact convolution, the most promising first.
func (l *Library) Specialized(k *op.Key) []Variant {
	if !k.Kind.IsConv() {
		return nil
	}
	return l.specializedConv(k)
}

// Mark returns a step that stores value at a device address.
func (l *Library) Mark(address uintptr, value uint32) (driver.Step, error) {
	return l.control("safednn_mark", uint64(address), uint64(value))
}

// Delay returns a step that keeps the stream busy for a time.
func (l *Library) Delay(micros int) (driver.Step, error) {
	return l.control("safednn_delay", max(micros, 0)*1000)
}

func (l *Library) control(name string, args ...any) (driver.Step, error) {
	b := l.newBuilder(name)
	b.launch(launch{file: "control.cu", name: name, grid: dim{1}, block: dim{1}}, args...)
	lowered, err := b.finish()
	if err != nil {
		return driver.Step{}, err
	}
	return lowered.Steps[0], nil
}
