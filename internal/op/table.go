package op

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/safednn/safednn/internal/errs"
)

// Access is what an operation does with an operand. Ordering between streams, capture, aliasing, versions and the
// graph's passes all take it from the table, and none guesses it.
type Access uint8

// The accesses. The zero value is for an operand that takes no part.
const (
	Read   Access = 1 << iota // its values matter, and stay
	Write                     // every element is stored, and the old values do not matter
	Update = Read | Write
)

// Reads reports whether the old values matter.
func (a Access) Reads() bool { return a&Read != 0 }

// Writes reports whether the values may change.
func (a Access) Writes() bool { return a&Write != 0 }

// Strides says how an operand may lie in memory.
type Strides uint8

// The rules for strides.
const (
	AnyStrides  Strides = iota
	DenseEither         // dense, channels-first or channels-last
	RowMajor            // dense and channels-first
)

// operation is a row of the table.
type operation struct {
	name string
	fns  func(Fn) bool // the functions that it takes

	forward  signature
	training signature // in place of forward with the flag Training, if it differs
	deferred signature // likewise, with the flag Deferred
	gradient signature // with the flag Gradient: what the backward pass needs of the forward one, and what it gives

	// shapes is the rule for the operands' shapes, beyond which of them must be present.
	shapes func(*Key) bool
	// inPlace reports whether an output may be the very view that an input is. If nil, none may.
	inPlace func(out, in Slot) bool
	// reports tells whether it can refuse data on the device, as [BadData]. If nil, it cannot.
	reports func(*Key) bool
	// epilogue is set if the forward pass takes an [Epilogue].
	epilogue bool
}

// signature lists the operands of one pass. The others must be absent.
type signature [Slots]operand

type operand struct {
	access   Access
	optional bool
	strides  Strides
	adds     Flag // with this flag the result is added to it, which makes a write an update
}

func reads(s Strides) operand   { return operand{access: Read, strides: s} }
func writes(s Strides) operand  { return operand{access: Write, strides: s} }
func updates(s Strides) operand { return operand{access: Update, strides: s} }

func (o operand) orAbsent() operand {
	o.optional = true
	return o
}

func (o operand) addsWith(f Flag) operand {
	o.adds = f
	return o
}

func oneOf(fns ...Fn) func(Fn) bool { return func(fn Fn) bool { return slices.Contains(fns, fn) } }

// table describes every kind. The rows are in the files table_*.go, one for each family.
var table = [...]*operation{
	Map:           &mapRow,
	Reduce:        &reduceRow,
	Random:        &randomRow,
	Dropout:       &dropoutRow,
	Scan:          &scanRow,
	ConvForward:   &convForwardRow,
	ConvData:      &convDataRow,
	ConvWeight:    &convWeightRow,
	BatchNorm:     &batchNormRow,
	GroupNorm:     &groupNormRow,
	LayerNorm:     &layerNormRow,
	Pool:          &poolRow,
	Resample:      &resampleRow,
	Interpolate:   &interpolateRow,
	MatMul:        &matMulRow,
	Product:       &productRow,
	TopK:          &topKRow,
	Gather:        &gatherRow,
	Suppress:      &suppressRow,
	Softmax:       &softmaxRow,
	CrossEntropy:  &crossEntropyRow,
	Embedding:     &embeddingRow,
	ScaleGrads:    &scaleGradsRow,
	SumSquares:    &sumSquaresRow,
	SGD:           &sgdRow,
	GuardSGD:      &guardSGDRow,
	GuardAdam:     &guardAdamRow,
	MovingAverage: &movingAverageRow,
	Adam:          &adamRow,
	Excite:        &exciteRow,
	Expand:        &expandRow,
	FeedForward:   &feedForwardRow,
	External:      &externalRow,
}

// unknownRow has no operands and takes no function, so that nothing of its kind passes [Key.Verify].
var unknownRow = operation{fns: oneOf()}

// externalRow serves transfers, and calls that only validate an operator of several steps.
var externalRow = operation{
	name: "external",
	fns:  func(Fn) bool { return true },
	forward: func() (all signature) {
		for s := range Scale {
			all[s] = reads(AnyStrides).orAbsent()
		}
		all[Y].access, all[DX].access = Write, Write
		return all
	}(),
	shapes: func(*Key) bool { return true },
}

func (k Kind) row() *operation {
	if int(k) >= len(table) || table[k] == nil {
		return &unknownRow
	}
	return table[k]
}

// String returns the kind's name in the table.
func (k Kind) String() string {
	if name := k.row().name; name != "" {
		return name
	}
	return fmt.Sprintf("kind %d", uint8(k))
}

