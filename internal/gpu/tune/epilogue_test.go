package tune_test

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/conv"
	"github.com/safednn/safednn/internal/backend"
	"github.com/safednn/safednn/internal/cpu"
	"github.com/safednn/safednn/internal/op"
	"github.com/safednn/safednn/internal/testing/fake"
	"github.com/safednn/safednn/internal/testing/programs"
	"github.com/safednn/safednn/tensor"
)

func outputOf(c fake.Conv) op.Desc {
	y, _ := conv.OutputShape(c.X, c.W, c.Config)
	return op.Dense(cmp.Or(c.DType, op.Float32), c.Layouts[op.Y], y...)
}

func perChannel(t op.DType, out op.Desc) op.Desc {
	return new(op.Dense(t, op.ChannelsFirst, out.Shape[1])).Along(1, &out)
}

// randomFused returns a forward pass with a random epilogue, and at times a prologue.
func randomFused(r *rand.Rand, anyFunction bool) fake.Conv {
	c := randomConv(r)
	for c.Pass != op.ConvForward || c.X[0] == 0 {
		c = randomConv(r)
	}
	return withEpilogue(r, c, anyFunction)
}

func withEpilogue(r *rand.Rand, c fake.Conv, anyFunction bool) fake.Conv {
	k, out := op.Key{Kind: op.ConvForward}, outputOf(c)
	k.Operands[op.Y] = out
	for s := range op.Slot(r.IntN(op.MaxExtras + 1)) {
		dtype := pick(r, out.DType, op.Float32, pick(r, programs.DTypes...))
		k.Operands[op.Extra+s] = pick(r, out.Like(dtype, op.Layout(r.IntN(2))), perChannel(dtype, out))
		c.Extras = append(c.Extras, k.Operands[op.Extra+s])
	}
	programs.AddEpilogue(r, &k, 1+r.IntN(5), anyFunction)
	c.Epilogue = k.Epilogue
	if !c.InPlace {
		c.Gap = pick(r, 0, 0, 1, 8)
	}
	c.KeepOwn = c.Gap == 0 && r.IntN(2) == 0
	if !c.Config.Transposed && c.Config.Groups <= 1 && r.IntN(2) == 0 {
		c.Prologue = new(op.Key)
		c.Prologue.Operands[op.X] = op.Dense(out.DType, c.Layouts[op.X], c.X...)
		programs.AddPrologue(r, c.Prologue)
		if r.IntN(3) == 0 { // only the gaps
			c.Prologue = &op.Key{Operands: [op.Slots]op.Desc{op.X: c.Prologue.Operands[op.X]}}
		}
	}
	return c
}

// Functions with poles and jumps are among them, and the checker must pass every plan.
func TestEveryRungAppliesTheEpilogue(t *testing.T) {
	t.Parallel()
	var names []string
	const rounds = 120
	for seed := range rounds {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			random := rand.New(rand.NewPCG(uint64(seed), 1))
			c := randomFused(random, true)
			engine, limit := randomEngine(random, c)
			opts := []backend.Option{workspaceLimit(limit)}
			if seed%4 == 0 {
				opts = append(opts, tuneAtOnce, cacheDir(t.TempDir()))
			}
			for range 1 + len(opts)/3 {
				r := start(t, fake.New(t, engine), opts...)
				got, err := c.Run(r)
				require.NoError(t, err, "%+v", c.Epilogue.Steps())
				require.Zero(t, r.stats().Rejected, "%+v\n%s", c.Epilogue.Steps(), &r.log)
				if c.DType.Size() > 2 || !c.Bias && !c.Residual { // or else a sum may be rounded twice
					require.True(t, c.Agrees(got, c.Want(t)), "a wrong result from %s for %+v", r.plan().Name, c)
				}
				names = append(names, r.plan().Name)
			}
		})
	}
	if len(names) < rounds {
		return
	}
	for _, rung := range []string{"fused", "as channels_last", "aligned", "padding written out", "channels padded", "direct kernel",
		"pieces along .*: engine", "^engine.*prologue apart", "pieces along .*prologue apart"} {
		assert.True(t, slices.ContainsFunc(names, regexp.MustCompile(rung).MatchString), "no call reached %q", rung)
	}
}

func step(fn op.Fn, t op.DType, in ...op.Source) op.Step {
	s := op.Step{Fn: fn, DType: t}
	copy(s.In[:], in)
	return s
}

var extra0, extra1 = op.FromSlot(op.Extra), op.FromSlot(op.Extra + 1)

// scaleShift returns a convolution that is followed by fn(its result * a vector + a vector).
func scaleShift(dtype tensor.DType, fn op.Fn) fake.Conv {
	c := small
	c.DType = dtype
	c.Extras = slices.Repeat([]op.Desc{perChannel(op.Float32, outputOf(c))}, 2)
	c.Epilogue = op.NewEpilogue(dtype,
		step(op.Multiply, op.Float32, op.Head, extra0), step(op.Identity, dtype, op.FromStep(0), extra1), step(fn, dtype, op.FromStep(1)))
	return c
}