func (k *Key) signature() *signature { return k.Kind.signature(k.Flags) }

func (k Kind) signature(flags Flag) *signature {
	switch row := k.row(); {
	case flags&Gradient != 0:
		return &row.gradient
	case flags&Deferred != 0:
		return &row.deferred
	case flags&Training != 0 && row.training[X].access != 0:
		return &row.training
	default:
		return &row.forward
	}
}

// Access returns what the operation does with a slot, if there is an operand in it.
func (k *Key) Access(s Slot) Access { return k.Kind.access(k.Flags, s) }

func (k Kind) access(flags Flag, s Slot) Access {
	switch {
	case flags&Check != 0 && s == Index:
		return Write
	case flags&Check != 0, s >= Extra:
		return Read
	}
	o := &k.signature(flags)[s]
	if flags&o.adds != 0 {
		return Update
	}
	return o.access
}

// Writes reports whether the operation writes to a slot.
func (k *Key) Writes(s Slot) bool { return k.Access(s).Writes() }

// Fits reports whether the operation takes an operand with d's strides in a slot.
func (k *Key) Fits(s Slot, d *Desc) bool {
	if k.Kind == GroupNorm && k.Epilogue.Present() && s == Y {
		return true
	}
	if k.Kind.IsConv() && k.Epilogue.Present() && s == k.Kind.Output() || s == X && (k.HasPrologue() || k.Kind == ConvForward && k.Epilogue.Present()) {
		return true
	}
	switch k.signature()[s].strides {
	case DenseEither:
		return d.IsDense()
	case RowMajor:
		return d.Is(ChannelsFirst)
	default:
		return true
	}
}

// InPlace reports whether an output may be the very view that an input is.
func (k *Key) InPlace(out, in Slot) bool {
	rule := k.Kind.row().inPlace
	return rule != nil && rule(out, in) && (out == Own || !k.Operands[Own].Present())
}

// Reports tells whether the operation can report [BadData].
func (k *Key) Reports() bool {
	rule := k.Kind.row().reports
	return rule != nil && rule(k)
}

// TakesEpilogue reports whether an [Epilogue] may follow the operation.
func (k *Key) TakesEpilogue() bool { return k.Kind.takesEpilogue(k.Flags) }

func (k Kind) takesEpilogue(flags Flag) bool {
	return k.row().epilogue && flags&(Accumulate|Training) == 0 && (k == Map || flags&Gradient == 0)
}

// Verify compares a key with its row of the table. Operators refuse a caller's mistakes in their own words before this,
// so an error is a bug in this module; back ends verify each new key, so that it is no wild access.
func (k *Key) Verify() *errs.Error {
	problem := k.problem()
	if problem == "" {
		return nil
	}
	return errs.New(errs.ErrNotSupported, "an operation of %v is malformed, which is a bug in safednn: %s", k.Kind, problem)
}

func (k *Key) problem() string {
	row := k.Kind.row()
	if !row.fns(k.Fn) {
		return fmt.Sprintf("there is no such kind with function %d", k.Fn)
	}
	for s := range Extra {
		switch d, rule := &k.Operands[s], &k.signature()[s]; {
		case k.Has(Check): // it takes the operands of the run that it checks, and more
		case !d.Present() && rule.access != 0 && !rule.optional:
			return k.Role(s) + " is missing"
		case d.Present() && rule.access == 0:
			return k.Role(s) + " has no part in it"
		case d.Present() && !k.Fits(s, d):
			return k.Role(s) + " is not dense"
		}
	}
	if !row.shapes(k) {
		return "the shapes do not agree"
	}
	if problem := cmp.Or(k.prologueProblem(), k.epilogueProblem()); problem != "" {
		return problem
	}
	return k.programProblem()
}

// The parts of shape rules. Absent operands agree with everything.

// shaped reports whether the slots have the shape of d.
func (k *Key) shaped(d *Desc, slots ...Slot) bool {
	for _, s := range slots {
		if k.Operands[s].Present() && !k.Operands[s].SameShape(d) {
			return false
		}
	}
	return true
}

// sized reports whether the slots have n elements.
func (k *Key) sized(n int, slots ...Slot) bool {
	for _, s := range slots {
		if k.Operands[s].Present() && k.Operands[s].Len() != n {
			return false
		}
	}
	return true
}

// first returns the first of the slots that is present.
func (k *Key) first(slots ...Slot) *Desc {
	for _, s := range slots {
		if k.Operands[s].Present() {
			return &k.Operands[s]
		}
	}
	return &k.Operands[slots[0]]
}