// wrongEpilogues change an operation that has the epilogue of scaleShift.
var wrongEpilogues = map[string]func(*op.Op, []op.Step) []op.Step{
	"a dropped step":   func(_ *op.Op, s []op.Step) []op.Step { return s[:2] },
	"a dropped input":  func(_ *op.Op, s []op.Step) []op.Step { s[1].In[1] = 0; return s },
	"another function": func(_ *op.Op, s []op.Step) []op.Step { s[2].Fn = op.SiLU; return s },
	"swapped inputs":   func(_ *op.Op, s []op.Step) []op.Step { s[0].In[1], s[1].In[1] = extra1, extra0; return s },
	"a wrong axis": func(o *op.Op, s []op.Step) []op.Step {
		o.Operands[op.Extra].Strides = [op.MaxRank]int{2: 1}
		return s
	},
}

// plantEpilogue has the module's kernels get epilogues wrong.
func plantEpilogue(g *fake.GPU, wrong func(*op.Op, []op.Step) []op.Step) *fake.GPU {
	g.Kernel = func(o *op.Op) {
		if o.Epilogue.Present() {
			o.Epilogue = op.NewEpilogue(o.Epilogue.Head(), wrong(o, o.Epilogue.Steps())...)
		}
		fake.Execute(o)
	}
	return g
}

func TestAPlantedWrongEpilogueIsCaught(t *testing.T) {
	for name, wrong := range wrongEpilogues {
		for i, fn := range []op.Fn{op.GELU, op.Log, op.Floor} {
			for _, crowded := range []bool{false, true} {
				t.Run(fmt.Sprint(name, "/", fn.Function().Name, "/", crowded), func(t *testing.T) {
					c := scaleShift([]tensor.DType{tensor.Float16, tensor.Float32, tensor.BFloat16}[i], fn)
					r := start(t, plantEpilogue(fake.New(t, fake.Engine{Index: 23}), wrong))
					b := c.Bind(r)
					if crowded { // so it is checked on the caller's data
						r.Leave(0)
					}
					assert.Contains(t, fmt.Sprintf("%+v", b.Queue(r)), "sampled values are wrong")
					r.requireRejected()
				})
			}
		}
	}
}

func TestAWrongPrologueOrKeptResultIsCaught(t *testing.T) {
	for name, wrong := range map[string]func(*op.Op){
		"no ReLU": func(o *op.Op) { o.Set(op.Rectified, false); fake.Execute(o) },
		"swapped": func(o *op.Op) { o.Ptr[op.Scale], o.Ptr[op.Shift] = o.Ptr[op.Shift], o.Ptr[op.Scale]; fake.Execute(o) },
		"the output twice": func(o *op.Op) {
			fake.Execute(o)
			size := o.Operands[op.Y].Bytes()
			copy(cpu.Bytes(o.Ptr[op.Own], size), cpu.Bytes(o.Ptr[op.Y], size))
		},
	} {
		t.Run(name, func(t *testing.T) {
			c, g := scaleShift(tensor.Float16, op.GELU), fake.New(t)
			x := op.Dense(c.DType, op.ChannelsFirst, c.X...)
			c.KeepOwn, c.Prologue = true, &op.Key{Flags: op.Rectified}
			c.Prologue.Operands = [op.Slots]op.Desc{op.X: x, op.Scale: perChannel(op.Float32, x), op.Shift: perChannel(op.Float32, x)}
			g.Kernel = func(o *op.Op) {
				if o.HasPrologue() && !o.Has(op.Check) {
					wrong(o)
				} else {
					fake.Execute(o)
				}
			}
			r := start(t, g)
			assert.Contains(t, fmt.Sprintf("%+v", c.Bind(r).Queue(r)), "sampled values are wrong")
		})
	}
}

func TestAWrongEngineIsCaughtThroughAnEpilogue(t *testing.T) {
	for name, run := range map[string]func(*op.Op){"halved": scaled(0, 1, 0.5), "one unwritten value": leavesOneValue} {
		t.Run(name, func(t *testing.T) {
			c := scaleShift(tensor.Float16, op.GELU)
			c.X = []int{2, 8, 60, 60} // most of which is not sampled
			c.Extras = slices.Repeat([]op.Desc{perChannel(op.Float32, outputOf(c))}, 2)
			r := start(t, suspicious(t, run))
			c.Check(t, r)
			r.requireRejected()
		})
	}
}

func TestEachEpilogueHasAPlanOfItsOwnOnDisk(t *testing.T) {
	dir, halves := t.TempDir(), scaleShift(tensor.Float32, op.GELU)
	halves.Extras = slices.Repeat([]op.Desc{perChannel(op.Float16, outputOf(halves))}, 2)
	kept, scaled, x := halves, small, op.Dense(op.Float32, op.ChannelsFirst, small.X...)
	kept.KeepOwn, scaled.Prologue = true, &op.Key{Operands: [op.Slots]op.Desc{op.X: x, op.Scale: perChannel(op.Float32, x)}}
	for loaded := range int64(2) {
		for _, c := range []fake.Conv{small, kept, scaled, scaleShift(tensor.Float32, op.GELU), scaleShift(tensor.Float32, op.SiLU), halves} {
			r := start(t, fake.New(t, fake.Engine{Index: 1}), tuneAtOnce, cacheDir(dir))
			c.Check(t, r)
			assert.Equal(t, loaded, r.stats().Loaded)
		}
	}
}
